"""Where one user's held-out items fall among the other items."""

import chex
import jax
import jax.numpy as jnp
from jax import Array


def count_ahead(scores: Array, held_out: Array, known: Array, candidates: Array, turns: Array) -> tuple[Array, Array]:
    """How many candidates, and how many items of the catalogue, score at least as high as each held-out item.

    `scores` is `[items]`. The three lists of item numbers share no item and are padded with `items`. Neither
    the known nor the held-out items compete. Only the first `turns` held-out items are ranked.
    Both results are `[held_out]`, and infinite if any score is not finite.
    """
    chex.assert_rank([scores, held_out, known, candidates], 1)

    def look_up(ids: Array) -> Array:
        return scores.at[ids.astype(jnp.int32)].get(mode="fill", fill_value=-jnp.inf)

    targets = look_up(held_out)
    negatives = look_up(candidates)
    excused = jnp.concatenate([look_up(known), targets])

    def rank(i: Array | int, full: Array) -> Array:
        return full.at[i].set((scores >= targets[i]).sum() - (excused >= targets[i]).sum())

    full = jnp.zeros(len(held_out), int)
    full = rank(0, full) if len(held_out) == 1 else jax.lax.fori_loop(0, turns, rank, full)
    sampled = (negatives[None, :] >= targets[:, None]).sum(axis=1)
    # 0·x is NaN exactly when x is not finite, and a product with a vector is the fastest sum there is.
    finite = scores @ jax.lax.optimization_barrier(jnp.zeros_like(scores)) == 0
    return jnp.where(finite, sampled, jnp.inf), jnp.where(finite, full, jnp.inf)
