"""Settings under which one method must become another, or reach a known answer."""

import jax
import numpy as np
import pytest
from helpers import assert_close, parameters, small, trained
from scipy.optimize import minimize
from twin import Optimizer, Twin, flat
from twin_draws import Draws

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve

SHARED_WITH_FEDMF = {"client.optimizer": "sgd", "client.lr": 0.5, "private.weight_decay": 0.01, "eval.table": "server"}


def after_three_rounds(data, method, keys):
    sim = fr.build(data=data, config=small(method) | SHARED_WITH_FEDMF | keys)
    found = parameters(sim, trained(sim, 3))
    return found["Q"], found["p"]


def started(data, keys):
    sim = fr.build(data=data, config=keys)
    state = sim.init(jax.random.key(0))
    return sim, state, Twin(resolve([keys]), data, parameters(sim, state))


def test_fedprox_with_no_pull_is_fedmf(tiny):
    fedmf = after_three_rounds(tiny, "fedmf", {})
    assert_close(after_three_rounds(tiny, "fedprox", {"prox.mu": 0}), fedmf, 1e-6)
    assert np.abs(after_three_rounds(tiny, "fedprox", {})[0] - fedmf[0]).max() > 1e-3


@pytest.mark.slow
def test_feddecomp_with_no_factor_epochs_is_fedavg(tiny):
    everyone = {"participation": 1}
    fedavg = after_three_rounds(tiny, "fedmf", everyone)
    assert_close(after_three_rounds(tiny, "feddecomp", everyone | {"private.epochs": 0}), fedavg, 1e-6)


def test_feddecomp_with_only_factor_epochs_never_moves_the_table(tiny):
    sim = fr.build(data=tiny, config=small("feddecomp") | {"private.epochs": 2})
    assert np.array_equal(*(trained(sim, rounds).shared["Q"] for rounds in (0, 2)))


@pytest.mark.slow
def test_fedrecgel_with_no_radii_uploads_the_plain_gradient(tiny):
    keys = {"sam.rho_shared": 0, "sam.rho_private": 0, "server.optimizer": "sgd", "server.lr": 1, "participation": 1}
    sim, state, twin = started(tiny, small("fedrecgel") | keys)
    expected = dict(twin.shared)
    for user, own in enumerate(twin.private):
        draws = Draws(state, tiny, twin.config, user)
        for batch in draws.batches(1, 16):
            gradient = twin.loss_and_gradients(twin.shared | own, batch, draws.history)[1]
            expected = {name: x - gradient[name] / tiny.users for name, x in expected.items()}
    assert_close(flat(sim.round(state, {})[0].shared), expected)


def test_fedapms_table_is_the_mean_of_every_clients_latest_z(tiny):
    sim = fr.build(data=tiny, config=small("fedapm"))
    state = trained(sim, 3, {"participation": 0.3})
    assert_close(state.shared["Q"], sim.private(state)["z Q"].mean(axis=0))


@pytest.mark.slow
def test_fedapm_reaches_the_optimum_of_a_convex_problem(tiny):
    """With p frozen and the samples fixed, the mean loss with weight decay is strongly convex in Q."""
    keys = {"private.epochs": 0, "client.resample": False, "client.batch_size": 0, "client.epochs": 8}
    sim, state, twin = started(tiny, small("fedapm") | keys | {"client.lr": 6.0, "admm.penalty": 0.02})
    draws = [Draws(state, tiny, twin.config, user) for user in range(tiny.users)]

    def pooled(Q):
        x = {"Q": Q.reshape(tiny.items, -1)}
        parts = [
            twin.loss_and_gradients(x | p, d.examples, d.history) for p, d in zip(twin.private, draws, strict=True)
        ]
        gradient = np.mean([g["Q"].ravel() for _, g in parts], axis=0)
        return np.mean([loss for loss, _ in parts]) + 0.01 / 2 * Q @ Q, gradient + 0.01 * Q

    optimum = minimize(pooled, twin.shared["Q"].ravel(), jac=True, method="L-BFGS-B", tol=1e-14).x
    state, first = sim.round(state, {})
    for _ in range(120):
        state, last = jax.block_until_ready(sim.round(state, {}))
    assert np.abs(optimum).max() > 0.1
    assert_close(state.shared["Q"].ravel(), optimum, 1e-4)
    assert all(last[name] < 1e-4 * first[name] for name in ("primal_residual", "dual_residual"))


@pytest.mark.slow
def test_central_mf_is_adam_on_the_pooled_loss(tiny):
    sim, state, twin = started(tiny, small("central-mf") | {"private.weight_decay": 0, "server.weight_decay": 0})
    x = {"Q": twin.shared["Q"], "p": np.stack([own["p"] for own in twin.private])}
    adam = {name: Optimizer("adam", twin.config[key]) for name, key in (("Q", "server.lr"), ("p", "client.lr"))}
    for _ in range(3):
        samples = [(u, *example) for u in range(tiny.users) for example in Draws(state, tiny, twin.config, u).examples]
        users, items, labels = np.transpose(samples)
        slopes = np.zeros((tiny.users, tiny.items))
        np.add.at(slopes, (users, items), 1 / (1 + np.exp(-(x["p"] @ x["Q"].T)[users, items])) - labels)
        x = {"Q": adam["Q"].step(x["Q"], slopes.T @ x["p"]), "p": adam["p"].step(x["p"], slopes @ x["Q"])}
        state, _ = sim.round(state, {})
    ours = parameters(sim, state)
    assert_close({name: ours[name] for name in x}, x, 1e-3)
    assert ours["Q"] != pytest.approx(twin.shared["Q"], abs=0.01)
