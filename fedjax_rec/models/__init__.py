"""Scoring models, in flax, and the low-rank buffer."""

from .dot import Dot, buffer_ratio, calibrated_score
from .mlp import MLP, NeuMF
from .sequences import GRU, DecayedSums, SelfAttention, Transducer

__all__ = [
    "GRU",
    "MLP",
    "DecayedSums",
    "Dot",
    "NeuMF",
    "SelfAttention",
    "Transducer",
    "buffer_ratio",
    "calibrated_score",
]
