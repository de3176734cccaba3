"""Cohorts that are drawn at random: uniformly, by Poisson sampling, in fixed groups, or by power of choice."""

import math

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Clients, Cohort, Parameters, Streams, places_of
from fedjax_rec.errors import InputError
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

    def drawn(self, streams: Streams, numbers: Array) -> Array:
        # Two runs with the same coins would spend more than the sum of their ε.
        stream = self.server.salted(streams.cohort) if self.config["amplified"] else streams.cohort
        return (numbers >= 0) & (stream.uniform(numbers) < self.config["participation"])


class Cyclic(Cohort):
    """The clients are dealt at random into 1/`participation` fixed groups, which take part in turn."""

    keeps_guarantee = True

    def check(self) -> None:
        groups = 1 / self.config["participation"]
        if abs(round(groups) / groups - 1) > 1e-3:
            near = " or ".join(f"{1 / whole(groups):.4g}" for whole in (math.ceil, math.floor))
            raise InputError(f"cohort.rule=cyclic needs a whole number of groups, so set participation to {near}.")
        if round(groups) > self.config["clients"]:
            raise InputError(
                f"cohort.rule=cyclic cannot make {groups:,.0f} groups of {self.config['clients']:,} clients. "
                "Raise participation."
            )

    def drawn(self, streams: Streams, numbers: Array) -> Array:
        groups = jnp.round(1 / self.config["participation"]).astype(jnp.int32)
        group = places_of(streams.run, numbers, self.config["clients"]) % groups
        return (numbers >= 0) & (group == self.config["round"] % groups)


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
