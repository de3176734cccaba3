"""The oracle: each method in NumPy float64, with a loop over clients, dense tables and gradients by hand.

It shares nothing with the engine but the random draws, which `Draws` makes for one unpadded client at a time.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from fedjax_rec.engine.client import NEGATIVES, PAIRS, SHUFFLES
from fedjax_rec.engine.cohort import in_cohort
from fedjax_rec.engine.losses import SHUFFLE_ROUNDS
from fedjax_rec.engine.random import permute
from fedjax_rec.engine.samples import draw_samples
from fedjax_rec.engine.state import CLIENTS, COHORT, NOISE
from fedjax_rec.privacy import pooled_laplace_noise
from fedjax_rec.privacy.accounting import noise_scale

ROOM = 256


@jax.jit
def _places(stream, purpose, size):
    return permute(stream.branch(purpose), jnp.arange(ROOM), size, SHUFFLE_ROUNDS)


@partial(jax.jit, static_argnums=(4, 5))
def _sampled_items(stream, history, size, avoid, negatives, items):
    samples = draw_samples(stream.branch(NEGATIVES), history, size, avoid, negatives, items, items)
    return samples.ids[samples.row], samples.total


class Draws:
    """One client's examples in one round: (item, label) for `bce`, (positive, negative) for `bpr`."""

    def __init__(self, state, data, config, user):
        self.stream, self.epochs = state.stream(CLIENTS).fold(user), 0
        self.history, negatives = data.train[user], config["client.negatives"]
        avoid = data.touched if config["protocol"] == "published" else data.train
        lists = (part.padded(np.array([user]), data.items, data.items)[0] for part in (data.train, avoid))
        items, total = _sampled_items(self.stream, next(lists), len(self.history), next(lists), negatives, data.items)
        self.items = np.asarray(items)[:total]
        drawn = self.items[len(self.history) :]
        if config["client.loss"] == "bce":
            self.examples = np.stack([self.items, np.arange(total) < len(self.history)], axis=1)
        else:
            self.examples = np.stack([self.history[self.places(PAIRS, len(drawn)) // negatives], drawn], axis=1)

    def places(self, purpose, size):
        return np.asarray(_places(self.stream, purpose, size))[:size]

    def batches(self, epochs, size):
        for _ in range(epochs):
            shuffled = self.examples[np.argsort(self.places(SHUFFLES + self.epochs, len(self.examples)))]
            self.epochs += 1
            yield from np.split(shuffled, range(size, len(shuffled), size)) if size else [shuffled]


class Optimizer:
    def __init__(self, kind, rate, decay=0.0):
        self.kind, self.rate, self.decay = kind, rate, decay
        self.m = self.v = self.t = 0

    def step(self, x, g):
        g = g + self.decay * x
        if self.kind == "momentum":
            g = self.m = 0.9 * self.m + g
        if self.kind == "adam":
            self.t += 1
            self.m, self.v = 0.9 * self.m + 0.1 * g, 0.999 * self.v + 0.001 * g * g
            g = self.m / (1 - 0.9**self.t) / (np.sqrt(self.v / (1 - 0.999**self.t)) + 1e-8)
        return x - self.rate * g


def table(x, buffered=True):
    return x["Q"] + x["A"] @ x["B"] if buffered and "A" in x else x["Q"]


class Twin:
    def __init__(self, config, data, start):
        """`start` is the engine's first parameters."""
        self.config, self.data = config, data
        start = jax.tree.map(np.float64, start)
        self.Q = start.pop("Q") if "server.lr" in config else None
        self.private = [{name: x[user] for name, x in start.items()} for user in range(data.users)]
        for own in self.private:
            if "A" in own:
                own["A"] = np.zeros((data.items, config["buffer.rank"]))
        self.copies = {}
        if self.Q is not None:
            self.server = Optimizer(config["server.optimizer"], config["server.lr"], config["server.weight_decay"])

    def loss_and_gradients(self, x, batch, history, buffered):
        scores, slope = table(x, buffered) @ x["p"], np.zeros(self.data.items)
        first, second = batch.T
        if self.config["client.loss"] == "bce":
            loss = np.logaddexp(0, scores[first]) - second * scores[first]
            np.add.at(slope, first, (expit(scores[first]) - second) / len(batch))
        else:
            loss = np.logaddexp(0, scores[second] - scores[first])
            pull = expit(scores[second] - scores[first]) / len(batch)
            np.add.at(slope, first, -pull)
            np.add.at(slope, second, pull)
        g = {"Q": np.outer(slope, x["p"]), "p": table(x, buffered).T @ slope}
        if buffered and "A" in x:
            g |= {"A": g["Q"] @ x["B"].T, "B": x["A"].T @ g["Q"]}
            if self.config["buffer.rows"] == "history":
                g["A"][np.setdiff1d(np.arange(self.data.items), history)] = 0
        return loss.mean(), g

    def train(self, x, draws, rates, epochs, buffered=True):
        config = self.config
        decay = {"p": config["private.weight_decay"]}
        optimizers = {n: Optimizer(config["client.optimizer"], rate, decay.get(n, 0)) for n, rate in rates.items()}
        shared = [name for name in rates if name == "Q" and self.Q is not None]
        groups = {"sam.rho_shared": shared, "sam.rho_private": [name for name in rates if name not in shared]}
        for batch in draws.batches(epochs, config["client.batch_size"]):
            _, g = self.loss_and_gradients(x, batch, draws.history, buffered)
            uphill = dict(x)
            for radius, names in groups.items():
                norm = np.sqrt(sum((g[name] ** 2).sum() for name in names))
                uphill |= {name: x[name] + config[radius] * g[name] / norm for name in names if norm > 0}
            _, g = self.loss_and_gradients(uphill, batch, draws.history, buffered)
            x = x | {name: optimizer.step(x[name], g[name]) for name, optimizer in optimizers.items()}
        return x

    def fedmf(self, x, draws):
        rate = self.config["client.lr"]
        return self.train(
            x, draws, {"Q": rate, "p": rate * self.config["private.lr_scale"]}, self.config["client.epochs"]
        )

    def pfedclr(self, x, draws):
        config = self.config
        x = self.train(x, draws, {"Q": config["client.lr"]}, config["client.epochs"], buffered=False)
        rates = {"p": config["client.lr"] * config["private.lr_scale"]}
        rates |= {name: config["buffer.lr"] for name in "AB" if name in x}
        return self.train(x, draws, rates, config["private.epochs"])

    def round(self, state):
        """The round that the engine runs from `state`, of which only the random streams are read."""
        config, data = self.config, self.data
        update = {
            "calibrated-sam": self.pfedclr,
            "pfedclr": self.pfedclr,
            "fedmf": self.fedmf,
            "local": self.fedmf,
        }
        size = round(config["participation"] * data.users)
        cohort = np.flatnonzero(in_cohort(state.stream(COHORT), jnp.arange(data.users), size, data.users))
        total, weights, losses = 0, np.zeros(data.items), []
        for user in cohort:
            draws = Draws(state, data, config, user)
            x = update[config["method"]]({"Q": self.Q} | self.private[user], draws)
            losses.append(self.loss_and_gradients(x, draws.examples, draws.history, True)[0])
            self.private[user] = {name: x[name] for name in self.private[user]}
            if self.Q is None:
                continue
            self.copies[user], upload = x["Q"], x["Q"] - self.Q
            if 0 < config["privacy.clip"] < np.abs(upload).sum():
                upload *= config["privacy.clip"] / np.abs(upload).sum()
            weight = len(draws.history) if config["server.weights"] == "size" else 1
            total += weight * upload
            weights[np.unique(draws.items) if config["server.average"] == "touched" else ...] += weight
        if self.Q is not None:
            noise = pooled_laplace_noise(state.stream(NOISE).key(), (self.Q.size,), noise_scale(config), size)
            total += np.asarray(noise).reshape(self.Q.shape)
            self.Q = self.server.step(self.Q, -total / np.maximum(weights, 1)[:, None])
        return np.mean(losses)

    def scores(self, user):
        own = self.copies.get(user, self.Q) if self.config.get("eval.table") == "local" else self.Q
        x = {"Q": own} | self.private[user]
        return table(x) @ x["p"]
