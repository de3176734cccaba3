"""The weighted mean, which is the default rule."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_rec.engine.arrays.blocks import add_rows
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.parts import Aggregator, Upload
from fedjax_rec.engine.interface.server_step import WEIGHTS
from fedjax_rec.key import declare

AVERAGE = declare(
    "server.average",
    "all",
    "a row's mean is over the cohort, those who touched it, or every client, absent or not",
    "uploads",
    choices=("all", "touched", "population"),
)


class Mean(Aggregator):
    """The noisy sum of the uploads that arrived, over the weight that `server.average` names."""

    keeps_guarantee = True

    @property
    def _takes_factors(self) -> bool:  # type: ignore[override]
        return type(self).add is Mean.add

    def zero(self) -> Any:
        rows = jnp.zeros(self.server.items) if AVERAGE(self.config) == "touched" else None
        return {"sums": self.server.zeros(), "weight": jnp.zeros(()), "count": jnp.zeros(()), "rows": rows}

    def add(self, total: Any, uploads: Upload) -> Any:
        rows = total["rows"]
        return {
            "sums": self.server.add(total["sums"], uploads),
            "weight": total["weight"] + uploads.weight.sum(),
            "count": total["count"] + self.server.honest(uploads).sum(),
            "rows": None if rows is None else add_rows(rows, uploads.ids, uploads.weight[:, None] * uploads.touched),
        }

    def finish(self, total: Any) -> Params:
        everyone = self.server.population if AVERAGE(self.config) == "population" else total["weight"]

        def mean(name: str, sums: Any) -> Any:
            weight = total["rows"] if name in self.server.tables and total["rows"] is not None else everyone
            weight = jnp.where(weight > 0, weight, 1)
            return jax.tree.map(lambda x: x / jnp.expand_dims(weight, range(weight.ndim, x.ndim)), sums)

        return {name: mean(name, sums) for name, sums in self.server.noisy(total["sums"], total["count"]).items()}

    def against_noise(self) -> str | None:
        for key, value in ((AVERAGE, "touched"), (WEIGHTS, "size")):
            if key(self.config) == value:
                return f"{key.name}={value} tells the server about each client's history"
        return super().against_noise()
