"""The engine's random draws, for one unpadded client at a time: all that the twin shares with it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_rec.engine.arrays.random import permute
from fedjax_rec.engine.interface.client import PAIRS, SAMPLES, SHUFFLES
from fedjax_rec.engine.local.losses import SHUFFLE_ROUNDS
from fedjax_rec.engine.local.negatives import draw_samples
from fedjax_rec.engine.rounds.state import round_streams

ROOM = 256


@jax.jit
def _places(stream, purpose, size):
    return permute(stream.branch(purpose), jnp.arange(ROOM), size, SHUFFLE_ROUNDS)


@partial(jax.jit, static_argnums=(4, 5))
def _sampled_items(stream, history, size, avoid, negatives, items):
    samples = draw_samples(stream.branch(SAMPLES), history, size, avoid, negatives, items, items)
    return samples.ids[samples.row], samples.total


def noise_key(state, data):
    low, high = np.frombuffer(data.training_digest, "<u4", 2)
    return round_streams(state.seed, state.round).noise.fold(low).fold(high).rng()


class Draws:
    """One client's examples in one round: (item, label) for `bce`, (positive, negative) for `bpr`."""

    def __init__(self, state, data, config, user, hidden=()):
        self.stream = round_streams(state.seed, state.round, config["client.resample"]).clients.fold(user)
        self.epochs = 0
        self.history, negatives = data.train[user], config["client.negatives"]
        avoid = data.touched if config["protocol"] == "published" else data.train
        lists = (
            np.append(x, [data.items] * (data.items - len(x))) for x in (self.history, np.union1d(avoid[user], hidden))
        )
        lists = (x.astype(np.int32) for x in lists)
        items, total = _sampled_items(self.stream, next(lists), len(self.history), next(lists), negatives, data.items)
        self.items = np.asarray(items)[:total]
        drawn = self.items[len(self.history) :]
        if config["client.loss"] == "bce":
            self.examples = np.stack([self.items, np.arange(total) < len(self.history)], axis=1)
        elif config["client.loss"] == "softmax":
            self.examples = np.stack([self.history, self.history], axis=1)
        else:
            self.examples = np.stack([self.history[self.places(PAIRS, len(drawn)) // negatives], drawn], axis=1)

    def places(self, purpose, size):
        return np.asarray(_places(self.stream, purpose, size))[:size]

    def batches(self, epochs, size):
        for _ in range(epochs):
            shuffled = self.examples[np.argsort(self.places(SHUFFLES + self.epochs, len(self.examples)))]
            self.epochs += 1
            yield from np.split(shuffled, range(size, len(shuffled), size)) if size else [shuffled]
