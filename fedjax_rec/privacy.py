"""Clipping, noise, the ε that they give, and an attack that shows what they hide."""

from fedjax_rec.noise.accounting import laplace_epsilon
from fedjax_rec.noise.clipping import clip_l1, clip_l2
from fedjax_rec.noise.interface import Mechanism
from fedjax_rec.noise.mechanisms import (
    CentralGaussian,
    CorrelatedGaussian,
    Gaussian,
    Laplace,
    PrivUnit,
    laplace_noise,
    pooled_laplace_noise,
)
from fedjax_rec.studies.audit import audit
from fedjax_rec.studies.forgetting.traces import audit_forgetting

__all__ = [
    "CentralGaussian",
    "CorrelatedGaussian",
    "Gaussian",
    "Laplace",
    "Mechanism",
    "PrivUnit",
    "audit",
    "audit_forgetting",
    "clip_l1",
    "clip_l2",
    "laplace_epsilon",
    "laplace_noise",
    "pooled_laplace_noise",
]
