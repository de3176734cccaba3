"""Evaluation inside a compiled program. A run does it on the host, where it keeps each user's ranks."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from fedjax_rec.data import Dataset
from fedjax_rec.data.candidates import candidates

from ..arrays import take
from ..batching.size_classes import SizeClass, of_users
from ..machine.devices import AXIS
from ..rounds.state import ClientState
from .gains import gains
from .scorer import Queries, Scorer


@struct.dataclass
class HeldOut:
    """The validation or the test part of a data set as a pytree, for `sim.evaluate`. Each leaf is `[users, ...]`.

    Attributes:
        items: `[users, most]`, each user's held-out items. Padding is the catalogue's size.
        also_known: `[users, most]`, the items beside the training items that are not ranked.
        candidates: `[users, candidates]`, the sampled negatives.

    Examples:
        >>> jax.jit(lambda sim, state, part: sim.evaluate(state, part))(sim, state, fr.HeldOut.of(data))
    """

    items: np.ndarray
    also_known: np.ndarray
    candidates: np.ndarray
    part: str = struct.field(pytree_node=False, default="validation")

    @classmethod
    def of(cls, data: Dataset, part: str = "validation") -> Self:
        users = np.arange(data.users)
        lists = (x.padded(users, max(x.sizes.max(), 1), data.items) for x in data.held_out(part))
        return cls(next(lists), next(lists), candidates(data, part, users), part)


def held_out_metrics(
    scorer: Scorer, classes: tuple[SizeClass, ...], part: HeldOut, cuts: tuple[int, ...]
) -> dict[str, Array]:
    """They are NaN if a score is not finite."""

    def one(group: SizeClass, own: ClientState, slot: Array) -> dict[str, Array]:
        user = group.data.number[slot]
        mine = take(part, user)
        sampled, full = scorer.ahead(group, own, Queries(slot, mine.items, mine.also_known, mine.candidates))
        real = (mine.items < scorer.items) & (user >= 0)
        spoilt = jnp.where((real & jnp.isinf(full)).any(), jnp.nan, 0)
        sampled = jnp.where(real, sampled, jnp.inf) + 1
        # A user's held-out items queue behind each other.
        full = jnp.sort(jnp.where(real, full, jnp.inf)) + 1 + jnp.arange(len(real))
        metrics = gains(sampled, full, jnp.maximum(real.sum(), 1), len(real), cuts, jnp)
        return {name: x.sum() + spoilt for name, x in metrics.items()} | {"users": real.any()}

    by_class = [
        jax.lax.map(partial(one, group, own), jnp.arange(group.slots), batch_size=scorer.chunk)
        for group, own in zip(of_users(classes), scorer.state.clients, strict=False)
    ]
    sums = jax.lax.psum(jax.tree.map(lambda *xs: sum(x.sum() for x in xs), *by_class), AXIS)
    users = sums.pop("users")
    return {name: x / users for name, x in sums.items()}
