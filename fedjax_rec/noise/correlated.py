"""The arithmetic of correlated noise with one buffer: buffered linear Toeplitz, arXiv 2408.08868.

C is the lower-triangular Toeplitz matrix whose first column is 1, ω, ωθ, ωθ², ..., with the decay θ and the weight ω.
A run's noise is C⁻¹ times independent draws, so the whole run is one Gaussian mechanism on C times the sums.
"""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

_POINTS = 21  # on each side of a grid
_ZOOMS = 4
_WIDEST_LOGIT = 10


def sensitivity(decay: ArrayLike, weight: ArrayLike, rounds: int, gap: int, turns: int) -> np.ndarray:
    """The norm of the sum of C's columns 0, gap, 2·gap and so on. No so many `turns` that far apart have a larger."""
    decay, weight = np.broadcast_arrays(decay, weight)
    memory = np.zeros(decay.shape)
    square = np.zeros(decay.shape)
    for round in range(rounds):
        joins = round % gap == 0 and round // gap < turns
        square += (joins + weight * memory) ** 2
        memory = decay * memory + joins
    return np.sqrt(square)


def running_error(decay: ArrayLike, weight: ArrayLike, rounds: int) -> np.ndarray:
    """The root of the mean, over the rounds, of the variance of the noise's running sum, for draws of variance 1."""
    decay, weight = np.broadcast_arrays(decay, weight)
    left = np.ones(decay.shape)  # what is left in the running sum of a draw that is `age` rounds old
    square = np.zeros(decay.shape)
    for age in range(rounds):
        square += (rounds - age) * left**2
        left = left - weight * (decay - weight) ** age
    return np.sqrt(square / rounds)


@cache
def best_filter(rounds: int, gap: int, turns: int, decay: float | None, weight: float | None) -> tuple[float, float]:
    """The decay and the weight with the least sensitivity times running error. One that is given stays.

    The noise of stored runs follows from these numbers, so the grids must stay as they are.
    """
    centre = np.zeros(2)
    for zoom in range(_ZOOMS):
        logits = centre[:, None] + np.linspace(-1, 1, _POINTS) * _WIDEST_LOGIT / 5**zoom
        free = (1 / (1 + np.exp(-logits))).round(6)
        decays, weights = np.meshgrid(decay or free[0], weight or free[1], indexing="ij")
        error = sensitivity(decays, weights, rounds, gap, turns) * running_error(decays, weights, rounds)
        best = np.unravel_index(error.round(9).argmin(), error.shape)
        centre = logits[[0, 1], best]
    return float(decays[best]), float(weights[best])
