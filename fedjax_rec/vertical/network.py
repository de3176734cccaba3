"""The split network: a small model at each party, and a top model at the holder of the labels."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine import Stream, adam, jit_with, masked, permute, repeatable_options

from .features import Rows, Slots

Weights = dict[str, Any]  # "parties", with a first axis over the slots, and "top"
_SHUFFLE_ROUNDS = 12
_RULES = {"sgd": partial(optax.sgd, momentum=0.9), "adam": adam, "radam": optax.radam}


class Bottom(nn.Module):
    """One party's model. No scale of its start depends on the room in a slot, which other parties' data decides."""

    categories: int
    width: int

    @nn.compact
    def __call__(self, codes: Array, numbers: Array) -> Array:
        """`codes` and `numbers` are `[rows, ...]`; the result is `[rows, width]`."""
        start = nn.initializers.normal(0.05)
        embedded = nn.Embed(self.categories, self.width, embedding_init=start, name="categories")(codes)
        hidden = masked(codes > 0, embedded).sum(axis=1) + nn.Dense(self.width, kernel_init=start, name="numbers")(
            numbers
        )
        return nn.Dense(self.width, use_bias=False, name="output")(nn.relu(hidden))


class Top(nn.Module):
    """It adds the parties' outputs, which is a layer on their concatenation with each party keeping its own part."""

    width: int

    @nn.compact
    def __call__(self, outputs: Array) -> Array:
        """From `[parties, rows, width]` to `[rows]` logits."""
        joined = nn.relu(outputs.sum(axis=0) + self.param("bias", nn.initializers.zeros, (self.width,))[None])
        return nn.Dense(1, name="output")(nn.relu(nn.Dense(self.width, name="hidden")(joined)))[:, 0]


def optimizer(rule: str, rate: Any, decay: Any) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(decay), _RULES[rule](rate))


@dataclass(frozen=True)
class Network:
    """`present` is `[parties]`. An absent party's output is zero, and its weights and optimiser stand still."""

    slots: Slots
    width: int

    @partial(jax.jit, static_argnums=0)
    def start(self, seed: int) -> Weights:
        """A party's start follows from its name, not from its place."""
        top, parties = jax.random.split(jax.random.key(seed))
        names = jnp.array([zlib.crc32(name.encode()) for name in self.slots.names], jnp.uint32)
        row = jnp.zeros((1, self.slots.codes), jnp.int32), jnp.zeros((1, self.slots.numbers))
        return {
            "parties": jax.vmap(lambda name: self._bottom().init(jax.random.fold_in(parties, name), *row))(names),
            "top": Top(self.width).init(top, jnp.zeros((1, 1, self.width))),
        }

    @partial(jax.jit, static_argnums=(0, 1))
    def start_moments(self, rule: str, weights: Weights) -> Weights:
        """Each party has an optimiser of its own, whose count begins when it joins."""
        init = optimizer(rule, 1.0, 0.0).init
        return {"parties": jax.vmap(init)(weights["parties"]), "top": init(weights["top"])}

    def _bottom(self) -> Bottom:
        return Bottom(self.slots.categories, self.width)

    def _outputs(self, parties: Any, rows: Rows, present: Array) -> Array:
        return masked(present, jax.vmap(self._bottom().apply, (0, 1, 1))(parties, rows.codes, rows.numbers))

    @jit_with(repeatable_options, static_argnums=0)
    def logits(self, weights: Weights, rows: Rows, present: Array) -> Any:
        return Top(self.width).apply(weights["top"], self._outputs(weights["parties"], rows, present))

    def gradient(self, weights: Weights, rows: Rows, present: Array) -> Weights:
        """The parties send their outputs up, and get back only the loss's gradient in those outputs."""

        def loss(top: Any, outputs: Array) -> Array:
            logits: Any = Top(self.width).apply(top, outputs)
            return optax.sigmoid_binary_cross_entropy(logits, rows.labels).mean()

        outputs, back = jax.vjp(lambda parties: self._outputs(parties, rows, present), weights["parties"])
        top, sent_back = jax.grad(loss, argnums=(0, 1))(weights["top"], outputs)
        return {"parties": back(sent_back)[0], "top": top}

    @jit_with(repeatable_options, static_argnames=("self", "rule", "batch"))
    def steps(
        self,
        rule: str,
        batch: int,
        state: tuple[Weights, Weights],
        rows: Rows,
        present: Array,
        numbers: dict[str, Any],
    ) -> tuple[Weights, Weights]:
        """The steps from `first` to `last`: an epoch, or a part of one. The seed and the step decide each batch."""
        update = optimizer(rule, numbers["rate"], numbers["decay"]).update
        size = len(rows.labels)
        stream = Stream(*jax.random.bits(jax.random.key(numbers["seed"]), (2,), jnp.uint32))

        def moved(gradient: Any, weights: Any, moments: Any, present: Any) -> tuple[Any, Any]:
            change, after = update(gradient, moments, weights)
            return optax.tree.where(present, (optax.apply_updates(weights, change), after), (weights, moments))

        def step(t: Array, state: tuple[Weights, Weights]) -> tuple[Weights, Weights]:
            epoch, turn = divmod(t, size // batch)
            picked = permute(stream.fold(epoch), turn * batch + jnp.arange(batch), size, _SHUFFLE_ROUNDS)
            weights, moments = state
            gradient = self.gradient(weights, jax.tree.map(lambda x: x[picked], rows), present)
            parties = jax.vmap(moved)(gradient["parties"], weights["parties"], moments["parties"], present)
            top = moved(gradient["top"], weights["top"], moments["top"], True)
            return {"parties": parties[0], "top": top[0]}, {"parties": parties[1], "top": top[1]}

        return jax.lax.fori_loop(numbers["first"], numbers["last"], step, state)
