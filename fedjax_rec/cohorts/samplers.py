"""How likely each item is to be a negative."""

from typing import Any

from jax import Array

from fedjax_rec.engine import Sampler
from fedjax_rec.key import Key


class UniformNegatives(Sampler):
    """Every item that a client does not have is as likely as any other."""

    keeps_guarantee = True


class PopularNegatives(Sampler):
    """An item's chance follows (1 + its count) to `sampler.power`. The first round has no counts, and is uniform."""

    name = "client.sampler=popularity"
    keys = {
        "sampler.power": Key(0.75, "under `popularity`, a negative's chance follows its count to this power", most=4)
    }
    needs_counts = True

    def weights(self, counts: Any) -> Array:
        return ((1 + counts) / (1 + counts.max())) ** self.config["sampler.power"]
