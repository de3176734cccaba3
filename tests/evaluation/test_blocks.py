"""Ranks and lists under a dot product, against NumPy. Whole numbers make every score exact, and many of them tie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, trained

import fedjax_rec as fr
from fedjax_rec.engine.scores import blocks
from fedjax_rec.engine.scores.affine import is_affine

CLIENTS = 7


def case(items, held):
    """For each client, distinct items: a ragged history, two more known ones, those held out, and the candidates."""
    rng = np.random.default_rng(items)
    table, queries = (rng.integers(-3, 4, (n, 3)).astype(np.float32) for n in (items, CLIENTS))
    order = rng.permuted(np.tile(np.arange(items), (CLIENTS, 1)), axis=1)
    histories, also_known, held_out, candidates, _ = np.split(order, np.cumsum([20, 2, held, 5]), axis=1)
    sizes = rng.integers(21, size=CLIENTS)
    also_known[0, 1] = candidates[1, 4] = items
    held_out[2, 1:] = items
    lists = blocks.Lists(jnp.ravel(histories), 20 * jnp.arange(CLIENTS), jnp.asarray(sizes))
    known = [[*histories[c, : sizes[c]], *also_known[c]] for c in range(CLIENTS)]
    return table, queries, held_out, lists, also_known, candidates, known


@pytest.mark.parametrize(("items", "held"), [(37, 1), (600, 3)])
def test_ranks_equal_numpys_and_a_tie_counts_against(items, held):
    table, queries, held_out, lists, also_known, candidates, known = case(items, held)
    sampled, full = jax.jit(blocks.count_ahead)(table, queries, held_out, lists, also_known, candidates)
    for c, scores in enumerate(queries @ table.T):
        rivals = np.setdiff1d(np.arange(items), [*known[c], *held_out[c]])
        for turn, item in enumerate(held_out[c][held_out[c] < items]):
            assert full[c, turn] == (scores[rivals] >= scores[item]).sum()
            assert sampled[c, turn] == (scores[candidates[c][candidates[c] < items]] >= scores[item]).sum()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_leaves_no_rank(bad):
    table, queries, *others, _ = case(37, 1)
    table[5, 0] = bad
    assert np.isinf(jax.jit(blocks.count_ahead)(table, queries, *others)).all()


@pytest.mark.parametrize(("items", "k"), [(37, 10), (9000, 25)])
def test_lists_equal_numpys_and_a_tie_goes_to_the_lower_number(items, k):
    table, queries, _, lists, also_known, _, known = case(items, 1)
    values, ids = jax.jit(blocks.best, static_argnums=4)(table, queries, lists, also_known, k)
    for c, scores in enumerate(queries @ table.T):
        expected = [item for item in np.argsort(-scores, kind="stable") if item not in set(known[c])][:k]
        assert ids[c].tolist() == expected and values[c].tolist() == scores[expected].tolist()


@pytest.mark.parametrize("keys", [{}, {"method": "fedmf", "data.split": "ratio"}])
def test_the_blocks_and_the_general_path_give_one_result(keys):
    keys = SMALL | {"data.clients": 300, "data.items": 700, "engine.classes": 2} | keys
    data = fr.load("synthetic", {key: keys.pop(key) for key in list(keys) if key.startswith("data.")})
    sim = fr.build(data=data, config=keys)
    state = trained(sim, 2)
    assert is_affine(sim.plan)
    general = {name: float(x) for name, x in sim.evaluate(state, data, "test").items()}
    assert fr.evaluate(sim, state, data, "test") == pytest.approx(general, abs=1e-6)


def test_a_score_of_ones_own_keeps_the_general_path(tiny):
    class Bent(fr.methods.FedMF):
        def score(self, params):
            return jnp.sin(super().score(params))

    assert not is_affine(fr.build(Bent, tiny).plan) and not is_affine(fr.build("fedncf", tiny).plan)
