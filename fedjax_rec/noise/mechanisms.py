"""What `privacy.mechanism` names: a norm to clip, a noise, who adds it, and the ε that follows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import scipy
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys

from . import privunit
from .clipping import clip_l1, clip_l2

_EXACT_BELOW = 10
_LOWEST = -1 + 2.0**-24  # the float32 next to -1
Shape = tuple[int, ...]
BIT_SHARE = 0.25  # of the ε of a pure mechanism, and of the ratio of a Gaussian one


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


class Mechanism:
    """`ratio` is the sensitivity over the noise's scale; the sensitivity is `span` times the clip."""

    keys: Keys = {}
    title: str
    norm: str
    local = True
    span = 2
    pure = True  # whether δ is 0
    threat_model = "The server sees each noisy upload and who sent it, and need not be trusted."
    neighbouring = "Neighbouring: any two histories of one client."
    clip: Callable[[Any, ArrayLike], tuple[Any, Array]]

    def noise(self, rng: Array, shape: Shape, scale: ArrayLike) -> Array:
        """One draw for every coordinate: a client's, or if the mechanism is not local, the sum's."""
        raise NotImplementedError

    def pooled_noise(self, rng: Array, shape: Shape, scale: ArrayLike, clients: ArrayLike) -> Array:
        """The noise in the sum of `clients` uploads."""
        raise NotImplementedError

    def bit_noise(self, rng: Array, ratio: Array, clients: Array) -> Array:
        """The noise in the sum of adaptive clipping's bits of ±½. It spends `BIT_SHARE` of what an upload does."""
        return self.pooled_noise(rng, (), self.span / 2 / (BIT_SHARE * ratio), clients)

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        raise NotImplementedError

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        """The inverse of `epsilon`."""
        raise NotImplementedError


class Laplace(Mechanism):
    title = "Laplace LDP"
    norm = "L1"
    clip = staticmethod(clip_l1)

    def noise(self, rng: Array, shape: Shape, scale: ArrayLike) -> Array:
        return laplace_noise(rng, shape, scale)

    def pooled_noise(self, rng: Array, shape: Shape, scale: ArrayLike, clients: ArrayLike) -> Array:
        return pooled_laplace_noise(rng, shape, scale, clients)

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        return ratio * rounds

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        return epsilon / rounds


class Gaussian(Mechanism):
    """T rounds at one ratio compose, exactly, to a single Gaussian mechanism at √T times that ratio."""

    keys = {"privacy.delta": Key(1e-5, "δ of the Gaussian mechanisms", least=1e-30, most=0.5, positive=True)}
    title = "Gaussian LDP"
    norm = "L2"
    pure = False
    clip = staticmethod(clip_l2)

    def noise(self, rng: Array, shape: Shape, scale: ArrayLike) -> Array:
        return jax.random.normal(rng, shape) * scale

    def pooled_noise(self, rng: Array, shape: Shape, scale: ArrayLike, clients: ArrayLike) -> Array:
        return self.noise(rng, shape, scale * jnp.sqrt(clients) if self.local else scale)

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        mu = ratio * math.sqrt(rounds)
        if _gaussian_delta(mu, -mu / 2) <= delta:
            return 0.0
        return mu * (
            mu / 2 + scipy.optimize.brentq(lambda z: _gaussian_delta(mu, z) - delta, max(-mu / 2, -40), 40, xtol=1e-13)
        )

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        def excess(log_mu: float) -> float:
            mu = math.exp(log_mu)
            return _gaussian_delta(mu, epsilon / mu - mu / 2) - delta

        return math.exp(scipy.optimize.brentq(excess, -200, 60, xtol=1e-14)) / math.sqrt(rounds)


class CentralGaussian(Gaussian):
    title = "Central Gaussian DP"
    local = False
    span = 1
    threat_model = "The server sees only the noisy sum and who took part, as under secure aggregation."
    neighbouring = (
        "Neighbouring: one user's uploads added to the sums or removed; the cohorts and their size are public. "
        "For any two histories, as in a local ε, the sensitivity is twice as large."
    )


class PrivUnit(Gaussian):
    """Its noise is the isotropic part alone. The client also multiplies its upload by `privunit.along`."""

    keys = {}
    title = "PrivUnitG LDP"
    pure = True
    span = 1

    def bit_noise(self, rng: Array, ratio: Array, clients: Array) -> Array:
        return pooled_laplace_noise(rng, (), 1 / (BIT_SHARE * privunit.parameters(ratio, jnp)[0]), clients)

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        return privunit.epsilon_of(ratio) * rounds

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        if not 2 * privunit.LEAST_EPSILON <= epsilon / rounds <= privunit.MOST_EPSILON / 2:
            raise InputError(f"privunit takes an ε from 2e-6 to 5e8 a round, not {epsilon / rounds:g}.")
        return privunit.ratio_for(epsilon / rounds)


def _gaussian_delta(mu: float, z: float) -> float:
    """δ = Φ(-z) - exp(ε)·Φ(-z - μ) at ε = μ(μ/2 + z), which is exact (Balle and Wang, 2018)."""
    if abs(z) > 40:
        return scipy.special.ndtr(-z)
    # exp(ε) would overflow. With erfcx, the huge exponents cancel on paper.
    return scipy.special.ndtr(-z) - math.exp(-z * z / 2) * scipy.special.erfcx((z + mu) / math.sqrt(2)) / 2


MECHANISMS: dict[str, Mechanism] = {
    "laplace": Laplace(),
    "gaussian": Gaussian(),
    "central-gaussian": CentralGaussian(),
    "privunit": PrivUnit(),
}
