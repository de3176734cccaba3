"""Erase users from a run, and measure what is left of them."""
