"""The state, and one round on it."""
