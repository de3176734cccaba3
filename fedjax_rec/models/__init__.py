"""Scoring models, in flax, and the low-rank buffer."""

from fedjax_rec.models.buffer import buffer_ratio, calibrated_score
from fedjax_rec.models.dot import Dot
from fedjax_rec.models.mlp import MLP, NeuMF

__all__ = ["MLP", "Dot", "NeuMF", "buffer_ratio", "calibrated_score"]
