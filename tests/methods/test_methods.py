"""One battery for every registered method. A method's tests run one after another, and share a simulator."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    NEXT_ITEM,
    SMALL,
    assert_close,
    every_method,
    every_structure,
    mostly_slow,
    parameters,
    small,
    suited,
    trained,
    user_scores,
)
from twin import Twin, flat

import fedjax_rec as fr
from fedjax_rec.config.resolver import as_layer, resolve
from fedjax_rec.methods import METHODS
from fedjax_rec.theory import Gamma, Sharpness, Skew

HERE = Path(__file__).parent
CLOSED_FORM = ["popularity", "ease", "content"]  # their twins are in test_references.py
APART = ["fedfm", "ifedrec", "fedrec", "perfedrec"]  # in test_features.py, test_ratings.py and test_clusters.py
SOLVING = ["fcf", "ials", "gfcf"]  # in test_als.py and test_gfcf.py, and those of NEXT_ITEM in test_sequences.py
FEDERATED = [name for name, method in METHODS.items() if method.federated and name not in [*NEXT_ITEM, "gfcf"]]
GENTLE = {"client.lr": 1.0, "client.epochs": 2, "server.lr": 2.0}
LAYERS = {"model.layers": "5-3", "model.lr_scale": 0.5, "model.init_scale": 0.5}
TILED = ["pfedclr", "fedmf", "fedprox", "fedalt", "fedsim", "feddecomp", "pfedrec", "fedrecgel"]
CASES = {name: small(name) for name in METHODS if name not in CLOSED_FORM + SOLVING + NEXT_ITEM + APART} | {
    "calibrated-sam, as tuned": {"method": "calibrated-sam"},
    "calibrated-sam, all parts on": {
        "method": "calibrated-sam",
        "engine.classes": 3,
        "client.negatives": 2,
        "privacy.clip": 0.1,
    },
    "calibrated-sam, in tiles": {"method": "calibrated-sam", "engine.tile": 4, "participation": 0.6},
    **{f"{name}, in tiles": small(name) | {"client.batch_size": 0, "engine.tile": 4} for name in TILED},
    # Where a gradient nearly cancels, Adam magnifies the rounding of float32.
    "fedncf, in tiles": small("fedncf") | {"client.batch_size": 0, "engine.tile": 4, "client.optimizer": "momentum"},
    "pfedclr, BPR and SAM": GENTLE
    | {
        "method": "pfedclr",
        "client.loss": "bpr",
        "client.batch_size": 8,
        "sam.rho_shared": 0.1,
        "sam.rho_private": 0.2,
    },
    "pfedclr, no buffer, weighted": GENTLE | {"method": "pfedclr", "buffer.rank": 0, "server.weights": "size"},
    "fedmf, momentum and SAM, touched rows, published": GENTLE
    | {
        "method": "fedmf",
        "client.optimizer": "momentum",
        "server.average": "touched",
        "protocol": "published",
    }
    | {"sam.rho_shared": 0.1, "sam.rho_private": 0.2},
    "fedmf, LDP on a small cohort": GENTLE
    | {"method": "fedmf", "privacy.clip": 0.05, "privacy.epsilon": 20, "participation": 0.3},
    "fedrap, penalties on the batch": small("fedrap") | {"rap.penalty": "batch"},
    "fedmf, softmax": small("fedmf") | {"client.loss": "softmax", "client.negative_weight": 3, "client.batch_size": 4},
    "local, SAM": {"method": "local", "client.lr": 1.0, "sam.rho_private": 0.2},
    "calibrated-sam, MLP": LAYERS | {"model": "mlp", "client.lr": 0.3, "buffer.lr": 0.3},
    "feddecomp, NeuMF": small("feddecomp") | LAYERS | {"model": "neumf", "model.mlp_dim": 3, "buffer.rows": "history"},
    "calibrated-sam, central Gaussian": {
        "privacy.mechanism": "central-gaussian",
        "model.init_scale": 0.5,
        "client.negatives": 6,
    },
    "fedapm, MLP, Gaussian": small("fedapm")
    | LAYERS
    | {"model": "mlp", "privacy.mechanism": "gaussian", "privacy.damping": 0.5},
    "fedrecgel, BPR": small("fedrecgel")
    | {"client.loss": "bpr", "client.resample": True, "server.optimizer": "sgd", "server.lr": 0.1},
}


@pytest.mark.parametrize(
    "case", mostly_slow(CASES, "calibrated-sam, in tiles", "calibrated-sam", "fedmf", "pfedclr", "scaffold")
)
def test_matches_its_numpy_twin_without_and_then_with_ldp(tiny, case):
    keys = SMALL | {"engine.chunk_rows": 90} | CASES[case]
    sim, config = (
        fr.build(data=tiny, config=keys),
        resolve([as_layer(keys)]).replace({"data.clients": tiny.users, "data.items": tiny.items}).sized(None),
    )
    state = sim.init(jax.random.key(1))
    start = parameters(sim, state)
    twin = Twin(config, tiny, start)
    can_be_noisy = config.method.federated and "privacy.noise" in sim.hyper
    ldp = {"privacy.clip": 0.1, "privacy.noise": 0.01} if can_be_noisy else {}
    for changes in ({}, {}, {}, ldp, ldp):
        twin.config |= changes
        measures = twin.round(state)
        state, metrics = sim.round(state, changes)
        assert {name: metrics[name] for name in measures} == pytest.approx(measures, rel=2e-4)

    ours = parameters(sim, state)
    assert all(np.abs(ours[name] - start[name]).max() > 1e-3 for name in "Qp")
    ours = flat(ours)
    assert_close({name: ours[name] for name in twin.shared}, twin.shared, 2e-4)
    for user, own in enumerate(twin.private):
        history, new = tiny.train[user], np.setdiff1d(np.arange(tiny.items), tiny.train[user])
        for name, expected in own.items():
            if name == "A" and twin.config["buffer.rows"] == "history":
                assert_close(ours[name][user, : len(history)], expected[history], 2e-4)
            else:
                assert_close(ours[name][user], expected, 2e-4)
        assert_close(user_scores(sim, state, user)[new], twin.scores(user)[new], 4e-4)


def test_the_default_matches_its_twin_when_compiled_as_users_get_it(frame, tmp_path):
    """The other tests turn XLA's optimisations off."""
    frame.to_csv(tmp_path / "tiny.csv", index=False)
    program = f"""
import sys, fedjax_rec as fr
fr.use_all_cores(2)
sys.path[:0] = {[str(HERE), str(HERE.parent)]!r}
from test_methods import test_matches_its_numpy_twin_without_and_then_with_ldp as matches
matches(fr.load(sys.argv[1]), "calibrated-sam, as tuned")
"""
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    words = [sys.executable, "-c", program, tmp_path / "tiny.csv"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr


@every_method("calibrated-sam", "fedmf", "pfedrec", "fedrap", "fcf", "ease", "sasrec", "fedfm")
def test_held_out_items_never_reach_training_under_strict(tiny, other_held_out, method):
    pair = suited(tiny, method), suited(other_held_out, method)
    first, second = (trained(fr.build(data=data, config=small(method)), 3) for data in pair)
    assert jax.tree.all(jax.tree.map(lambda a, b: np.asarray(a).tobytes() == np.asarray(b).tobytes(), first, second))


def test_held_out_items_reach_training_under_published(tiny, other_held_out):
    sims = [fr.build(data=data, config=small("fedmf"), protocol="published") for data in (tiny, other_held_out)]
    assert not np.array_equal(*(trained(sim, 3).shared["Q"] for sim in sims))


@every_structure("calibrated-sam")
def test_is_traced_once_whatever_the_numbers(tiny, method):
    tiny = suited(tiny, method)
    calls = []

    class Counted(METHODS[method]):
        def update(self, params, client):
            calls.append(1)
            return super().update(params, client)

    sim = fr.build(Counted, tiny, small(method))
    calls.clear()  # those of the check for padding
    state, _ = sim.round(sim.init(jax.random.key(0)), sim.hyper)
    assert len(calls) == 1
    numbers = {key: np.float64(0.01) for key in sim.hyper}
    for participation, cohort in ((0.5, 6), (0.01, 1), (1, 13)):
        state, metrics = sim.round(
            state, numbers | ({"participation": participation} if "participation" in numbers else {})
        )
        assert metrics["cohort"] == cohort or "participation" not in numbers
    other = fr.build(Counted, tiny, small(method) | {"seed": 4})
    other.round(other.init(jax.random.key(5)), other.hyper)
    assert len(calls) == 1


@every_method("calibrated-sam")
def test_passes_the_check(method):
    assert fr.check(method) is None


@pytest.mark.parametrize("method", mostly_slow(FEDERATED, "fedapm", "scaffold"))
def test_absent_clients_do_not_change(tiny, method):
    tiny = suited(tiny, method)
    sim = fr.build(data=tiny, config=small(method) | {"participation": 0.3})
    before, after = (flat(sim.private(trained(sim, rounds))) for rounds in (0, 1))
    changed = [(before[name] != after[name]).reshape(tiny.users, -1).any(axis=1) for name in before]
    assert np.any(changed, axis=0).sum() == (before["p"] != after["p"]).any(axis=1).sum() == 4


@every_structure("calibrated-sam", "ease")
def test_a_sweep_equals_single_runs(tiny, method):
    tiny = suited(tiny, method)
    keys = small(method) | dict.fromkeys(resolve([small(method)]).automatic(), 1)
    keys |= {"eval.every": 3}  # so that the last round is the one tested
    rates = [] if method in CLOSED_FORM + SOLVING else [0.01, 0.05]
    together = 2 if method in ("fedrecgel", "fedapm", "ease") else 1  # vmapping is one more compilation
    grid = {"client.lr": rates} if rates else {}
    table = fr.sweep(data=tiny, config=keys, grid=grid, seeds=2, together=together, rounds=3)
    sim = fr.build(data=tiny, config=keys, rounds=3)
    assert len(table) == 2 * max(len(rates), 1)
    for _, row in table.iterrows():
        state = trained(sim, 3, {"client.lr": row["client.lr"]} if rates else {}, row["seed"])
        assert row["full_ndcg@10"] == pytest.approx(fr.evaluate(sim, state, tiny, "test")["full_ndcg@10"])


@every_structure("local", "popularity")
def test_the_measures_that_apply_leave_training_unchanged_and_the_others_are_refused(tiny, method):
    tiny = suited(tiny, method)
    gap = METHODS[method].uploads and METHODS[method].federated and method not in [*NEXT_ITEM, "fedfm", "gfcf"]
    steps = method not in [*CLOSED_FORM, "gfcf"]
    probes = {Skew(): gap, Gamma(): gap, Sharpness(steps=2, every=3): steps}
    for probe in (probe for probe, applies in probes.items() if not applies):
        with pytest.raises(fr.InputError, match=f"does not apply to {method}"):
            fr.build(data=tiny, config=small(method), probes=[probe])
    plain, measured = (fr.build(data=tiny, config=small(method), probes=p) for p in ([], [*filter(probes.get, probes)]))
    state, metrics = measured.round(trained(measured, 2), {})
    rounding = 1e-5 if method in SOLVING else 1e-6  # a solve magnifies it
    assert_close(parameters(measured, state), parameters(plain, trained(plain, 3)), rounding)
    sharpness = "eigenvalue_shared" if method in NEXT_ITEM else "eigenvalue_private"
    expected = ["skew_mean", "gamma_median"] * gap + [sharpness] * steps
    assert all(np.isfinite(metrics[name]) and (metrics[name] != 0 or method in SOLVING) for name in expected)


@every_structure("calibrated-sam", "ease")
def test_a_saved_run_opens_whole_and_recommends_alike(tiny, tmp_path, method):
    tiny = suited(tiny, method)
    result = fr.run(data=tiny, config=small(method) | {"eval.every": 2}, rounds=3, out=tmp_path)
    loaded = fr.load_run(tmp_path)
    assert loaded.summary() == result.summary() and loaded.config == result.config
    pd.testing.assert_frame_equal(loaded.history, result.history)
    pd.testing.assert_frame_equal(loaded.recommend("u01"), result.recommend("u01"), check_exact=True)


@pytest.mark.parametrize("method", METHODS)
def test_has_both_presets_and_its_config_file_repeats_it(method):
    for preset in ("paper", "tuned"):
        config = resolve([{"method": method, "preset": preset}])
        assert config.method is METHODS[method] and config.method.source
        assert resolve([as_layer(tomllib.loads(config.to_toml()))]) == config


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("scaffold", {"network.dropout": 0.4}),
        *(
            pytest.param(method, keys, marks=pytest.mark.slow)
            for method in ("scaffold", "fedapm")
            for keys in ({"network.dropout": 0.4, "upload.top": 3}, {"upload.rank": 1, "upload.bits": 3})
        ),
    ],
)
def test_the_server_keeps_the_mean_of_its_clients_state_whatever_is_lost(tiny, method, keys):
    sim = fr.build(data=tiny, config=small(method) | keys)
    found = parameters(sim, trained(sim, 5))
    server, clients = ("c Q", "cu Q") if method == "scaffold" else ("Q", "z Q")
    assert np.abs(found[server]).max() > 1e-3
    assert_close(found[server], found[clients].mean(axis=0))


@pytest.mark.parametrize("method", ["scaffold", "fedapm"])
@pytest.mark.parametrize("keys", [{"server.rule": "median"}, {"upload.bits": 4, "upload.feedback": True}])
def test_what_would_break_that_mean_is_refused(tiny, method, keys):
    with pytest.raises(fr.InputError, match="must add up to the server's"):
        fr.build(method, tiny, keys)


@pytest.mark.slow
def test_a_subclass_of_the_default_need_not_upload_its_counts(tiny):
    class Simple(fr.methods.CalibratedSAM):
        def update(self, params, client):
            local = client.train(params, self.shared_optimizers() | {"p": self.user_optimizer()})
            return local, {"Q": local["Q"] - params["Q"]}

    prior = trained(fr.build(Simple, tiny, SMALL), 2).shared["prior"]
    shares = np.bincount(tiny.train.items, 1 / tiny.train.sizes[tiny.train.owners()], tiny.items)
    assert np.corrcoef(prior, np.log(shares / shares.mean() + 0.1))[0, 1] > 0.95


def test_a_method_is_at_most_two_steps_from_the_base():
    for method in METHODS.values():
        (base,) = method.__bases__
        assert fr.Method in (base, *base.__bases__)
