"""How the server combines uploads. A rule's name, or a user's own class, goes in the key `server.rule`."""

from fedjax_rec.aggregators.kept import Cohort, Kept
from fedjax_rec.aggregators.krum import Krum
from fedjax_rec.aggregators.mean import Mean
from fedjax_rec.aggregators.median_of_means import MedianOfMeans
from fedjax_rec.aggregators.order import Median, OrderStatistic, TrimmedMean
from fedjax_rec.engine.interface.parts import Aggregator, Server
from fedjax_rec.key import declare

RULES: dict[str, type[Aggregator]] = {
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "krum": Krum,
    "median-of-means": MedianOfMeans,
}
RULE = declare(
    "server.rule", "mean", "how the server combines uploads. In Python, a class too", "uploads", choices=tuple(RULES)
)

__all__ = [
    "Aggregator",
    "Cohort",
    "Kept",
    "Krum",
    "Mean",
    "Median",
    "MedianOfMeans",
    "OrderStatistic",
    "Server",
    "TrimmedMean",
]
