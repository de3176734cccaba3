"""The training losses. A minibatch is a vector of counts, so no step gathers or scatters rows."""

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Stream, added_up, permute
from .negatives import Samples

SHUFFLE_ROUNDS = 12
LOWEST = -1e30  # a score that counts for nothing

# JAX differentiates softplus through a logarithm and two exponentials; the sigmoid needs one exponential.
softplus = jax.custom_jvp(jax.nn.softplus)
softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


class Loss:
    """A loss on one client's samples.

    It is made from them, the longest history of the client's size class, the negatives for each positive, their weight,
    and a stream of random numbers. On a tile it gives that tile's share of its client's loss.
    """

    examples: Array  # how many an epoch has
    entry: Array  # [most examples], where each example is counted in a batch
    everything: Array  # the batch that holds all examples

    def __call__(self, scores: Array, batch: Array) -> Array:
        raise NotImplementedError


class CrossEntropy(Loss):
    """Mean binary cross-entropy. Its examples are the samples, and a batch counts them by row."""

    def __init__(self, samples: Samples, longest: int, negatives: int, weight: Array | float, stream: Stream) -> None:
        self._labels = samples.positive.astype(jnp.float32)
        self._importance = jnp.where(self._labels, 1, weight) * ((1 + negatives) / (1 + negatives * weight))
        self.examples = samples.total
        self.entry = samples.row
        self.everything = samples.counts

    def __call__(self, scores: Array, batch: Array) -> Array:
        return added_up(batch * self._importance * (softplus(scores) - self._labels * scores))


class Pairwise(Loss):
    """BPR, the mean of -log σ(s⁺ - s⁻). Each negative is one example, paired with a random positive."""

    def __init__(self, samples: Samples, longest: int, negatives: int, weight: Array, stream: Stream) -> None:
        self.examples = samples.total - samples.positives
        pair = jnp.arange(longest * negatives)
        real = pair < self.examples
        self._positive = jnp.where(real, permute(stream, pair, self.examples, SHUFFLE_ROUNDS) // negatives, 0)
        self._negative = jnp.where(real, samples.row[pair + samples.positives], 0)
        self.entry = jnp.where(real, pair, len(pair))
        self.everything = real.astype(jnp.float32)

    def __call__(self, scores: Array, batch: Array) -> Array:
        return batch @ softplus(scores[self._negative] - scores[self._positive])


class Softmax(Loss):
    """The mean of -log softmax. Each positive is one example, and competes with all the client's negatives."""

    def __init__(self, samples: Samples, longest: int, negatives: int, weight: Array, stream: Stream) -> None:
        # Whatever their number, the negatives together weigh as much as `weight` of them.
        counts = jnp.where(samples.positive, 0, samples.counts)
        shares = counts * (weight / jnp.maximum(samples.total - samples.all_positives, 1))
        self._drawn = shares > 0
        self._log_shares = jnp.log(jnp.where(self._drawn, shares, 1))
        self._tile = samples.tile
        self.examples = samples.all_positives
        self.everything = samples.positive.astype(jnp.float32)
        places = jnp.arange(longest, dtype=jnp.int32)
        self.entry = jnp.where(places < samples.positives, places, len(samples.ids))

    def __call__(self, scores: Array, batch: Array) -> Array:
        weighed = jnp.where(self._drawn, scores + self._log_shares, LOWEST)
        top = self._tile.max(weighed.max())
        against = top + jnp.log(self._tile.total(added_up(jnp.exp(weighed - top))))
        first = slice(len(self.entry))  # the positives lie within these rows
        return added_up(batch[first] * softplus(against - scores[first]))


LOSSES = {"bce": CrossEntropy, "bpr": Pairwise, "softmax": Softmax}
