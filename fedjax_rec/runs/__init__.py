"""One run, from its arguments to a result."""
