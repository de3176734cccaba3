"""The weighted mean, which is the default rule."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_rec.engine import Aggregator, Params, Upload, add_rows, factored, leading


class Mean(Aggregator):
    """The noisy sum of the uploads that arrived, over the weight that `server.average` names.

    A secret cohort's weight is unknown, so the expected one stands for it.
    """

    keeps_guarantee = True
    divides_by_expected = True

    def zero(self) -> Any:
        rows = jnp.zeros(self.server.items) if self.config["server.average"] == "touched" else None
        return {"sums": self.server.zeros(), "weight": jnp.zeros(()), "count": jnp.zeros(()), "rows": rows}

    @factored
    def add(self, total: Any, uploads: Upload) -> Any:
        rows = total["rows"]
        return {
            "sums": self.server.add(total["sums"], uploads),
            "weight": total["weight"] + uploads.weight.sum(),
            "count": total["count"] + self.server.honest(uploads).sum(),
            "rows": None if rows is None else add_rows(rows, uploads.ids, uploads.weight[:, None] * uploads.touched),
        }

    def finish(self, total: Any) -> Params:
        everyone = total["weight"]
        if self.config["server.average"] == "population":
            everyone = self.server.population
        elif self.server.secret and self.divides_by_expected:
            everyone = self.config["participation"] * self.server.population

        def mean(name: str, sums: Any) -> Any:
            weight = total["rows"] if name in self.server.tables and total["rows"] is not None else everyone
            weight = jnp.where(weight > 0, weight, 1)
            return jax.tree.map(lambda x: x / leading(weight, x), sums)

        return {name: mean(name, sums) for name, sums in total["sums"].items()}

    def against_noise(self) -> str | None:
        for key, value in (("server.average", "touched"), ("server.weights", "size")):
            if self.config[key] == value:
                return f"{key}={value} tells the server about each client's history"
        return super().against_noise()
