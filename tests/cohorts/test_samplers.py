"""Negatives that are not uniform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, trained

import fedjax_rec as fr
from fedjax_rec.config import resolve
from fedjax_rec.engine.arrays import Stream
from fedjax_rec.engine.local.negatives import Urn
from fedjax_rec.runs.results.traffic import traffic


def test_tickets_follow_the_weights_even_below_one_ticket():
    weights = jnp.array([1e9, 0, 3e8, 2e4, -1, np.nan], jnp.float32)
    urns = jax.vmap(lambda i: Urn.following(weights, Stream(i, ~i)).starts)(jnp.arange(2000, dtype=jnp.uint32))
    tickets = np.diff(urns).mean(axis=0)
    assert tickets / tickets.sum() == pytest.approx(np.array([1e9, 0, 3e8, 2e4, 0, 0]) / 1.3e9, rel=0.1)


def test_popular_negatives_follow_the_counts_of_training_items_alone(tiny, other_held_out):
    keys = SMALL | {"client.sampler": "popularity", "client.negatives": 1000, "sampler.power": 2, "client.epochs": 1}
    sim = fr.build("fedmf", tiny, keys)
    state = trained(sim, 2)
    counts = 2 * np.bincount(tiny.train.items, minlength=tiny.items)
    assert state.kept["client.sampler"].tolist() == counts.tolist()
    assert_close(state, trained(fr.build("fedmf", other_held_out, keys), 2), 0)

    user = int(np.argsort(tiny.train.sizes)[7])
    client = sim.inspect(state, user).client
    drawn = np.bincount(client.ids, client.counts * ~client.positive, tiny.items)
    chances = np.where(np.isin(np.arange(tiny.items), tiny.train[user]), 0, (1.0 + counts) ** 2)
    expected = 1000 * len(tiny.train[user]) * chances / chances.sum()
    assert drawn.sum() == round(expected.sum()) and (np.abs(drawn - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.slow
def test_a_sampler_of_ones_own_serves_in_training_and_for_someone_new(tiny):
    class FirstFive(fr.Sampler):
        def weights(self, counts):
            return jnp.arange(self.server.items) < 5

    result = fr.run("fedmf", tiny, SMALL | {"client.sampler": FirstFive}, rounds=2)
    for user in range(0, tiny.users, 4):
        client = result.sim.inspect(result.state, user).client
        assert set(client.ids[~client.positive].tolist()) <= set(range(5))
    assert np.isfinite(result.recommend(items=["i07", "i09"])["score"]).all()


def test_counts_and_reports_are_billed(tiny):
    def billed(keys):
        found = traffic(resolve([{"method": "fedmf"} | SMALL | keys]), tiny)
        return np.array([found["upload_per_client"], found["download_per_client"]])

    assert (billed({"client.sampler": "popularity"}) - billed({})).tolist() == [4 * tiny.items] * 2
    assert (billed({"cohort.rule": "loss"}) - billed({})).tolist() == [4, 0]
    assert (billed({"cohort.rule": "cluster"}) - billed({})).tolist() == [16, 0]
