"""Start a run from another's parameters."""
