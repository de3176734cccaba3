"""Skew, contraction and sharpness: pure functions of one client, and probes that take them for all at once."""

from fedjax_rec.engine import Survey, View

from .measures import (
    angle,
    calibration_terms,
    fit_rate,
    loss_rise,
    ratio,
    ratio_summary,
    skew,
    skew_bound,
    skew_terms,
    top_eigenvalue,
)
from .probes import Gamma, Sharpness, Skew
from .schedules import with_aggregation_schedule, with_late_calibration

__all__ = [
    "Gamma",
    "Sharpness",
    "Skew",
    "Survey",
    "View",
    "angle",
    "calibration_terms",
    "fit_rate",
    "loss_rise",
    "ratio",
    "ratio_summary",
    "skew",
    "skew_bound",
    "skew_terms",
    "top_eigenvalue",
    "with_aggregation_schedule",
    "with_late_calibration",
]
