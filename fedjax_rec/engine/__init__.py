"""The compiled round. It knows no method by name."""
