"""What a silo trains on in one round: its users' interactions with their negatives, or their stretches of history.

Each user draws just what they would as a client of their own. Arrays have room for the largest silo, but the work on
them ends where this silo's part does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ..arrays import Params, Stream, add_rows, permute, running_total, take
from .losses import LOWEST, SHUFFLE_ROUNDS, softplus
from .negatives import draws_from_sums, gaps_between_draws
from .tasks import ClientData, Task

_ROWS_IN_A_BLOCK = 2**14


@struct.dataclass
class Members:
    """A silo's users, and their interactions end to end. Each user's items are sorted."""

    user: Any  # [members], their numbers in the data set; -1 is padding
    start: Any  # [members], where their interactions begin
    size: Any  # [members]
    member: Any  # [pairs], whose each interaction is
    item: Any  # [pairs]
    timeline: Any  # [pairs], each user's items in time order, under a next-item task
    longest: int = struct.field(pytree_node=False)  # history of any user


class Batch(NamedTuple):
    """Some examples, and the users whose vectors they train."""

    examples: Array  # [examples], their places in the silo
    real: Array  # [examples], false for padding
    members: Array  # [users], each once. Padding is the room for members
    user: Array  # [examples], the place of each one's user in `members`


def in_blocks(work: Callable[[Array], Any], room: int, count: Array, width: int) -> Any:
    """`work(places)` for `arange(room)`, a block at a time. Past `count` it gives zeros, at no cost."""
    blocks = -(-room * width // _ROWS_IN_A_BLOCK)
    if blocks == 1:
        return work(jnp.arange(room))
    block = jnp.arange(-(-room // blocks))
    work = jax.checkpoint(jax.jit(work))  # so that a gradient stores nothing of a block
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, block))
    found = jax.lax.map(
        lambda first: jax.lax.cond(first < count, work, lambda _: blank, first + block), jnp.arange(blocks) * len(block)
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:room], found)


class Examples:
    """The examples of one silo. Each belongs to one member, and has a few rows of the silo's tables."""

    count: Array
    member: Array  # [examples]
    rows: Array  # [examples, width], in the silo's working set. Padding is the catalogue's size
    examples: Array  # the terms of the mean loss

    def values(self, method: Any, score: Callable, params: Params, tables: Params, example: Array, key: Any) -> Array:
        """What the loss needs of one example. `params` has its user's p, and its rows of the `tables`."""
        raise NotImplementedError

    def loss(self, values: Array, batch: Batch) -> Array:
        """The mean over a batch."""
        raise NotImplementedError

    def everything(self, members: int) -> Batch:
        examples = jnp.arange(len(self.member))
        return Batch(examples, examples < self.count, jnp.arange(members), self.member)


class Pairs(Examples):
    """An example is one interaction, with `client.negatives` of its user's negatives."""

    def __init__(self, task: Task, members: Members, samples: Stream, pairings: Stream, row_of: Array) -> None:
        self._config = task.config
        self._members = members
        self._k = task.negatives
        self.count = members.size.sum()
        self.member = members.member
        negatives = self._items_of(self._ranks(samples))

        def rows(pairs: Array) -> Array:
            _, start, drawn, turns = self._of(pairs)
            if self._config["client.loss"] != "bce":  # a negative's place follows its item, and must not follow ours
                shuffle = partial(permute, rounds=SHUFFLE_ROUNDS, inverse=True)
                turns = jax.vmap(shuffle)(take(pairings, take(self.member, pairs)), turns, drawn[:, 0])
            others = jnp.where(drawn > 0, take(negatives, start * self._k + turns), self._config["items"])
            return take(row_of, jnp.hstack([take(members.item, pairs)[:, None], others]))

        real = jnp.arange(len(self.member)) < self.count
        self.rows = jnp.where(real[:, None], self._for_pairs(rows), self._config["items"])
        self.examples = self._terms(real, self.rows[:, 1] < self._config["items"])

    def _for_pairs(self, work: Callable[[Array], Any]) -> Any:
        return in_blocks(work, len(self.member), self.count, self._k)

    def _of(self, pairs: Array) -> tuple[Array, Array, Array, Array]:
        """As columns, their user's size, first pair and number of negatives; and which of those are theirs."""
        size, start = (take(x, take(self.member, pairs))[:, None] for x in (self._members.size, self._members.start))
        drawn = jnp.where(size < self._config["items"], size * self._k, 0)
        return size, start, drawn, (pairs[:, None] - start) * self._k + jnp.arange(self._k)[None]

    def _ranks(self, streams: Stream) -> Array:
        """`[pairs × negatives]`: each user's draws in order, as ranks among the items that the user lacks."""

        def stream_of(pairs: Array) -> Stream:
            return take(streams, take(self.member, pairs)[:, None])

        def summed_gaps(pairs: Array) -> Array:
            _, _, drawn, turns = self._of(pairs)
            return gaps_between_draws(stream_of(pairs), turns, drawn) @ np.tri(self._k, dtype=np.float32).T

        within = self._for_pairs(summed_gaps)
        before = jnp.pad(running_total(within[:, -1]), (1, 0))  # it may overflow, but its differences do not

        def ranks(pairs: Array) -> Array:
            size, start, drawn, turns = self._of(pairs)
            earlier, whole = (
                jnp.float32(take(before, end) - take(before, start)) for end in (pairs[:, None], start + size)
            )
            sums = earlier + take(within, pairs)
            return draws_from_sums(stream_of(pairs), turns, drawn, self._config["items"] - size, sums, sums, whole)[0]

        return self._for_pairs(ranks).ravel()

    def _items_of(self, ranks: Array) -> Array:
        """An item is its rank, plus the number of its user's items that have at most that many free ones below them."""

        def first_above(pairs: Array) -> Array:
            size, start = (x[:, 0] for x in self._of(pairs)[:2])
            free_below = take(self._members.item, pairs) - (pairs - start)
            steps = (self._members.longest * self._k).bit_length()

            def halve(step: Array, place: Array) -> Array:
                trial = jnp.minimum(place + (1 << steps - 1 >> step), (start + size) * self._k).astype(place.dtype)
                return jnp.where(take(ranks, trial - 1) < free_below, trial, place)

            return jax.lax.fori_loop(0, steps, halve, start * self._k)

        real = jnp.arange(len(self.member)) < self.count
        places = jnp.where(real, self._for_pairs(first_above), len(ranks))
        passed = running_total(add_rows(jnp.zeros_like(ranks), places, jnp.ones_like(places, ranks.dtype)))
        return ranks + passed - jnp.repeat(take(self._members.start, self.member), self._k)

    def values(self, method: Any, score: Callable, params: Params, tables: Params, example: Array, key: Any) -> Array:
        return score(params)

    def loss(self, values: Array, batch: Batch) -> Array:
        kind, weight = self._config["client.loss"], self._config["client.negative_weight"]
        drawn = batch.real & (take(self.rows[:, 1], batch.examples) < self._config["items"])
        ones = jnp.ones(self._k, values.dtype)

        def losses(scores: Array, drawn: Array) -> Array:
            positive, negatives = scores[:, 0], scores[:, 1:]
            if kind == "bpr":
                return drawn * (softplus(negatives - positive[:, None]) @ ones)
            both = softplus(-positive) + weight * drawn * (softplus(negatives) @ ones)
            return both * ((1 + self._k) / (1 + self._k * weight))

        if kind == "softmax":
            each = softplus(_rivals(values[:, 1:], drawn & (weight > 0), weight, batch) - values[:, 0])
        elif values.size <= _ROWS_IN_A_BLOCK:
            each = losses(values, drawn)
        else:
            each = in_blocks(lambda x: losses(*take((values, drawn), x)), len(values), batch.real.sum(), 1 + self._k)
        return jnp.where(batch.real, each, 0).sum() / jnp.maximum(self._terms(batch.real, drawn), 1)

    def _terms(self, real: Array, drawn: Array) -> Array:
        positives, negatives = real.sum(), self._k * drawn.sum()
        return {"bce": positives + negatives, "bpr": negatives, "softmax": positives}[self._config["client.loss"]]


def _rivals(negatives: Array, drawn: Array, weight: Array, batch: Batch) -> Array:
    """`[examples]`: the logarithm of `weight` times the mean of exp(score), over its user's negatives in the batch."""
    scores = jnp.where(drawn[:, None], negatives, LOWEST)
    users = jnp.zeros(len(batch.members), scores.dtype)
    top = take((users + LOWEST).at[batch.user].max(jax.lax.stop_gradient(scores).max(axis=1)), batch.user)
    sums = take(add_rows(users, batch.user, drawn * jnp.exp(scores - top[:, None]).mean(axis=1)), batch.user)
    counts = take(add_rows(users, batch.user, drawn.astype(scores.dtype)), batch.user)
    return top + jnp.log(jnp.where(drawn, weight * sums / jnp.maximum(counts, 1), 1))


class Stretches(Examples):
    """An example is one user's stretch of history, with that user's negatives."""

    def __init__(self, task: Task, members: Members, samples: Stream, pairings: Stream, row_of: Array) -> None:
        self._task = task
        self.count = (members.user >= 0).sum()
        self.member = jnp.arange(len(members.user))
        items = task.config["items"]
        places = jnp.arange(members.longest)

        def draw(member: Array) -> Any:
            user, start, size = take((members.user, members.start, members.size), member)
            history, timeline = (
                jnp.where(places < size, take(x, start + places), items) for x in (members.item, members.timeline)
            )
            data = ClientData(number=user, size=size, items=history, events={"timeline": timeline}, own={})
            return task.draw(data, take(samples, member), int(task.width(members.longest)))

        self._samples = in_blocks(jax.vmap(draw), len(self.member), self.count, members.longest)
        self._steps = jnp.maximum(self._samples.positives - 1, 0)
        self.rows = jnp.where((self.member < self.count)[:, None], take(row_of, self._samples.ids), items)
        self.examples = self._steps.sum()

    def values(self, method: Any, score: Callable, params: Params, tables: Params, example: Array, key: Any) -> Array:
        task: Any = self._task
        samples = take(self._samples, example)
        if key is not None:  # each user has other dropout
            key = jax.random.wrap_key_data(jax.random.key_data(key) + jnp.uint32(example), impl="threefry2x32")
        queries = method.encode(params, task.history(tables, samples, 0), key)
        loss = task.loss(None, samples, None)
        return loss(task.scores(lambda query: score(params | {"p": query}), queries), loss.everything)

    def loss(self, values: Array, batch: Batch) -> Array:
        steps = batch.real @ take(self._steps, batch.examples)
        return jnp.where(batch.real, values, 0).sum() / jnp.maximum(steps, 1)
