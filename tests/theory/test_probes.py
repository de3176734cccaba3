import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_allclose, assert_close, command, parameters, settings
from twin import Twin
from twin_draws import Draws

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.theory import Gamma, Sharpness, Skew

GENTLE = SMALL | {"client.lr": 2.0, "server.lr": 2.0, "model.init_scale": 0.5}


@pytest.mark.slow
def test_skew_and_gamma_match_the_twin_with_clients_that_miss_rounds(tiny):
    keys = GENTLE | {"method": "pfedclr", "buffer.lr": 0.5, "participation": 0.7}
    keys |= {"client.negatives": 1, "engine.classes": 2, "engine.chunk_rows": 1}
    sim = fr.build(data=tiny, config=keys, probes=[Skew(), Gamma()])
    state = sim.init(jax.random.key(0))
    twin = Twin(resolve([keys]), tiny, parameters(sim, state))
    last, sums, last_step = {}, np.zeros(tiny.users), None
    for _ in range(4):
        before, twin.copies = twin.shared["Q"], {}
        twin.round(state)
        skews, left, ratios, by_item = [], [], [], np.zeros((2, tiny.items))
        for user in twin.copies:
            copy = twin.copies[user]["Q"]
            draws, own = Draws(state, tiny, twin.config, user), twin.private[user]
            clean, skewed, calibrated = (
                twin.loss_and_gradients(own | {"Q": table}, draws.examples, draws.history, buffered)[1]["p"]
                for table, buffered in ((copy, False), (twin.shared["Q"], False), (twin.shared["Q"], True))
            )
            skews.append(np.linalg.norm(skewed - clean))
            left.append(np.linalg.norm(calibrated - clean))
            sums[user] += skews[-1]
            squares = ((twin.shared["Q"] - copy) ** 2).sum(axis=1)
            now = squares[np.unique(draws.items)].sum(), squares[draws.history]
            if user in last:
                ratios.append(np.sqrt([now[0] / last[user][0], now[1].sum() / last[user][1].sum()]))
                by_item[:, draws.history] += now[1], last[user][1]
            last[user] = now
        step = np.linalg.norm(twin.shared["Q"] - before, axis=1)
        expected = {"skew_mean": np.mean(skews), "skew_left": np.mean(left), "skew_sum": sums.mean()}
        expected |= {"gamma_count": len(ratios), "gap_untrained": step.mean()}
        if ratios:
            held = by_item[1] > 0
            expected |= dict(zip(["gamma_max", "gamma_history_max"], np.max(ratios, axis=0), strict=True))
            expected["gamma_above_1"] = np.mean(np.array(ratios)[:, 0] > 1)
            expected["gamma_item_max"] = np.sqrt(by_item[0, held] / by_item[1, held]).max()
            expected["gamma_untrained_max"] = (step / last_step).max()
        last_step = step
        state, metrics = sim.round(state, sim.hyper)
        assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=2e-3)


class Geometric(fr.methods.FedMF):
    """The server's table stands still, and each client's copy lies γᵗ from it on the rows of its history."""

    presets = {"tuned": fr.methods.FedMF.presets["tuned"] | {"gamma": 0.8, "server.lr": 0.0}}

    def update(self, params, client):
        offset = self.config["gamma"] ** client.round * client.positive[:, None]
        return params | {"Q": params["Q"] + offset}, {"Q": jnp.zeros_like(params["Q"])}


def test_a_constructed_contraction_gives_its_gamma_and_an_expansion_is_reported(tiny):
    shrinking, growing = (fr.skew(Geometric, tiny, SMALL, rounds=8, gamma=gamma) for gamma in (0.8, 1.25))
    for report, gamma in ((shrinking, 0.8), (growing, 1.25)):
        columns = ["gamma_median", "gamma_max", "gamma_history_q10", "gamma_item_q90"]
        assert_allclose(report.table[columns][1:], gamma, rtol=1e-4)
        assert report.contraction["rate"] == pytest.approx(gamma, rel=1e-4)
        assert (report.table["gamma_untrained_count"] == 0).all()
    assert shrinking.contraction["held"] and shrinking.contraction["bound"] > shrinking.contraction["measured_sum"] > 0
    assert (growing.contraction["held"], growing.contraction["bound"], growing.contraction["above_1"]) == (
        False,
        None,
        1,
    )
    assert "assumption fails" in repr(growing) and "The contraction held" in shrinking._repr_html_()


def test_no_gap_is_no_skew_and_no_verdict(tiny):
    report = fr.skew("fedmf", tiny, SMALL | {"client.lr": 0, "server.lr": 0}, rounds=3)
    assert (report.table[["gap_mean", "skew_mean", "gamma_count"]] == 0).all(axis=None)
    assert report.contraction["held"] is None and "could not be measured" in repr(report)


@pytest.mark.slow
def test_a_users_probe_lands_in_the_history_beside_sharpness(tiny):
    def mine(view):
        hessian = jax.hessian(lambda p: view.client.loss(view.server | {"p": p}))(view.local["p"])
        (a, b), (_, c) = hessian
        return {"items": view.client.positive.sum(), "dense": (a + c) / 2 + jnp.hypot((a - c) / 2, b)}

    result = fr.run("fedmf", tiny, GENTLE | {"model.dim": 2}, rounds=4, probes=[mine, Sharpness(every=2)])
    history = result.history.set_index("round")
    assert list(result.state.clients.private) == ["p"] and not result.sim.probes
    assert_close(history["items"].to_numpy(), tiny.train.sizes.mean())
    measured = history.dropna(subset="eigenvalue_private")
    assert list(measured.index) == [2, 4] and (measured[["rise_shared", "rise_private"]] > 0).all(axis=None)
    assert_close(measured["eigenvalue_private"].to_numpy(), measured["dense"].to_numpy())


@pytest.mark.slow
def test_probes_work_under_vmap(tiny):
    sim = fr.build("fedmf", tiny, GENTLE | {"client.loss": "bpr"}, probes=[Skew(), Gamma()])

    def second_round(rate):
        return sim.round(sim.round(sim.init(jax.random.key(0)), {})[0], {"client.lr": rate})[1]

    batched = jax.vmap(second_round)(jnp.array([1.0, 3.0]))
    assert_close({name: x[1] for name, x in batched.items()}, second_round(3.0), 1e-3)


@pytest.mark.slow
def test_counterfactuals_reduce_to_the_methods_that_they_should(tiny):
    keys = SMALL | {"preset": "paper", "client.epochs": 2, "rounds": 5, "participation": 0.7}
    variants = {
        "as is": {},
        "local": {"method": "local"},
        "always": {"aggregation.start": 1},
        "never": {"aggregation.start": "never"},
        "late": {"aggregation.start": 4},
        "annealed": {"aggregation.anneal": 0.5},
    }
    runs = fr.counterfactuals("fedmf", tiny, keys, variants=variants)
    assert runs.distance("as is", "always").max() < 1e-6 and runs.distance("never", "local").max() < 1e-6
    assert (runs.distance("late", "never") > 0).tolist() == [False, False, False, True, True]
    assert 0 < runs.distance("annealed", "never")[5] < runs.distance("always", "never")[5]
    assert runs.results["never"].test == pytest.approx(runs.results["local"].test)
    assert len(runs.plot("never").axes[0].lines) == 5


@pytest.mark.slow
def test_calibration_that_starts_late_is_no_buffer_until_then(tiny):
    variants = {
        "none": {"buffer.rank": 0},
        "as is": {},
        "first": {"calibration.start": 1},
        "late": {"calibration.start": 3},
    }
    runs = fr.counterfactuals("calibrated-sam", tiny, SMALL | {"buffer.lr": 0.5}, variants=variants, rounds=4)
    assert runs.distance("as is", "first").max() < 1e-5
    assert (runs.distance("late", "none") > 1e-5).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.skew("local"), "train no shared item table"),
        (lambda: fr.build(probes=["skew"]), "A probe is"),
        (lambda: fr.build(probes=[Sharpness(rho=0)]), "rho above 0"),
        (lambda: fr.counterfactuals("fedmf", variants={"a": {"calibration.start": 2}}), "no calibration buffer"),
        (lambda: fr.counterfactuals("local", variants={"a": {"aggregation.start": 2}}), "no aggregation"),
        (lambda: fr.counterfactuals(variants={"a": {"aggregation.anneal": 2}}), "at most 1"),
        (lambda: fr.counterfactuals(variants={"a": {"seed": 2}}), "set for all"),
        (lambda: fr.run(config=SMALL, probes=[lambda view: {"loss": 0}]), "'loss', which is a column"),
        (lambda: fr.run(config=SMALL, probes=[lambda view: {"p": view.local["p"]}]), "must return scalars"),
    ],
)
def test_a_measure_that_does_not_apply_is_refused(call, message):
    with pytest.raises(fr.InputError, match=message):
        call()


@pytest.mark.slow
def test_the_skew_command(tmp_path):
    done = command("skew", *settings(SMALL | {"data.clients": 60, "data.items": 150}), "--rounds", 4, "--out", tmp_path)
    assert done.returncode == 0 and "The contraction did not hold" in done.stdout, done.stderr
    table = pd.read_csv(tmp_path / "skew.csv")
    assert table["round"].tolist() == [1, 2, 3, 4]
    assert table[["gamma_median", "gamma_max", "gamma_above_1", "skew_mean"]][1:].notna().all(axis=None)
    assert json.loads((tmp_path / "contraction.json").read_text())["bound"] is None
    assert (tmp_path / "skew.png").exists()


@pytest.mark.slow
def test_the_verdict_takes_the_rate_that_the_method_gave_p(tiny):
    class Thrice(fr.methods.FedMF):
        def update(self, params, client):
            local = client.train(params, {"p": self.optimizer(3 * self.config["client.lr"], weight_decay=0.03)})
            local = client.train(local, self.shared_optimizers())
            return local, {"Q": local["Q"] - params["Q"]}

    assert fr.skew(Thrice, tiny, SMALL | {"client.lr": 0.5, "client.epochs": 1}, rounds=2).contraction["eta"] == 1.5
