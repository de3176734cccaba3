"""Aggregation: the sum of the uploads, their noise, the mean, and the server's step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from fedjax_rec.engine.batching.blocks import add_rows
from fedjax_rec.engine.batching.layout import Layout
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.local.negatives import Samples
from fedjax_rec.engine.local.optimizers import OPTIMIZERS, named_optimizer
from fedjax_rec.engine.norms import count_norms, no_norms
from fedjax_rec.key import declare
from fedjax_rec.privacy.accounting import NOISE, mechanism_of

OPTIMIZER = declare(
    "server.optimizer", "sgd", "the optimiser that steps on minus the mean upload", "uploads", choices=tuple(OPTIMIZERS)
)
LR = declare("server.lr", 1.0, "the server's learning rate; SGD at 1 is plain averaging", "uploads")
WEIGHT_DECAY = declare("server.weight_decay", 0.0, "this times a shared parameter is added to its gradient", "uploads")
AVERAGE = declare(
    "server.average",
    "all",
    "a row's mean is over the cohort, those who touched it, or every client, absent or not",
    "uploads",
    choices=("all", "touched", "population"),
)
WEIGHTS = declare(
    "server.weights",
    "equal",
    "clients weigh alike, or by their histories' lengths",
    "uploads",
    choices=("equal", "size"),
)


@struct.dataclass
class Totals:
    """Running sums over the cohort."""

    uploads: Params
    weight: Array
    row_weights: Array | None  # [items], the weight of the clients that touched each row
    norms: Array | None  # a histogram of the uploads' norms before the clip


def leak(config: Mapping[str, Any]) -> str | None:
    """The setting, if any, under which the server learns from a client more than its upload."""
    found = [(AVERAGE, "touched"), (WEIGHTS, "size")]
    return next((f"{key.name}={value}" for key, value in found if key(config) == value), None)


def weight(method: Method, history: Array, real: Array) -> Array:
    """A client's weight in the mean, from the length of its history. Padding has none."""
    return jnp.where(real, history if WEIGHTS(method.config) == "size" else 1, 0.0)


def no_totals(method: Method, shared: Params, items: int) -> Totals:
    by_row = AVERAGE(method.config) == "touched"
    return Totals(
        jax.tree.map(jnp.zeros_like, shared),
        jnp.zeros(()),
        jnp.zeros(items) if by_row else None,
        no_norms() if shared else None,
    )


def add_uploads(
    method: Method, totals: Totals, uploads: Params, weights: Array, samples: Samples, norms: Array | None
) -> Totals:
    """Add a chunk's weighted uploads. Every argument after `totals` has a first axis over its clients."""
    layout, ids = Layout(method), samples.ids
    sums = {
        name: add_rows(total, ids, uploads[name])
        if layout[name].by_item
        else jax.tree.map(lambda total, upload: total + _over_clients(upload), total, uploads[name])
        for name, total in totals.uploads.items()
    }
    rows = totals.row_weights
    if rows is not None:
        rows = add_rows(rows, ids, weights[:, None] * (samples.counts > 0))
    histogram = None if totals.norms is None or norms is None else count_norms(totals.norms, norms, weights > 0)
    return Totals(sums, totals.weight + weights.sum(), rows, histogram)


def _over_clients(x: Array) -> Array:
    """The sum over the first axis, as a product, which is faster on a CPU."""
    return jnp.tensordot(jnp.ones(len(x), x.dtype), x, 1, precision="highest")


def with_noise(method: Method, totals: Totals, cohort: Array, key: Array) -> Totals:
    """Add the whole cohort's noise to every coordinate of the sums."""
    if NOISE.name not in method.config:
        return totals
    scale = NOISE(method.config)

    def noisy(sums: Params) -> Params:
        flat, unflatten = ravel_pytree(sums)
        return unflatten(flat + mechanism_of(method.config).pooled_noise(key, flat.shape, scale, cohort))

    return replace(totals, uploads=jax.lax.cond(scale > 0, noisy, lambda sums: sums, totals.uploads))


def server_optimizer(config: Mapping[str, Any]) -> optax.GradientTransformation:
    if OPTIMIZER.name not in config:
        return optax.identity()
    return named_optimizer(OPTIMIZER(config), LR(config), WEIGHT_DECAY(config))


def server_step(method: Method, shared: Params, state: Any, totals: Totals) -> tuple[Params, Any]:
    """Step on minus the mean upload, so that SGD at rate 1 is plain averaging."""
    config, layout, sums = method.config, Layout(method), totals.uploads
    gradient = {
        name: -total / jnp.expand_dims(jnp.maximum(totals.row_weights, 1), range(1, total.ndim))
        if layout[name].by_item and totals.row_weights is not None
        else jax.tree.map(lambda x: -x / totals.weight, total)
        for name, total in sums.items()
    }
    updates, state = server_optimizer(config).update(gradient, state, shared)
    return optax.apply_updates(shared, updates), state
