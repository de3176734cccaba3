"""PerFedRec against a twin that keeps each cluster's whole table, and k-means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, parameters, small, user_scores
from twin import Twin, flat
from twin_draws import Draws

import fedjax_rec as fr
from fedjax_rec.aggregators.by_cluster import k_means, nearest
from fedjax_rec.config import resolve
from fedjax_rec.storage import to_arrays


def test_perfedrec_matches_its_twin(tiny):
    """With plain averaging, a cluster's table is the mean of its clients', and the global one that of all."""
    keys = small("perfedrec") | SMALL | {"client.optimizer": "sgd", "client.lr": 1.0, "cluster.count": 2}
    sim = fr.build(data=tiny, config=keys)
    state = sim.init(jax.random.key(1))
    start = flat(parameters(sim, state))
    same = "model.dim client.loss client.negatives client.lr client.epochs client.batch_size private.lr_scale"
    lightgcn = {key: sim.plan.config[key] for key in [*same.split(), "private.weight_decay"]}
    client = Twin(resolve([lightgcn | {"method": "lightgcn"}]), tiny, {})
    Q, p = start["Q"], start["p"]
    tables = [Q, Q]
    local = np.zeros_like(p)

    def query(table, user):
        return (p[user] + table[tiny.train[user]].sum(axis=0) / np.sqrt(tiny.train.sizes[user])) / 2

    for round in range(4):
        clusters = np.asarray(state.shared["cluster"])
        after, _ = sim.round(state, {})
        copies = {}
        for user in np.flatnonzero(to_arrays(sim, after)["clients/last_round"] == round):
            client.history = tiny.train[user]
            own = {"Q": tables[clusters[user]] if clusters[user] >= 0 else Q, "p": p[user]}
            own, _ = client.fedmf(own, Draws(state, tiny, sim.plan.config, user), user)
            p[user], copies[user] = own["p"], own["Q"]
            local[user] = query(own["Q"], user)
        change = np.mean([x - (tables[clusters[u]] if clusters[u] >= 0 else Q) for u, x in copies.items()], axis=0)
        members = [[x for user, x in copies.items() if clusters[user] == c] for c in range(2)]
        tables = [np.mean(own, axis=0) if own else table + change for own, table in zip(members, tables, strict=True)]
        Q = np.mean(list(copies.values()), axis=0)
        state = after

    clusters = np.asarray(state.shared["cluster"])
    assert {0, 1} <= set(clusters) and np.abs(tables[0] - tables[1]).max() > 0.01
    assert_close(np.asarray(state.shared["latest"])[clusters >= 0], p[clusters >= 0], 2e-4)
    assert clusters[clusters >= 0].tolist() == nearest(p[clusters >= 0], state.kept["server.rule"]).tolist()
    for user in np.flatnonzero(clusters >= 0):
        table = tables[clusters[user]]
        expected = (Q @ query(Q, user) + table @ query(table, user) + table @ local[user]) / 3
        assert_close(user_scores(sim, state, user), expected, 4e-4)


def test_k_means_finds_clusters_from_no_start_and_passes_over_the_unknown():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=200)
    points = 5 * np.eye(3)[truth] + rng.normal(size=(200, 3)) / 2
    points[:20] = 100
    centres = k_means(jnp.asarray(points, jnp.float32), jnp.arange(200) >= 20, jnp.zeros((3, 3)), jax.random.key(0), 9)
    assert_close(centres[np.argsort(centres.argmax(axis=1))], 5 * np.eye(3), 0.2)


def test_a_method_without_the_records_is_told_what_it_lacks(tiny):
    class Bare(fr.methods.FedMF):
        aggregator = fr.aggregators.ByCluster

    with pytest.raises(fr.InputError, match="needs a message 'vector'"):
        fr.run(Bare, tiny, SMALL, rounds=1)
