"""Power of choice."""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Clients, Cohort, Parameters
from fedjax_rec.key import Key


class Loss(Cohort):
    """Draw some candidates uniformly, and take those whose last loss was largest. One not yet heard comes first."""

    name = "cohort.rule=loss"
    keys = {"cohort.candidates": Key(2.0, "the candidates of `loss`, as a multiple of the cohort", least=1)}

    def reports(self, parameters: Parameters) -> tuple[str, ...]:
        return ("loss",)

    def choose(self, clients: Clients) -> Array:
        candidates = jnp.round(self.config["cohort.candidates"] * self.server.cohort)
        losses = jnp.where(clients.rounds > 0, clients.notes["loss"], jnp.inf)
        return jnp.where(jnp.arange(len(losses)) < candidates, losses, -jnp.inf)
