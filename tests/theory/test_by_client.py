"""The probes' values for each client."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_allclose, trained

import fedjax_rec as fr

PROBES = [fr.theory.Skew(), fr.theory.Gamma()]
KEYS = SMALL | {"participation": 0.7, "engine.classes": 2, "eval.every": 2}


def identity(view):
    return {"number": view.client.user, "user": view.client.positive.sum()}


@pytest.fixture(scope="module")
def odd_ids(frame):
    return frame.replace({"user": {"u00": "007", "u01": "=1+1", "u02": "NA"}})


@pytest.fixture(scope="module")
def saved(odd_ids, tmp_path_factory):
    out = tmp_path_factory.mktemp("skew")
    return fr.skew("fedmf", odd_ids, KEYS, rounds=6, probes=[identity], out=out), out


def test_their_summaries_are_the_historys_columns(saved):
    report, _ = saved
    history = report.result.history.set_index("round")
    rounds = report.clients.groupby("round")
    assert rounds.size().tolist() == history["cohort"].tolist()
    for column, name in {
        "skew_mean": "skew",
        "gap_mean": "gap",
        "skew_shift": "skew_shift",
        "number": "number",
    }.items():
        assert_allclose(rounds[name].mean(), history[column], rtol=1e-5)
    assert_allclose(rounds["skew_relative"].median(), history["skew_relative"], rtol=1e-5)
    assert_allclose(rounds["gamma"].max()[1:], history["gamma_max"][1:])
    assert rounds["gamma"].count().tolist() == history["gamma_count"].tolist()


def test_each_row_has_its_own_users_id_and_history(saved):
    report, _ = saved
    clients = report.clients
    assert list(clients.columns[:3]) == ["round", "user", "history"]
    assert clients["user"].tolist() == report.result.data.user_ids[clients["number"].astype(int)].tolist()
    assert clients["history"].tolist() == clients["user_2"].tolist()  # a probe's name replaces no column


def test_the_folder_keeps_them_with_ids_as_text(saved):
    report, out = saved
    written = pd.read_csv(out / "clients.csv", dtype={"user": str}, keep_default_na=False)
    assert {"007", "'=1+1", "NA"} <= set(written["user"]) and len(written) == len(report.clients)
    pd.testing.assert_frame_equal(fr.load_run(out).clients, report.clients)
    assert (out / "clients.png").stat().st_size


def test_a_resumed_run_has_those_of_an_unbroken_one(saved, odd_ids, tmp_path):
    fr.skew("fedmf", odd_ids, KEYS, rounds=3, probes=[identity], out=tmp_path)
    resumed = fr.skew(rounds=6, probes=[identity], out=tmp_path, resume=True)
    pd.testing.assert_frame_equal(resumed.clients, saved[0].clients)


def test_a_sample_of_users_and_rounds_is_part_of_the_whole_and_says_so(saved, odd_ids):
    keys = KEYS | {"observe.users": 5, "observe.every": 2}
    report = fr.skew("fedmf", odd_ids, keys, rounds=6, probes=[identity])
    assert set(report.clients["round"]) == {2, 4, 6} and report.clients["user"].nunique() <= 5
    same = saved[0].clients.merge(report.clients[["round", "user"]])
    pd.testing.assert_frame_equal(report.clients, same)
    assert "a fixed sample of 5 of the 13 users (observe.users) and of one round in 2" in str(report)


@pytest.mark.slow
def test_observing_is_pure_and_changes_nothing(tiny):
    sim = fr.build("fedmf", tiny, KEYS, probes=[identity])
    state = trained(sim, 1)
    after, metrics, values = sim.observe(state, {})
    jax.tree.map(np.testing.assert_array_equal, (after, metrics), sim.round(state, {}))
    chosen = ~np.isnan(values["number"])
    assert chosen.sum() == metrics["cohort"] and values["number"][chosen].tolist() == np.flatnonzero(chosen).tolist()

    def rounds(rate):
        def step(state, _):
            state, _, values = sim.observe(state, {"client.lr": rate})
            return state, values["number"]

        return jax.lax.scan(step, state, length=3)[1]

    numbers = jax.jit(jax.vmap(rounds))(jnp.array([1.0, 2.0]))
    assert numbers.shape == (2, 3, tiny.users)
    np.testing.assert_array_equal(numbers[1, 0], values["number"])


@pytest.mark.slow
def test_they_do_not_depend_on_the_devices(tiny):
    sims = [fr.build("pfedclr", tiny, KEYS, probes=PROBES, devices=devices) for devices in (1, 2)]
    one, two = (sim.observe(trained(sim, 2), {})[2] for sim in sims)
    for name in ("skew", "gamma", "skew_left"):
        np.testing.assert_allclose(one[name], two[name], rtol=1e-3)


@pytest.mark.slow
def test_the_plot_shows_each_clients_skew_with_and_without_the_buffer(tiny):
    report = fr.skew("pfedclr", tiny, rounds=3)
    without, with_buffer = (line.get_ydata() for line in report.plot_clients().axes[1].lines)
    means = report.buffer.sort_index()
    assert list(without) == pytest.approx(list(means["skew"]))
    assert list(with_buffer) == pytest.approx(list(means["skew_left"]))
