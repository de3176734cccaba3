"""Flax modules from `[steps, dim]` item rows to a `[steps, dim]` query, of which each reads no later row."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_SMALL = nn.initializers.normal(0.02)
_HALF_LIVES = (0.5, 3.0, 20.0)


class SelfAttention(nn.Module):
    """SASRec's encoder: rows times √dim plus a row for the position, then blocks of causal attention, then a norm.

    Attributes:
        blocks: each has attention and then a dim → dim → dim ReLU network, both after a layer norm and with a residual.
        heads: of the attention.
        dropout: its rate, on the input and on each residual.

    Examples:
        >>> fr.models.SelfAttention(blocks=2).init(jax.random.key(0), jnp.ones((5, 8)), train=False)
    """

    blocks: int = 1
    heads: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, rows: Array, train: bool) -> Array:
        dim = rows.shape[1]
        drop = nn.Dropout(self.dropout, deterministic=not train)

        def layer(name: str, x: Array, width: int = dim) -> Array:
            return nn.Dense(width, kernel_init=_SMALL, name=name)(x)

        x = drop(rows * dim**0.5 + self.param("positions", _SMALL, rows.shape))
        for i in range(self.blocks):
            normed = nn.LayerNorm(name=f"norm {i} a")(x)
            attended = _causal_attention(layer(f"attention {i}", normed, 3 * dim), self.heads)
            x += drop(layer(f"output {i}", attended))
            hidden = nn.relu(layer(f"hidden {i}", nn.LayerNorm(name=f"norm {i} b")(x)))
            x += drop(layer(f"return {i}", hidden))
        return nn.LayerNorm(name="norm")(x)


def _causal_attention(projected: Array, heads: int) -> Array:
    """`projected` has each step's query, key and value side by side."""
    steps = len(projected)
    queries, keys, values = (x.reshape(steps, heads, -1) for x in jnp.split(projected, 3, axis=1))
    logits = jnp.einsum("shd,thd->hst", queries, keys) / keys.shape[2] ** 0.5
    weights = nn.softmax(jnp.where(np.tri(steps, dtype=bool)[None], logits, -1e30))
    return jnp.einsum("hst,thd->shd", weights, values).reshape(steps, -1)


class Transducer(nn.Module):
    """HSTU's encoder: rows times √dim plus a row for the position, then blocks of gated attention.

    In a block, one layer with SiLU gives U, V, Q and K. The attention is SiLU(QKᵀ + a bias by distance), masked to
    the past and divided by the window's length. The block adds a layer on dropout(norm(attention · V) ⊙ U).

    Attributes:
        blocks: how many.
        heads: of the attention.
        dropout: its rate, on the input and in each block.

    Examples:
        >>> fr.models.Transducer(blocks=2).init(jax.random.key(0), jnp.ones((5, 8)), train=False)
    """

    blocks: int = 1
    heads: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, rows: Array, train: bool) -> Array:
        steps, dim = rows.shape
        drop = nn.Dropout(self.dropout, deterministic=not train)
        norm = nn.LayerNorm(use_bias=False, use_scale=False)

        x = drop(rows * dim**0.5 + self.param("positions", _SMALL, rows.shape))
        for i in range(self.blocks):
            projected = nn.silu(nn.Dense(4 * dim, use_bias=False, kernel_init=_SMALL, name=f"attention {i}")(norm(x)))
            gates, *others = jnp.split(projected, 4, axis=1)
            values, queries, keys = (y.reshape(steps, self.heads, -1) for y in others)
            bias = _by_distance(self.param(f"distances {i}", _SMALL, (steps,)))
            attention = nn.silu(jnp.einsum("shd,thd->hst", queries, keys) + bias[None])
            attention = jnp.where(np.tri(steps, dtype=bool)[None], attention / steps, 0)
            attended = jnp.einsum("hst,thd->shd", attention, values).reshape(steps, dim)
            x += nn.Dense(dim, name=f"output {i}")(drop(norm(attended) * gates))
        return x


def _by_distance(values: Array) -> Array:
    """`[steps, steps]`, with `values[s - t]` wherever s ≥ t. The gradient of a gather would be a slow scatter."""
    steps = len(values)
    return jnp.tile(jnp.append(values, 0), steps)[: steps * steps].reshape(steps, steps).T


def unit_rows(rows: Array) -> Array:
    """Each row over its length. A row of zeros stays."""
    return rows * jax.lax.rsqrt((rows * rows).sum(axis=-1, keepdims=True) + 1e-12)


class GRU(nn.Module):
    """GRU4Rec's encoder: one layer of gated recurrent units over the rows times √dim, and a linear layer.

    Attributes:
        dropout: its rate, on the input and on the state.

    Examples:
        >>> fr.models.GRU().init(jax.random.key(0), jnp.ones((5, 8)), train=False)
    """

    dropout: float = 0.0

    @nn.compact
    def __call__(self, rows: Array, train: bool) -> Array:
        dim = rows.shape[1]
        drop = nn.Dropout(self.dropout, deterministic=not train)
        inputs = nn.Dense(3 * dim, name="input")(drop(rows * dim**0.5))
        states = _recur(inputs, self.param("recurrent", nn.initializers.orthogonal(), (dim, 3 * dim)))
        return nn.LayerNorm(name="norm")(nn.Dense(dim, name="output")(drop(states)))


def _states(inputs: Array, weights: Array, offsets: Array) -> Array:
    """`[steps, dim]`, from a state of 0. `offsets` are added to each step's product of the state and the weights."""

    def step(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        reset, update, new = jnp.split(given[0], 3)
        own_reset, own_update, own_new = jnp.split(state @ weights + given[1], 3)
        candidate = jnp.tanh(new + nn.sigmoid(reset + own_reset) * own_new)
        state = candidate + nn.sigmoid(update + own_update) * (state - candidate)
        return state, state

    return jax.lax.scan(step, jnp.zeros(len(weights), inputs.dtype), (inputs, offsets))[1]


@jax.custom_vjp
def _recur(inputs: Array, weights: Array) -> Array:
    """The weights' gradient is one product after the loop. Inside it, each step would write a whole matrix."""
    return _states(inputs, weights, jnp.zeros_like(inputs))


def _recur_forward(inputs: Array, weights: Array) -> tuple[Array, Any]:
    states, back = jax.vjp(lambda x, offsets: _states(x, weights, offsets), inputs, jnp.zeros_like(inputs))
    return states, (states, back)


def _recur_backward(saved: Any, cotangent: Array) -> tuple[Array, Array]:
    states, back = saved
    of_inputs, of_products = back(cotangent)
    return of_inputs, states[:-1].T @ of_products[1:]


_recur.defvjp(_recur_forward, _recur_backward)


class DecayedSums(nn.Module):
    """A learnt linear mix of three sums of the rows so far, with half-lives of 0.5, 3 and 20 items.

    Attributes:
        dropout: its rate, on the input.

    Examples:
        >>> fr.models.DecayedSums().init(jax.random.key(0), jnp.ones((5, 8)), train=False)
    """

    dropout: float = 0.0

    @nn.compact
    def __call__(self, rows: Array, train: bool) -> Array:
        steps, dim = rows.shape
        rows = nn.Dropout(self.dropout, deterministic=not train)(rows * dim**0.5)
        sums = [_decay(steps, half_life) @ rows for half_life in _HALF_LIVES]
        return nn.Dense(dim, name="mix")(jnp.hstack(sums))


def _decay(steps: int, half_life: float) -> np.ndarray:
    """`[steps, steps]`: the weight of each earlier row. A step's weights have length 1."""
    ages = np.subtract.outer(np.arange(steps), np.arange(steps))
    weights = np.tril(0.5 ** (np.abs(ages) / half_life))
    return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)
