"""From a split to files."""
