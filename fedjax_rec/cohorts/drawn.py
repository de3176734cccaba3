"""Cohorts that are drawn at random: uniformly, by Poisson sampling, or by power of choice."""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Clients, Cohort, Parameters, Stream
from fedjax_rec.key import Key


class Uniform(Cohort):
    """Exactly `participation` of the clients, of whom each is as likely as any other."""

    keeps_guarantee = True


class Poisson(Cohort):
    """Each client joins by itself and in secret, with the chance `participation`, as in DP-FedAvg.

    The mean is over the expected cohort. Under central noise, the sampling amplifies the guarantee.
    """

    keeps_guarantee = True
    secret = True

    def drawn(self, stream: Stream, numbers: Array) -> Array:
        if self.config["amplified"]:  # two runs with the same coins would spend more than the sum of their ε
            stream = self.server.salted(stream)
        return (numbers >= 0) & (stream.uniform(numbers) < self.config["participation"])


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
