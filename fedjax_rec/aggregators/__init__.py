"""How the server combines uploads. A rule's name, or a user's own class, goes in the key `server.rule`."""

from fedjax_rec.engine import Aggregator, Server

from .buffered import Buffered
from .by_cluster import ByCluster
from .kept import Cohort, Kept
from .krum import Krum
from .mean import Mean
from .median_of_means import MedianOfMeans
from .order import Median, OrderStatistic, TrimmedMean

RULES: dict[str, type[Aggregator]] = {
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "krum": Krum,
    "median-of-means": MedianOfMeans,
    "buffered": Buffered,
}

__all__ = [
    "Aggregator",
    "Buffered",
    "ByCluster",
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
