"""How the server combines uploads. A rule's name, or a user's own class, goes in the key `server.rule`."""

from fedjax_rec.aggregators.kept import Cohort, Kept
from fedjax_rec.aggregators.krum import Krum
from fedjax_rec.aggregators.mean import Mean
from fedjax_rec.aggregators.median_of_means import MedianOfMeans
from fedjax_rec.aggregators.order import Median, OrderStatistic, TrimmedMean
from fedjax_rec.engine import Aggregator, Server

RULES: dict[str, type[Aggregator]] = {
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "krum": Krum,
    "median-of-means": MedianOfMeans,
}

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
