"""Central Gaussian noise on a Poisson sample, which `dp-accounting` accounts by Rényi divergences."""

import logging
import math
from functools import cache

import scipy

from .mechanisms import CentralGaussian


class SampledGaussian(CentralGaussian):
    """Each client joins a round with the given `chance`."""

    threat_model = (
        "The server sees only the noisy sum. It never learns who took part, nor how many, and divides by the expected "
        "cohort."
    )
    neighbouring = (
        "Neighbouring: one user's uploads added to the sums or removed; the number of clients is public. "
        "For any two histories, as in a local ε, the sensitivity is twice as large."
    )

    def __init__(self, chance: float) -> None:
        self.chance = chance

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        """With a chance near 1, the exact ε of every round is below the accountant's bound."""
        return min(super().epsilon(ratio, rounds, delta), _amplified(self.chance, ratio, rounds, delta))

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        def excess(log_ratio: float) -> float:
            return self.epsilon(math.exp(log_ratio), rounds, delta) - epsilon

        low = math.log(super().ratio(epsilon, rounds, delta)) - 0.5
        while excess(low + 1) < 0:
            low += 1
        return math.exp(scipy.optimize.brentq(excess, low, low + 1, xtol=1e-13))


@cache
def _amplified(chance: float, ratio: float, rounds: int, delta: float) -> float:
    import dp_accounting  # slow to import

    def quiet(record: logging.LogRecord) -> bool:
        """It warns of each order whose series does not converge, and leaves that order out."""
        return False

    event = dp_accounting.PoissonSampledDpEvent(chance, dp_accounting.GaussianDpEvent(1 / ratio))
    log = logging.getLogger("absl")
    log.addFilter(quiet)
    try:
        return float(dp_accounting.rdp.RdpAccountant().compose(event, max(rounds, 1)).get_epsilon(delta))
    finally:
        log.removeFilter(quiet)
