"""Presentation that knows no result: tables, figures and statistics."""
