"""Presentation that knows no result: tables, figures and statistics."""

from .statistics import holm, mean_and_margin, paired_test, with_margin
from .tables import Figure, Report, TableAndNotes, to_csv, to_latex, to_markdown
