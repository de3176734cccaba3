"""A grid of settings times seeds, and the statistics over its runs."""
