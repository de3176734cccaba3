"""What the next-item methods share. A user's own extends `SequenceMethod` too."""

import math
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import normal
from optax import tree

from fedjax_rec.engine import (
    OPTIMIZER,
    SERVER_STEP,
    STEPS,
    VECTORS,
    Client,
    History,
    Method,
    NextItem,
    Parameter,
    Parameters,
    Params,
    affine,
    may_be_on,
    only,
    stepped_names,
)
from fedjax_rec.errors import InputError
from fedjax_rec.key import FromData, Key, KeyValues, Sizes

_SPARSE = 12  # training interactions for each item, as on Amazon Sports
_DENSE = 250  # as on ML-1M
_SPARSE_SHARE = 0.0144
_LEAST_COHORT = 32
_MOST_COHORT = 2048
_VALIDATIONS = 10


def by_density(sparse: float, dense: float, digits: int = 2) -> FromData:
    """A value for sparse data and one for dense. Between them it follows the logarithm of the interactions an item."""

    def rule(sizes: Sizes) -> float:
        density = sizes.histories.mean() * sizes.clients / sizes.items
        return round(np.interp(np.log(density), np.log([_SPARSE, _DENSE]), [sparse, dense]), digits)

    return FromData(sparse, rule)


def annealed(sparse: int, dense: int) -> dict[str, float]:
    """A preset's keys for so many rounds, over which the server's rate falls."""
    rounds = by_density(sparse, dense, digits=-2)
    every = FromData(sparse // _VALIDATIONS, lambda sizes: rounds.at(sizes) // _VALIDATIONS)
    return {"rounds": rounds, "server.anneal": rounds, "eval.every": every}


def cohort_share(dense: float) -> FromData:
    """A `participation` that is `dense` on dense data, unless the cohort would be very small or very large."""

    def rule(sizes: Sizes) -> float:
        cohort = by_density(_SPARSE_SHARE, dense, digits=4).at(sizes) * sizes.clients
        return min(np.clip(cohort, _LEAST_COHORT, _MOST_COHORT) / sizes.clients, 1)

    return FromData(_SPARSE_SHARE, rule)


def window_between(least: int, most: int) -> FromData:
    """It holds nine histories in ten."""
    return FromData(most, lambda sizes: np.clip(np.quantile(sizes.histories, 0.9, method="higher"), least, most))


_OF_BOTH = {"eval.context": "validation", "model.dim": 64, "model.init_scale": 0.02}
PRESET = _OF_BOTH | {
    "participation": cohort_share(0.0212),
    "model.dropout": by_density(0.5, 0.1),
    "sequence.window": window_between(8, 50),
    "sequence.negatives": 128,
    "server.optimizer": "adamw",
    "server.lr": by_density(0.005, 0.006, digits=4),
    "server.weight_decay": by_density(0.3, 0.1),
    **annealed(1000, 2500),
}
# The published central recipe for ML-1M: up to 100 epochs, with a round of 128 clients for a batch.
PAPER = _OF_BOTH | {
    "participation": FromData(1.0, lambda sizes: min(128 / sizes.clients, 1)),
    "model.dropout": 0.1,
    "sequence.window": 200,
    "sequence.stretch": "latest",
    "server.optimizer": "adam",
    "server.lr": 0.001,
    "rounds": FromData(100, lambda sizes: 100 * math.ceil(sizes.clients / 128)),
    "eval.every": FromData(1, lambda sizes: math.ceil(sizes.clients / 128)),
    "eval.patience": 10,
}


# A silo takes an epoch of Adam on batches of users, and the server averages.
ON_SILOS = {
    "rounds": 100,
    "eval.every": 10,
    "participation": 1.0,
    "client.optimizer": "adam",
    "client.lr": 0.003,
    "client.batch_size": 16,
    "server.optimizer": "sgd",
    "server.lr": 1.0,
    "server.weight_decay": 0.0,
    "server.anneal": 0.0,
}


ATTENTION = {
    "model.blocks": Key(1, "blocks of self-attention", least=1, most=64),
    "model.heads": Key(1, "heads of self-attention", least=1),
}


def check_heads(config: KeyValues) -> None:
    if config["model.dim"] % config["model.heads"]:
        raise InputError(f"model.heads={config['model.heads']} must divide model.dim={config['model.dim']}.")


class SequenceMethod(Method):
    """A next-item method. A subclass gives `encoder`: a flax module from `[steps, dim]` rows and `train` to queries.

    1. A client takes a stretch of its history, and scores the item table Q against each step's query.
    2. It takes local steps on the softmax of each step's next item. By default that is one gradient.
    3. It uploads the change, times its share of a full window. Nothing is private.

    With one gradient, a round is a step of central training on the cohort's summed loss.

    Examples:
        >>> import flax.linen as nn
        >>> class LastItem(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, rows, train):
        ...         return nn.Dense(rows.shape[1])(nn.Dropout(0.2, deterministic=not train)(rows))
        >>> class Markov(fr.SequenceMethod):
        ...     def encoder(self):
        ...         return LastItem()
        >>> fr.run(Markov, "synthetic", {"data.clients": 100, "data.follow": 0.5}, rounds=5)
    """

    task = NextItem
    takes = (*VECTORS, *OPTIMIZER, *STEPS, "sam.rho_shared", *SERVER_STEP, "server.average")
    keys = {
        "model.dropout": Key(0.0, "the share of a sequence model's numbers that training drops", most=0.9, traced=False)
    }
    presets = {"tuned": PRESET}
    silo_presets = {"tuned": ON_SILOS}
    space = {
        "server.lr": (0.0005, 0.02, "log"),
        "server.weight_decay": (0.02, 1.0, "log"),
        "model.dropout": [0.1, 0.3, 0.5],
    }

    def encoder(self) -> nn.Module:
        """The flax module. It may be made from `self.config`, and it draws from the stream `dropout`."""
        raise NotImplementedError

    def parameters(self) -> Parameters:
        dim = self.config["model.dim"]
        example = self.config["sequence.window"], dim
        return {
            "Q": Parameter(normal(self.config["model.init_scale"]), (dim,), shared=True, rows="all"),
            "W": Parameter(lambda rng, _: self.encoder().init(rng, jnp.zeros(example), False), shared=True),
        }

    def encode(self, params: Params, history: History, key: Array | None) -> Array:
        return self.encoded(params["W"], history.rows["Q"], key)

    def encoded(self, weights: Params, rows: Array, key: Array | None) -> Array:
        """The encoder's queries for these `[steps, dim]` rows."""
        rngs = {} if key is None else {"dropout": key}
        return cast(Array, self.encoder().apply(weights, rows, bool(rngs), rngs=rngs))

    @affine
    def score(self, params: Params) -> Array:
        return params["Q"] @ params["p"]

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        shared = only(stepped_names(self), params)
        share = client.examples / (self.config["sequence.window"] * jnp.maximum(client.users, 1))
        if self._takes_one_gradient():
            return self._one_gradient(params, shared, client, share)
        local = client.train(params, dict.fromkeys(shared, self.optimizer(self.config["client.lr"])))
        return local, tree.scale(share, tree.sub(only(shared, local), shared))

    def reported_loss(self, params: Params, client: Client) -> Array:
        """After one gradient it is the loss of that step, which saves a pass through the model."""
        return params["loss"] if "loss" in params else client.loss(params)

    def _takes_one_gradient(self) -> bool:
        config = self.config
        steps = config["client.optimizer"], config["client.epochs"], config["client.batch_size"]
        return steps == ("sgd", 1, 0) and not may_be_on(config["sam.rho_shared"])

    def _one_gradient(self, params: Params, shared: Params, client: Client, share: Array) -> tuple[Params, Params]:
        """As `client.train` would, but the upload is the gradient itself, and no copy is formed for its sake."""
        loss, back = jax.vjp(lambda x: client.loss(params | x, key=client.key("dropout")), shared)
        [upload] = back(-self.config["client.lr"] * share)
        local = tree.add_scale(shared, 1 / jnp.where(share > 0, share, 1), upload)
        return params | local | {"loss": loss}, upload
