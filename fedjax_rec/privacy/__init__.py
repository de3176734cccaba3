"""Clipping, noise, the ε that they give, and an attack that shows what they hide."""

from typing import TYPE_CHECKING

from fedjax_rec.privacy.accounting import laplace_epsilon
from fedjax_rec.privacy.clipping import clip_l1, clip_l2
from fedjax_rec.privacy.laplace import laplace_noise, pooled_laplace_noise

if TYPE_CHECKING:  # it trains, so it lives in a higher layer, and the package's __init__ puts it here
    from fedjax_rec.studies.audit import audit

__all__ = ["audit", "clip_l1", "clip_l2", "laplace_epsilon", "laplace_noise", "pooled_laplace_noise"]
