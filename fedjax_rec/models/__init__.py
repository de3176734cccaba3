"""Scoring models, in flax, and the low-rank buffer."""

from fedjax_rec.models.buffer import buffer_ratio, calibrated_score
from fedjax_rec.models.dot import Dot

__all__ = ["Dot", "buffer_ratio", "calibrated_score"]
