"""Clipping, Laplace noise, and the ε that they give."""

from fedjax_rec.privacy.accounting import laplace_epsilon
from fedjax_rec.privacy.laplace import clip_l1, laplace_noise, pooled_laplace_noise

__all__ = ["clip_l1", "laplace_epsilon", "laplace_noise", "pooled_laplace_noise"]
