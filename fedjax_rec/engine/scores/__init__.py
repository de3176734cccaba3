"""Scoring the catalogue, and ranking held-out items."""
