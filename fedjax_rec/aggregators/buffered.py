"""FedBuff: Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.engine import Params, Upload, add_rows, factored, masked, only, take
from fedjax_rec.key import Key

from .mean import Mean


class Buffered(Mean):
    """The server steps once it has `server.buffer` uploads, on their mean. A round's uploads arrive together.

    An upload counts (1 + s)^(-½) times, where s is the steps that the server has taken since the parameters that its
    client trained on. Uploads are late only under `network.delay`.
    """

    name = "buffered"
    keys = {"server.buffer": Key(10.0, "the uploads that `buffered` waits for", least=1)}
    tiled = True
    robust = True  # it weighs uploads unequally
    divides_by_expected = False
    keeps_guarantee = True  # each round's sum has its own noise, and no upload counts more than once in it

    def init(self) -> Any:
        """`stepped` says for each of the last rounds, the latest first, whether it ended in a step."""
        return {"held": super().zero(), "stepped": jnp.zeros(1 + self.server.delay, bool)}

    def zero(self) -> Any:
        return super().zero() | {"by_lag": jnp.zeros(1 + self.server.delay), "arrived": jnp.zeros(())}

    @factored
    def add(self, total: Any, uploads: Upload) -> Any:
        lags = self.server.lag(uploads.user)
        damped = uploads._replace(weight=uploads.weight * take(self._factors(), lags))
        added = super().add(total, uploads)
        return added | {
            "sums": self.server.add(total["sums"], damped),
            "count": total["count"] if self._noise_by_lag else added["count"],
            "by_lag": add_rows(total["by_lag"], lags, 1.0 * self.server.honest(uploads)),
            "arrived": total["arrived"] + ((uploads.weight > 0) & uploads.first).sum(),
        }

    def conclude(self, total: Any, state: Any) -> tuple[Params, Any]:
        def add_noise(lag: Array, sums: Params) -> Params:
            noise = self.server.noisy(self.server.zeros(), total["by_lag"][lag], lag)
            return tree.add_scale(sums, self._factors()[lag], noise)

        sums = total["sums"]
        if self._noise_by_lag:
            sums = jax.lax.fori_loop(0, 1 + self.server.delay, add_noise, sums)
        new = only(state["held"], total) | {"sums": sums, "count": total["arrived"]}
        held = tree.add(state["held"], masked(total["arrived"] > 0, new))
        full = held["count"] >= self.config["server.buffer"]
        return self.finish(held), {"held": masked(~full, held), "stepped": jnp.append(full, state["stepped"][:-1])}

    def ready(self, arrived: Array, state: Any) -> Array:
        return state["stepped"][0]

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        return 3 * whole_bytes

    def _factors(self) -> Array:
        """What an upload counts, for each lag in rounds."""
        stepped = self.state["stepped"]
        return (1.0 + jnp.cumsum(stepped) - stepped) ** -0.5

    @property
    def _noise_by_lag(self) -> bool:
        """A client's own noise shrinks with its upload, so that of each lag is drawn apart, and none for the sum."""
        return bool(self.server.delay) and self.server.privacy.mechanism.local
