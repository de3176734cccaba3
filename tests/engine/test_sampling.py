import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from fedjax_rec.engine.arrays.indexing import running_sum
from fedjax_rec.engine.arrays.random import Stream, in_cohort, permute
from fedjax_rec.engine.local.losses import SHUFFLE_ROUNDS
from fedjax_rec.engine.local.negatives import Urn, draw_samples

ROOT = Stream(jnp.uint32(1), jnp.uint32(2))
STREAMS = ROOT.fold(jnp.arange(20_000))


def sampled(history, room, items, streams=STREAMS):
    padded = jnp.array(history + [items] * (room - len(history)))
    width = min(items, 5 * room)
    samples = jax.jit(jax.vmap(lambda stream: draw_samples(stream, padded, len(history), None, 4, items, width)))(
        streams
    )
    ids, rows = np.asarray(samples.ids), np.asarray(samples.row)[:, : 5 * len(history)]
    return np.take_along_axis(ids, rows, axis=1), ids, np.asarray(samples.counts)


@pytest.mark.parametrize("room", [4, 70])
def test_negatives_are_independent_and_uniform_outside_the_history(room):
    history = [0, 3, 4, 19]
    items, ids, counts = sampled(history, room, 20)
    assert (items[:, :4] == history).all()
    totals = np.bincount(items[:, 4:].ravel(), minlength=20)
    assert totals[history].sum() == 0
    assert stats.chisquare(np.delete(totals, history)).pvalue > 0.001
    # With replacement, the number of draws of one item is binomial.
    repeats = np.bincount(np.minimum((items[:, 4:] == 7).sum(axis=1), 4))
    chances = np.append(stats.binom.pmf(range(4), 16, 1 / 16), stats.binom.sf(3, 16, 1 / 16))
    assert stats.chisquare(repeats, chances * len(items)).pvalue > 0.001
    for drawn, row_ids, row_counts in zip(items[:200], ids, counts, strict=False):
        assert sorted(zip(row_ids[row_ids < 20], row_counts, strict=False)) == list(
            zip(*np.unique(drawn, return_counts=True), strict=True)
        )


def test_padding_does_not_change_the_draws():
    streams, history = ROOT.fold(jnp.arange(500)), list(range(0, 900, 30))
    assert np.array_equal(sampled(history, 30, 50_000, streams)[0], sampled(history, 400, 50_000, streams)[0])


def test_one_free_item_is_every_negative():
    items, _, _ = sampled([0, 1, 3, 4], 4, 5)
    assert (items[:, 4:] == 2).all()


@pytest.mark.parametrize("length", [1, 128, 129, 5000])
def test_running_sum_is_exact(length):
    x = np.random.default_rng(0).integers(3000, size=length)
    assert np.array_equal(running_sum(jnp.asarray(x, jnp.float32)), np.cumsum(x))


@pytest.mark.parametrize("size", [2, 7, 300])
def test_shuffles_are_uniform_permutations(size):
    places = np.asarray(jax.vmap(lambda s: permute(s, jnp.arange(size), size, SHUFFLE_ROUNDS))(STREAMS))
    assert (np.sort(places, axis=1) == np.arange(size)).all()
    assert stats.chisquare(np.bincount(places[:, 0])).pvalue > 0.001
    if size > 2:
        assert stats.chisquare(np.bincount((places[:, 1] - places[:, 0]) % size)[1:]).pvalue > 0.001


def test_epochs_are_shuffled_independently():
    first, second = (
        np.asarray(jax.vmap(lambda s, e=epoch: permute(s.branch(e), jnp.array(0), 10, SHUFFLE_ROUNDS))(STREAMS))
        for epoch in (2, 3)
    )
    assert stats.chisquare(np.bincount(first * 10 + second)).pvalue > 0.001


def test_cohorts_are_uniform_and_of_exact_size():
    users = jnp.array([*range(50), -1])
    chosen = np.asarray(jax.vmap(lambda stream: in_cohort(stream, users, 5, 50))(STREAMS))
    assert (chosen.sum(axis=1) == 5).all() and not chosen[:, -1].any()
    assert stats.chisquare(chosen[:, :50].sum(axis=0)).pvalue > 0.001
    assert stats.binomtest((chosen[:, 0] & chosen[:, 1]).sum(), len(chosen), 5 / 50 * 4 / 49).pvalue > 0.001


def test_a_list_of_the_free_items_gives_the_samples_that_a_search_does():
    history = jnp.array([0, 3, 4, 19, 20, 20])
    free = jnp.array([*np.setdiff1d(range(20), history), 20, 20, 20, 20], jnp.uint8)
    searched, listed = (
        jax.jit(jax.vmap(lambda stream, x=x: draw_samples(stream, history, 4, None, 4, 20, 20, x)))(STREAMS)
        for x in (None, free)
    )
    jax.tree.map(np.testing.assert_array_equal, searched, listed)


def test_an_urn_draws_by_tickets_and_never_the_history():
    tickets = np.array([3, 0, 1, 5, 2, 0, 4, 1])
    history = jnp.array([0, 4, 8])

    def counts(seed):
        stream = Stream(seed, jnp.uint32(7)).fold(0)
        samples = draw_samples(stream, history, jnp.int32(2), None, 5, 8, 8, urn=Urn.of(jnp.array(tickets), 20))
        return jnp.zeros(8).at[samples.ids].add(samples.counts * ~samples.positive, mode="drop")

    shares = jax.jit(jax.vmap(counts))(jnp.arange(4000, dtype=jnp.uint32)).mean(axis=0) / 10
    tickets[[0, 4]] = 0
    assert np.array_equal(shares == 0, tickets == 0) and np.abs(shares - tickets / tickets.sum()).max() < 0.01
