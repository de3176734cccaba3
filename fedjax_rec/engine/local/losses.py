"""The training losses. A minibatch is a vector of counts, so no step gathers or scatters rows."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.arrays.random import Stream, permute
from fedjax_rec.engine.local.negatives import NEGATIVES, Samples
from fedjax_rec.errors import InputError
from fedjax_rec.key import declare

SHUFFLE_ROUNDS = 12
NEGATIVE_WEIGHT = declare(
    "client.negative_weight",
    1.0,
    "beside a positive's 1: a negative's weight in `bce`, and that of all negatives in `softmax`",
)

# JAX differentiates softplus through a logarithm and two exponentials; the sigmoid needs one exponential.
_softplus = jax.custom_jvp(jax.nn.softplus)
_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


class CrossEntropy:
    """Mean binary cross-entropy. Its examples are the samples, and a batch counts them by row."""

    def __init__(self, samples: Samples, config: Mapping[str, Any], stream: Stream) -> None:
        self._labels = (jnp.arange(len(samples.ids)) < samples.positives).astype(jnp.float32)
        negatives, weight = NEGATIVES(config), NEGATIVE_WEIGHT(config)
        self._importance = jnp.where(self._labels, 1, weight) * ((1 + negatives) / (1 + negatives * weight))
        self.examples = samples.total
        self.entry = samples.row  # [most examples], where each example is counted in a batch
        self.everything = samples.counts

    def __call__(self, scores: Array, weights: Array) -> Array:
        return (weights * self._importance) @ (_softplus(scores) - self._labels * scores)


class Pairwise:
    """BPR, the mean of -log σ(s⁺ - s⁻). Each negative is one example, paired with a random positive."""

    def __init__(self, samples: Samples, config: Mapping[str, Any], stream: Stream) -> None:
        negatives = NEGATIVES(config)
        self.examples = samples.total - samples.positives
        pair = jnp.arange(len(samples.row) // (1 + negatives) * negatives)
        real = pair < self.examples
        self._positive = jnp.where(real, permute(stream, pair, self.examples, SHUFFLE_ROUNDS) // negatives, 0)
        self._negative = jnp.where(real, samples.row[pair + samples.positives], 0)
        self.entry = jnp.where(real, pair, len(pair))
        self.everything = real.astype(jnp.float32)

    def __call__(self, scores: Array, weights: Array) -> Array:
        return weights @ _softplus(scores[self._negative] - scores[self._positive])


class Softmax:
    """The mean of -log softmax. Each positive is one example, and competes with all the client's negatives."""

    def __init__(self, samples: Samples, config: Mapping[str, Any], stream: Stream) -> None:
        positive = jnp.arange(len(samples.ids)) < samples.positives
        # Whatever their number, the negatives together weigh as much as `client.negative_weight` of them.
        negatives = jnp.where(positive, 0, samples.counts)
        self._shares = negatives * (NEGATIVE_WEIGHT(config) / jnp.maximum(negatives.sum(), 1))
        self.examples, self.everything = samples.positives, positive.astype(jnp.float32)
        places = jnp.arange(len(samples.row) // (1 + NEGATIVES(config)), dtype=jnp.int32)
        self.entry = jnp.where(places < samples.positives, places, len(samples.ids))

    def __call__(self, scores: Array, weights: Array) -> Array:
        top = jax.lax.stop_gradient(jnp.where(self._shares > 0, scores, -1e30).max())
        total = self._shares @ jnp.exp(jnp.where(self._shares > 0, scores - top, 0))
        return weights @ _softplus(top + jnp.log(total + 1e-30) - scores)


Loss = CrossEntropy | Pairwise | Softmax
LOSSES: dict[str, type[Loss]] = {"bce": CrossEntropy, "bpr": Pairwise, "softmax": Softmax}
LOSS = declare(
    "client.loss", "bce", "the training loss: cross-entropy, pairwise, or a sampled softmax", choices=tuple(LOSSES)
)


def check_loss(config: Mapping[str, Any]) -> None:
    if LOSS(config) == "bpr" and NEGATIVE_WEIGHT(config) != 1:
        raise InputError("client.negative_weight does not apply to client.loss=bpr. Set it to 1.")
