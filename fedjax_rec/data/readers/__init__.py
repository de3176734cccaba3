"""From users' files and tables to a log of interactions."""
