"""Who takes part, and which negatives they draw. A name, or a user's own class, goes in the key that chooses each."""

from fedjax_rec.engine import Cohort, Sampler

from .cluster import Cluster
from .drawn import Cyclic, Loss, Poisson, Uniform
from .samplers import PopularNegatives, UniformNegatives

COHORTS: dict[str, type[Cohort]] = {
    "uniform": Uniform,
    "poisson": Poisson,
    "cyclic": Cyclic,
    "loss": Loss,
    "cluster": Cluster,
}
SAMPLERS: dict[str, type[Sampler]] = {"uniform": UniformNegatives, "popularity": PopularNegatives}

__all__ = ["Cluster", "Cyclic", "Loss", "Poisson", "PopularNegatives", "Uniform", "UniformNegatives"]
