"""A search for the keys that validate best."""
