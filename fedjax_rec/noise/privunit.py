"""PrivUnitG: Asi, Feldman and Talwar, "Optimal Algorithms for Mean Estimation under Local Differential Privacy", ICML
2022.

A unit vector v is sent as s(av + g - (g·v)v). g is normal, and a is a normal that lies above γ with the chance π and
otherwise below. With t = Φ(-γ), that is unbiased if 1/s = φ(γ)(π/t - (1 - π)/(1 - t)), and has
ε = log(π/(1 - π)) + log((1 - t)/t). Here `ratio` is 1/s.
"""

from functools import cache
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

LEAST_EPSILON = 1e-6
MOST_EPSILON = 1e9
_FAR_TAIL = 4.0
_TRIES = 12


@cache
def _table() -> tuple[np.ndarray, ...]:
    """log(1/s), log ε, and the share of ε in π's odds, with the best π up to 0.99 for each ε."""
    epsilon = np.geomspace(LEAST_EPSILON, MOST_EPSILON, 1500)[:, None]
    odds = np.minimum(epsilon, np.log(99)) * np.linspace(0.3, 1, 141)
    log_t = -np.logaddexp(0, epsilon - odds)
    gamma = -scipy.special.ndtri_exp(log_t)
    chance = scipy.special.expit(odds)
    hazard = np.sqrt(2 / np.pi) / scipy.special.erfcx(gamma / np.sqrt(2))  # φ(γ)/t
    ratio = hazard * chance * -np.expm1(-epsilon)  # as (1 - π)t/(π(1 - t)) is exp(-ε)
    best = np.arange(len(ratio)), ratio.argmax(axis=1)
    return np.log(ratio[best]), np.log(epsilon[:, 0]), np.log(odds[best]), np.log(gamma[best])


def parameters(ratio: Any, xp: ModuleType = np) -> tuple[Any, Any, Any]:
    """ε, π and γ."""
    ratios, *columns = _table()
    epsilon, odds, gamma = (xp.exp(xp.interp(xp.log(ratio), ratios, column)) for column in columns)
    return epsilon, 1 / (1 + xp.exp(-odds)), gamma


def epsilon_of(ratio: float) -> float:
    """Exactly that of the π and γ which the round uses."""
    _, chance, gamma = parameters(ratio)
    return float(scipy.special.logit(chance) + scipy.special.log_ndtr(gamma) - scipy.special.log_ndtr(-gamma))


def ratio_for(epsilon: float) -> float:
    low, high = _table()[0][[0, -1]]
    return float(np.exp(scipy.optimize.brentq(lambda x: epsilon_of(np.exp(x)) - epsilon, low, high, xtol=1e-15)))


def along(uniform: Array, ratio: ArrayLike) -> Array:
    """sa, from `[2 × 12 + 1]` uniform numbers. Its mean is 1."""
    _, chance, gamma = parameters(ratio, jnp)
    first = uniform[1]
    tail = ndtr(-gamma)
    # Far out, Φ underflows, and Marsaglia's rejection method accepts nearly every try.
    tries = jnp.sqrt(gamma**2 - 2 * jnp.log(uniform[1 : _TRIES + 1]))
    far = tries[jnp.argmax(uniform[_TRIES + 1 :] * tries < gamma)]
    above = jnp.where(gamma > _FAR_TAIL, far, -ndtri(first * jnp.maximum(tail, 1e-30)))
    return jnp.where(uniform[0] < chance, above, ndtri(first * (1 - tail))) / ratio


DRAWS = 2 * _TRIES + 1
