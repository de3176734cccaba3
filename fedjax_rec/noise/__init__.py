"""Clipping, noise, and the ε that they give."""
