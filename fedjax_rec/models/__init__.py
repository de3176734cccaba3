"""Scoring models, in flax, and the low-rank buffer."""

from .buffer import buffer_ratio, calibrated_score
from .dot import Dot
from .mlp import MLP, NeuMF

__all__ = ["MLP", "Dot", "NeuMF", "buffer_ratio", "calibrated_score"]
