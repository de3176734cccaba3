"""The mechanisms that `privacy.mechanism` names."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import scipy
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

from . import correlated, privunit
from .interface import BIT_SHARE, Mechanism

_EXACT_BELOW = 10
_LOWEST = -1 + 2.0**-24  # the float32 next to -1


def laplace_noise(key: Array, shape: tuple[int, ...], scale: ArrayLike) -> Array:
    """What one client adds to every coordinate of its upload.

    Args:
        key: for `jax.random`.
        shape: of the result.
        scale: λ, the Laplace scale.

    Examples:
        >>> fr.privacy.laplace_noise(jax.random.key(0), (7, 4), 0.1)
    """
    return jax.random.laplace(key, shape) * scale


def pooled_laplace_noise(key: Array, shape: tuple[int, ...], scale: ArrayLike, clients: ArrayLike) -> Array:
    """The sum of `clients` clients' noise, at a cost that does not grow with their number.

    That sum is exactly λ√(2G)·Z with G ~ Gamma(clients) and Z normal. G comes from Wilson and Hilferty's
    cube of a normal, which is too coarse for a few clients, so below ten the real draws are summed.

    Args:
        key: for `jax.random`.
        shape: of the result.
        scale: λ, the Laplace scale.
        clients: how many draws are summed.

    Examples:
        >>> fr.privacy.pooled_laplace_noise(jax.random.key(0), (7, 4), 0.1, 1000)
    """
    n = jnp.asarray(clients, jnp.float32)
    few = n < _EXACT_BELOW

    # Both cases transform one uniform draw, as `jax.random` would, so that the generator compiles once.
    def add(i: Array, total: Array) -> Array:
        u = jax.random.uniform(jnp.where(few, jax.random.fold_in(key, i), key), (2, *shape), jnp.float32, _LOWEST)
        z = jnp.sqrt(2) * jax.lax.erf_inv(u)
        gamma = n * jnp.maximum(0, 1 - 1 / (9 * n) + z[1] / jnp.sqrt(9 * n)) ** 3
        return total + scale * jnp.where(few, jnp.sign(u[0]) * jnp.log1p(-jnp.abs(u[0])), jnp.sqrt(2 * gamma) * z[0])

    return jax.lax.fori_loop(0, jnp.where(few, jnp.ceil(n), 1).astype(jnp.int32), add, jnp.zeros(shape))


class Laplace(Mechanism):
    """Each client adds Laplace noise of the scale λ to an upload that is clipped in L1. A round's ε is 2C/λ."""

    name = "laplace"
    title = "Laplace LDP"
    norm = "L1"
    pure = True

    def perturb(self, key: Array, values: Array, scale: Array, state: Any) -> tuple[Array, Any]:
        return values + laplace_noise(key, values.shape, scale), state

    def pooled(self, key: Array, shape: tuple[int, ...], clients: Array) -> Array:
        return pooled_laplace_noise(key, shape, 1.0, clients)

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        return 2 * ratio * rounds

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        return epsilon / rounds / 2

    def bit_noise(self, key: Array, ratio: Array, clients: Array) -> Array:
        return pooled_laplace_noise(key, (), 1 / (BIT_SHARE * 2 * ratio), clients)


class Gaussian(Mechanism):
    """Each client adds normal noise. T rounds are exactly one round with √T times the sensitivity."""

    name = "gaussian"
    title = "Gaussian LDP"

    def perturb(self, key: Array, values: Array, scale: Array, state: Any) -> tuple[Array, Any]:
        return values + scale * jax.random.normal(key, values.shape), state

    def pooled(self, key: Array, shape: tuple[int, ...], clients: Array) -> Array:
        return jax.random.normal(key, shape) * jnp.sqrt(clients)

    def sensitivity(self, rounds: int) -> float:
        # Of all of a client's rounds together, in clips. Two histories' uploads may lie two clips apart.
        return (1 + self.local) * math.sqrt(rounds)

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        mu = ratio * self.sensitivity(rounds)
        if _gaussian_delta(mu, -mu / 2) <= delta:
            return 0.0
        return mu * (
            mu / 2 + scipy.optimize.brentq(lambda z: _gaussian_delta(mu, z) - delta, max(-mu / 2, -40), 40, xtol=1e-13)
        )

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        def excess(log_mu: float) -> float:
            mu = math.exp(log_mu)
            return _gaussian_delta(mu, epsilon / mu - mu / 2) - delta

        return math.exp(scipy.optimize.brentq(excess, -200, 60, xtol=1e-14)) / self.sensitivity(rounds)

    def bit_noise(self, key: Array, ratio: Array, clients: Array) -> Array:
        return self.pooled(key, (), clients if self.local else jnp.ones(())) / (2 * BIT_SHARE * ratio)


class CentralGaussian(Gaussian):
    """The server adds normal noise to the sum, once a round."""

    name = "central-gaussian"
    title = "Central Gaussian DP"
    local = False


class CorrelatedGaussian(CentralGaussian):
    """DP-FTRL: central noise that later rounds partly take back, so that less of it builds up in the model.

    In each round the server draws g, adds n = g - ωS to the sum, and sets its buffer S to θS + n.
    """

    name = "correlated-gaussian"
    title = "Correlated Gaussian DP"
    preset = {"cohort.rule": "cyclic"}
    keys = {
        "privacy.decay": Key(
            0.8, "θ of correlated noise; by default the best for the rounds", most=1, positive=True, optional=True
        ),
        "privacy.weight": Key(
            0.5, "ω of correlated noise; by default the best for the rounds", most=1, positive=True, optional=True
        ),
    }

    def init(self, numbers: int) -> Any:
        return jnp.zeros(numbers)

    def perturb(self, key: Array, values: Array, scale: Array, state: Any) -> tuple[Array, Any]:
        noise = scale * jax.random.normal(key, values.shape) - self.config["privacy.weight"] * state
        return values + noise, self.config["privacy.decay"] * state + noise

    def sensitivity(self, rounds: int) -> float:
        decay, weight = self.chosen().values()
        return float(correlated.sensitivity(decay, weight, self.config["rounds"], self._gap, rounds))

    def chosen(self) -> dict[str, float]:
        config = self.config
        turns = math.ceil(config["rounds"] / round(1 / config["participation"]))
        given = map(config.get, CorrelatedGaussian.keys)
        best = correlated.best_filter(config["rounds"], self._gap, turns, *given)
        return dict(zip(CorrelatedGaussian.keys, best, strict=True))

    @property
    def _gap(self) -> int:
        """The fewest rounds from one turn of a client to its next."""
        return round(1 / self.config["participation"]) if self.config["cohort.rule"] == "cyclic" else 1


class PrivUnit(Gaussian):
    """PrivUnitG (ICML 2022). Each client stretches its upload at random, and adds normal noise across it."""

    name = "privunit"
    title = "PrivUnitG LDP"
    pure = True

    def perturb(self, key: Array, values: Array, scale: Array, state: Any) -> tuple[Array, Any]:
        # An upload of r times the clip is r parts PrivUnitG of its direction, and √(1 - r²) parts plain noise.
        along_key, key = jax.random.split(key)
        square = jnp.maximum(values @ values, 1e-37)
        clip = jnp.maximum(scale * self._ratio, 1e-18)  # an adaptive clip grows with the scale
        kept = jnp.sqrt(jnp.maximum(1 - square / clip**2, 0))
        noise = scale * jax.random.normal(key, values.shape)
        uniform = jax.random.uniform(along_key, (privunit.DRAWS,), minval=2.0**-24)
        return values * (self._along(uniform) - (1 - kept) * (noise @ values) / square) + noise, state

    def pooled(self, key: Array, shape: tuple[int, ...], clients: Array) -> Array:
        # Unlike `perturb`, it keeps the noise along each upload, which is one direction of many thousands.
        return super().pooled(key, shape, clients)

    def gain(self, stream: Any) -> Array:
        return self._along(stream.uniform(jnp.arange(privunit.DRAWS)))

    def _along(self, uniform: Array) -> Array:
        return jnp.where(self.config["privacy.noise"] > 0, privunit.along(uniform, self._ratio), 1)

    @property
    def _ratio(self) -> Array:
        noise = self.config["privacy.noise"]
        return self.config["privacy.clip"] / jnp.where(noise > 0, noise, 1)

    def check(self) -> None:
        if self.config.get("privacy.noise") and not self.config["privacy.clip"]:
            raise InputError("privunit needs a bound on uploads: set privacy.clip.")

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        return privunit.epsilon_of(ratio) * rounds

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        if not 2 * privunit.LEAST_EPSILON <= epsilon / rounds <= privunit.MOST_EPSILON / 2:
            raise InputError(f"privunit takes an ε from 2e-6 to 5e8 a round, not {epsilon / rounds:g}.")
        return privunit.ratio_for(epsilon / rounds)

    def bit_noise(self, key: Array, ratio: Array, clients: Array) -> Array:
        return pooled_laplace_noise(key, (), 1 / (BIT_SHARE * privunit.parameters(ratio, jnp)[0]), clients)


def _gaussian_delta(mu: float, z: float) -> float:
    """δ = Φ(-z) - exp(ε)·Φ(-z - μ) at ε = μ(μ/2 + z), which is exact (Balle and Wang, 2018)."""
    if abs(z) > 40:
        return scipy.special.ndtr(-z)
    # exp(ε) would overflow. With erfcx, the huge exponents cancel on paper.
    return scipy.special.ndtr(-z) - math.exp(-z * z / 2) * scipy.special.erfcx((z + mu) / math.sqrt(2)) / 2


MECHANISMS: dict[str, type[Mechanism]] = {
    x.name: x for x in (Laplace, Gaussian, CentralGaussian, CorrelatedGaussian, PrivUnit)
}
