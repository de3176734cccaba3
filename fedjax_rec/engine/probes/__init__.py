"""Measurements inside the compiled round."""
