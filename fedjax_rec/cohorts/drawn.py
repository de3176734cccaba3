"""Cohorts that follow from the seed alone."""

from jax import Array

from fedjax_rec.engine import Cohort, Stream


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
