import json
import os
import re
import socket
import subprocess
import sys

import jax
import jax.export
import numpy as np
import pandas as pd
import pytest
from helpers import NEXT_ITEM, SMALL, every_method, history_of, needs, settings, small, suited

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator, answers
from fedjax_rec.runs.planning import memory
from fedjax_rec.runs.training.programs import advance_rounds


@pytest.mark.slow
def test_two_processes_with_unequal_cores_match_one(tmp_path):
    keys = SMALL | {"data.clients": 61, "data.items": 150, "rounds": 6, "participation": 0.5, "eval.table": "local"}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [sys.executable, "-m", "fedjax_rec", "run", *settings(keys), "--out", tmp_path]
    environments = [os.environ | {"JAX_NUM_CPU_DEVICES": cores, "JAX_PLATFORMS": "cpu"} for cores in "12"]
    processes = [
        subprocess.Popen(
            [*words, "--hosts", f"127.0.0.1:{port},2,{i}"], env=environment, stdout=subprocess.PIPE, text=True
        )
        for i, environment in enumerate(environments)
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert ["popularity" in text for text in printed] == [True, False]

    alone = fr.run(config=keys, devices=1)
    pd.testing.assert_frame_equal(history_of(tmp_path), alone.history.drop(columns="seconds"), rtol=1e-3)
    assert json.loads((tmp_path / "summary.json").read_text())["test"] == pytest.approx(alone.test, abs=1e-3)


@every_method("calibrated-sam", "fedmf", "fedrecgel")
def test_the_round_lowers_for_cuda_and_tpu(tiny, method):
    tiny = suited(tiny, method)
    sim = fr.build(data=tiny, config=small(method))
    leaves, tree = jax.tree.flatten((sim, sim.init(jax.random.key(0))))

    @jax.jit
    def flat_round(*leaves):
        sim, state = tree.unflatten(leaves)
        return jax.tree.leaves(sim.round(state, sim.hyper))

    exported = jax.export.export(flat_round, platforms=["cuda", "tpu"])(*leaves)
    assert exported.platforms == ("cuda", "tpu") and "stablehlo.all_reduce" in exported.mlir_module()


@pytest.fixture(scope="module")
def wide():
    data = fr.load("synthetic", {"data.clients": 40_000, "data.items": 2000})
    sim = fr.build(data=data, config={"engine.classes": 2})
    return data, sim, sim.init(jax.random.key(0))


@pytest.mark.slow
def test_rounds_update_the_state_in_place(wide):
    _, sim, state = wide
    size = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    plan = advance_rounds.lower(sim, state, sim.hyper, 1, False).compile().memory_analysis()
    assert plan.alias_size_in_bytes >= size > 2 * plan.temp_size_in_bytes


def test_evaluation_never_holds_clients_times_items(wide):
    data, sim, state = wide
    questions = Evaluator(sim, EvaluationSet.of(data, "test")).queries
    plan = jax.jit(answers, static_argnums=4).lower(sim, state, questions, None, "ahead").compile().memory_analysis()
    all_scores_of_a_device = 4 * data.users * data.items / sim.mesh.size
    assert plan.temp_size_in_bytes < all_scores_of_a_device / 10


def test_a_sample_of_users_is_fixed_and_ranked_as_in_the_whole():
    keys = SMALL | {"data.clients": 60, "data.items": 150, "rounds": 3}
    whole, sample, other_seed = (
        fr.run(config=keys | more) for more in ({}, {"eval.users": 9}, {"eval.users": 9, "seed": 1})
    )
    assert len(sample.ranks) == 9 and sample.ranks["user"].equals(other_seed.ranks["user"])
    pd.testing.assert_frame_equal(sample.ranks, whole.ranks.merge(sample.ranks["user"]))
    assert "Evaluated on a fixed sample of 9 of the 60 users." in sample.summary()["notes"]


@pytest.mark.parametrize("method", fr.methods.METHODS)
def test_the_estimate_counts_the_state(method):
    data = fr.load("synthetic", {"data.clients": 20_000, "data.items": 500} | needs(method))
    sim = fr.build(method, data, {"memory.gb": 1000})  # no state is made
    size = sum(
        np.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(sim.init, jax.random.key(0)))
    )
    config = resolve([dict(data.config), {"method": method}])
    # With few runs the peak may be that of splitting the data.
    one_more_run = memory.estimate(config, data, 100).host - memory.estimate(config, data, 99).host
    scratch = (
        200e6 if method in NEXT_ITEM else 120e6 if sim.plan.tiled else 60e6
    )  # a chunk's work, which holds each client's layers
    assert 2 * size < one_more_run < 2 * size + scratch or (
        config.parts.aggregator.keeps_uploads and one_more_run > size
    )


def test_what_cannot_fit_is_refused_with_settings_that_do(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 16e9)
    monkeypatch.setattr("fedjax_rec.data.sources.opening.generate", None)
    keys = {"method": "pfedclr", "data.clients": 1_000_000, "data.items": 10_000}
    with pytest.raises(fr.InputError, match=r"needs about [\d.]+ GB") as refusal:
        fr.run(config=keys)
    remedies = [dict(re.findall(r"([\w.]+)=(\w+)", text)) for text in str(refusal.value).split("; or ")]
    assert remedies[0]["buffer.rows"] == "history" and any("data.clients" in remedy for remedy in remedies)
    assert all(memory.estimate(resolve([keys, remedy]), None).fits() for remedy in remedies)


def test_a_run_that_fits_only_without_checkpoints_is_refused_before_it_writes(monkeypatch, tmp_path):
    keys = {"method": "local", "data.clients": 50_000}
    monkeypatch.setattr(memory, "host_memory", lambda: 1.1 * memory.estimate(resolve([keys]), None).host)
    with pytest.raises(fr.InputError, match="would fit with no --out"):
        fr.run(config=keys, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
