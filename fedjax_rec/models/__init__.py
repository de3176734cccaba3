"""Scoring models, in flax, and the low-rank buffer."""

from .buffer import buffer_ratio, calibrated_score
from .dot import Dot
from .mlp import MLP, NeuMF
from .sequences import GRU, DecayedSums, SelfAttention

__all__ = ["GRU", "MLP", "DecayedSums", "Dot", "NeuMF", "SelfAttention", "buffer_ratio", "calibrated_score"]
