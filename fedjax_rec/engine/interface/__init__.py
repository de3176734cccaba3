"""All that the author of a method meets."""
