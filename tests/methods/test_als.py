"""`fcf` and `ials` against float64 twins that use LAPACK; and recency."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, process, settings, trained
from twin import pooled
from twin_draws import noise_key

import fedjax_rec as fr
from fedjax_rec.engine.arrays.random import in_cohort
from fedjax_rec.engine.rounds.state import round_streams

KEYS = {"model.dim": 4, "model.init_scale": 1.0, "als.steps": 8, "als.alpha": 0.2, "als.l2": 0.3, "als.l2_count": 0.05}
KEYS |= {"als.popularity": 0, "als.shrink": 1, "engine.classes": 2, "engine.chunk_rows": 60}


def solved(Q, weights):
    """The vector of one user, or of one item, with these weights on the rows of the other side."""
    matrix = (Q.T * (weights + 0.2)) @ Q + (0.3 + 0.05 * weights.sum()) * np.eye(4)
    return np.linalg.solve(matrix, weights @ Q)


def test_ials_with_every_client_is_central_ials(tiny):
    sim, X = fr.build("ials", tiny, KEYS), tiny.train.matrix(tiny.items).toarray()
    Q = np.asarray(trained(sim, 0).shared["Q"], float)
    for _ in range(4):
        P = np.array([solved(Q, x) for x in X])
        Q = np.array([solved(P, x) for x in X.T])
    state = trained(sim, 4)
    assert_close((state.shared["Q"], sim.private(state)["p"]), (Q, P), 1e-3)
    assert_close(sim.scores(state, np.arange(13)), np.array([solved(Q, x) for x in X]) @ Q.T, 1e-3)


def upload(method, Q, x):
    p = solved(Q, x)
    if method == "ials":
        return {"A": np.outer(x, np.outer(p, p)[np.triu_indices(4)]), "G": np.outer(p, p), "b": np.outer(x, p), "n": x}
    return {"G": np.outer(p, p), "h": x * (p @ p), "n": x, "r": np.outer(x * (1 - Q @ p), p)}


def item_step(method, q, i, sums):
    values, vectors = np.linalg.eigh((sums["G"] + sums["G"].T) / 2)
    G, ridge = (vectors * np.maximum(values, 0)) @ vectors.T, (0.3 + 0.05 * max(sums["n"][i], 0)) * np.eye(4)
    if method == "fcf":
        curvature = (0.2 + 3 * max(sums["h"][i], 0) / np.trace(G)) * G + ridge
        return np.linalg.solve(curvature, sums["r"][i] - (0.2 * G + ridge) @ q)
    A = np.zeros((4, 4))
    A[np.triu_indices(4)] = sums["A"][i]
    return np.linalg.solve(A + np.triu(A, 1).T + 0.2 * G + ridge, sums["b"][i]) - q


@pytest.mark.parametrize("method", ["fcf", "ials"])
def test_matches_its_twin_with_a_partial_cohort_a_clip_and_noise(tiny, method):
    sim, X = fr.build(method, tiny, KEYS), 1.0 * tiny.train.matrix(tiny.items).toarray()
    state = trained(sim, 0)
    Q = np.asarray(state.shared["Q"], float)
    for share, clip, noise in [(1, 0, 0), (0.6, 0, 0), (0.6, 20, 0.002)]:
        cohort = np.flatnonzero(
            in_cohort(round_streams(state.seed, state.round).cohort, np.arange(13), round(13 * share), 13)
        )
        uploads = [upload(method, Q, X[user]) for user in cohort]
        scales = [min(1, (clip or np.inf) / sum(np.abs(x).sum() for x in one.values())) for one in uploads]
        sums = {name: sum(s * one[name] for s, one in zip(scales, uploads, strict=True)) for name in uploads[0]}
        flat, unflatten = jax.flatten_util.ravel_pytree(sums)
        sums = unflatten((flat + pooled(noise_key(state, tiny), flat.shape, noise, len(cohort))) * 13 / len(cohort))
        sums = {name: np.asarray(x, float) for name, x in sums.items()}
        Q = Q + share * np.array([item_step(method, q, i, sums) for i, q in enumerate(Q)])
        state, _ = sim.round(state, {"participation": share, "privacy.clip": clip, "privacy.noise": noise})
        assert_close(state.shared["Q"], Q, 1e-3)


def recency(data, half_life):
    matrix = data.train.matrix(data.items).astype(float)
    matrix.data = 0.5 ** (data.ages() / half_life)
    return matrix.toarray()


def test_recency_changes_the_scores_and_no_upload(tiny):
    plain, recent = (fr.build("fcf", tiny, KEYS | {"client.half_life": h}) for h in (0, 2))
    state = trained(recent, 2)
    Q = np.asarray(state.shared["Q"], float)
    assert_close(Q, trained(plain, 2).shared["Q"])
    assert_close(recent.scores(state, np.arange(13)), np.array([solved(Q, w) for w in recency(tiny, 2)]) @ Q.T, 1e-3)


@pytest.mark.parametrize("wide", [True, False])
def test_ease_weighs_a_history_by_recency(frame, wide):
    data = fr.load(
        frame if wide else frame.rename(columns={"user": "item", "item": "user"}), {"data.min_interactions": 3}
    )
    result, X = fr.run("ease", data, {"ease.l2": 3, "client.half_life": 2}), data.train.matrix(data.items).toarray()
    P = np.linalg.inv(1.0 * X.T @ X + 3 * np.eye(data.items))
    expected = recency(data, 2) @ (np.eye(data.items) - P / P.diagonal())
    assert_close(result.sim.scores(result.state, np.arange(data.users)), expected, 1e-4)


def test_ages_count_later_training_items_and_ties_share_their_mean(tmp_path):
    rows = pd.DataFrame({"user": "u", "item": list("abcdefg"), "time": [5, 1, 5, 0, 7, 8, 9]})
    data = fr.load(rows)
    assert data.ages().tolist() == [1.5, 3, 1.5, 4, 0]
    assert fr.load(rows[["user", "item"]], {"data.time_column": "rows"}).ages().tolist() == [4, 3, 2, 1, 0]
    for layout in ("ncf", "recbole"):
        fr.export(data, tmp_path / layout, layout)
        assert fr.load(tmp_path / layout).identity(["order"]) == data.identity(["order"])
    with pytest.raises(fr.InputError, match="no times"):
        fr.run("fcf", rows[["user", "item"]], {"client.half_life": 2})


def test_the_held_out_items_times_change_nothing_but_the_order_is_part_of_a_run(frame, tiny, tmp_path):
    last = frame.groupby("user")["time"].transform("max")
    later = fr.load(frame.assign(time=frame["time"] + 100 * (frame["time"] >= last - 1)))
    keys = KEYS | {"client.half_life": 2, "rounds": 1}
    sims = [fr.build("fcf", data, keys) for data in (tiny, later)]
    assert_close(*(jax.tree.leaves((sim, sim.scores(trained(sim, 2), np.arange(13)))) for sim in sims), 0)
    reversed_ = frame.assign(time=np.where(frame["time"] < last - 1, -frame["time"], frame["time"]))
    assert fr.load(reversed_).fingerprint == tiny.fingerprint
    fr.run("fcf", tiny, keys, out=tmp_path)
    assert fr.load_run(tmp_path).data.ages().tolist() == tiny.ages().tolist()
    with pytest.raises(fr.InputError, match="order"):
        fr.run(data=reversed_, out=tmp_path, resume=True)


@pytest.mark.parametrize("method", ["fcf", "ials"])
@pytest.mark.slow
def test_a_singular_system_gives_finite_results(method):
    # Each client has one training item, and the held-out items belong to nobody.
    rows = pd.DataFrame(
        [(u, i, t) for u in range(5) for t, i in enumerate([u % 2, 2 + u, 9])], columns=["user", "item", "time"]
    )
    result = fr.run(method, rows, {"data.min_interactions": 3, "als.l2": 0, "als.l2_count": 0, "model.dim": 16})
    assert result.status == "ok" and np.isfinite(result.state.shared["Q"]).all()


@pytest.mark.parametrize("method", ["fcf", pytest.param("ials", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_it_stays_at_chance_without_a_signal(method):
    rng = np.random.default_rng(0)
    rows = [(user, item, t) for user in range(600) for t, item in enumerate(rng.permutation(200)[:12])]
    result = fr.run(
        method, pd.DataFrame(rows, columns=["user", "item", "time"]), {"client.half_life": 2, "model.dim": 8}
    )
    assert result.test["hr@10"] == pytest.approx(0.1, abs=0.04)


@pytest.mark.slow
def test_validation_pulls_towards_popularity_where_a_few_items_dominate(tmp_path):
    rng, chance = np.random.default_rng(0), 1 / np.arange(1, 301)
    rows = [(user, item) for user in range(500) for item in rng.choice(300, 6, False, chance / chance.sum())]
    result = fr.run("fcf", pd.DataFrame(rows, columns=["user", "item"]), rounds=5, out=tmp_path)
    assert result.chosen != {"als.shrink": 1, "als.popularity": 0}
    assert result.test["full_ndcg@10"] > 0.97 * result.baselines["popularity"]["full_ndcg@10"]
    pd.testing.assert_frame_equal(fr.load_run(tmp_path).recommend("1"), result.recommend("1"))


@pytest.mark.slow
def test_the_eigendecomposition_is_safe_with_a_device_on_every_core_and_under_vmap():
    keys = {"method": "fcf", "data.clients": 200, "data.items": 100, "rounds": 200, "eval.every": 50}
    assert process("sweep", *settings(keys), "--seeds", 4, "--together", 4, XLA_FLAGS=None).returncode == 0


@pytest.mark.slow
def test_the_preset_for_central_noise_learns_nothing_outside_its_epsilon(tiny):
    result = fr.run("fcf", tiny, {"privacy.mechanism": "central-gaussian"})
    assert result.privacy["epsilon_total"] == 8 and not result.chosen
    assert result.best_round == result.config["rounds"] and np.isfinite(result.test["hr@10"])


def test_the_scale_of_the_counts_matters_only_under_a_clip(tiny):
    sim = fr.build("fcf", tiny, SMALL)
    plain, scaled = (trained(sim, 3, {"fcf.count_scale": scale}).shared for scale in (1.0, 0.1))
    assert_close(plain, scaled, 1e-4)
