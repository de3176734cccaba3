"""Central Gaussian noise on a Poisson sample, and the two ways to account for it."""

import math
import warnings
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cache

import numpy as np
import scipy

from .mechanisms import CentralGaussian

_ORDERS = np.r_[1 + np.arange(1, 100) / 10, 11:64, 128, 256, 512, 1024]
_TERMS = 1000  # of the series of a fractional order
_DIGITS = 4  # of a tight ε
_ERROR = 1e-3  # of a tight ε and of its δ, as a share
_MOST_CELLS = 2**18  # of the grid on which a tight ε is computed


class RenyiSampledGaussian(CentralGaussian):
    """Each client joins a round with the given `chance`. The ε is a bound by Rényi divergences."""

    def __init__(self, chance: float) -> None:
        self.chance = chance

    def terms(self) -> dict[str, str]:
        return {
            "threat_model": "The server sees only the noisy sum. It never learns who took part, nor how many, and "
            "divides by the expected cohort.",
            "neighbouring": "Neighbouring: one user's uploads added to the sums or removed; the number of clients is "
            "public. For any two histories, as in a local ε, the sensitivity is twice as large.",
        }

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        """With a chance near 1, the exact ε of every round is below the bound."""
        return min(super().epsilon(ratio, rounds, delta), _renyi_epsilon(self.chance, ratio, rounds, delta))

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        def excess(log_ratio: float) -> float:
            return self.epsilon(math.exp(log_ratio), rounds, delta) - epsilon

        low = math.log(super().ratio(epsilon, rounds, delta)) - 0.5
        while excess(low + 1) < 0:
            low += 1
        return math.exp(scipy.optimize.brentq(excess, low, low + 1, xtol=1e-13))


class SampledGaussian(RenyiSampledGaussian):
    """The ε is within about a thousandth of the true one, and never below it."""

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        tight = _rounded(_tight_epsilon(self.chance, ratio, rounds, delta), ROUND_CEILING)
        return min(tight, super().epsilon(ratio, rounds, delta))

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        return _tight_ratio(self.chance, epsilon, rounds, delta)


def _rounded(epsilon: float, direction: str) -> float:
    return float(Context(_DIGITS, direction).create_decimal(repr(float(epsilon))))


@cache
def _tight_ratio(chance: float, epsilon: float, rounds: int, delta: float) -> float:
    """The largest ratio whose tight ε, once it is rounded up, is within the budget."""
    loose = RenyiSampledGaussian(chance).ratio(epsilon, rounds, delta)
    budget = _rounded(epsilon, ROUND_FLOOR)

    def excess(ratio: float) -> float:
        return min(_tight_epsilon(chance, ratio, rounds, delta), 2 * budget) - budget * (1 - 2e-5)

    if excess(loose) >= 0:
        return loose
    high = 1.2 * loose
    while excess(high) < 0:
        high *= 1.5
    found = scipy.optimize.brentq(excess, loose, high, xtol=1e-6 * loose)
    return found if _tight_epsilon(chance, found, rounds, delta) <= budget else loose


@cache
def _tight_epsilon(chance: float, ratio: float, rounds: int, delta: float) -> float:
    """The upper bound of `prv-accountant` (Gopi et al., NeurIPS 2021), or infinity where rounding denies it one."""
    from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant  # slow to import

    rounds = max(rounds, 1)
    delta_error = _ERROR * delta
    loose = _renyi_epsilon(chance, ratio, rounds, delta)
    if chance == 1 or not 0 < loose < 500:  # past that its exponentials overflow
        return math.inf
    # The grid's reach follows the paper's remark 5.6. The library would take longer to find it than to use it.
    tails = (rounds, delta_error / 4), (1, delta_error / 8 / rounds)
    reach = 3 + max(_renyi_epsilon(chance, ratio, *tail) for tail in tails)
    error_of_a_cell = 2 * reach / _MOST_CELLS * math.sqrt(rounds / 2 * math.log(12 / delta_error))
    error = max(_ERROR * loose, error_of_a_cell)
    with warnings.catch_warnings(action="ignore"):
        try:
            mechanism = PoissonSubsampledGaussianMechanism(chance, 1 / ratio)
            accountant = PRVAccountant([mechanism], error, delta_error, [rounds], eps_max=reach + error)
            upper = accountant.compute_epsilon(delta, [rounds])[2]
        except (ValueError, RuntimeError):
            return math.inf
    return max(upper, 0.0) if math.isfinite(upper) else math.inf


def _renyi_epsilon(chance: float, ratio: float, rounds: int, delta: float) -> float:
    """From the divergences to ε by proposition 12 of Canonne et al., arXiv 2004.00010."""
    divergences = max(rounds, 1) * _divergences(chance, ratio)
    if delta**2 + math.expm1(-max(divergences.min(), 0)) > 0:  # δ alone covers so small a divergence
        return 0.0
    return max(float(np.min(divergences + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1))), 0.0)


@cache
def _divergences(chance: float, ratio: float) -> np.ndarray:
    """Of one round, at each of the `_ORDERS` (Mironov et al., arXiv 1908.10530, section 3.3).

    The noise of stored runs follows from these numbers, so the orders and the end of each series must stay.
    """
    if chance == 1:
        return _ORDERS * ratio**2 / 2
    return np.array([_log_moment(chance, ratio, order) / (order - 1) for order in _ORDERS])


def _log_moment(chance: float, ratio: float, order: float) -> float:
    """A fractional order has two endless series. Each term counts as positive, which gives an upper bound."""
    whole = order % 1 == 0
    i = np.arange(order + 1 if whole else _TERMS)
    binomials = scipy.special.gammaln(order + 1) - scipy.special.gammaln([i + 1, order - i + 1]).sum(axis=0)

    def terms(k: np.ndarray) -> np.ndarray:
        return binomials + k * math.log(chance) + (order - k) * math.log1p(-chance) + (k * k - k) * ratio**2 / 2

    if whole:
        return np.logaddexp.reduce(terms(i))
    crossing = math.log(1 / chance - 1) / ratio**2 + 0.5
    below = terms(i) + scipy.special.log_ndtr((crossing - i) * ratio)
    above = terms(order - i) + scipy.special.log_ndtr((order - i - crossing) * ratio)
    totals = np.logaddexp.accumulate(np.logaddexp(below, above))[1:]
    ended = (np.diff(below) < 0) & (np.diff(above) < 0) & (np.maximum(below, above)[1:] < totals - 30)
    return totals[ended.argmax()] if ended.any() else math.inf
