"""FedBuff, against a loop over the uploads that the server would see."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, trained

import fedjax_rec as fr
from fedjax_rec.engine.rounds.opening import Round
from fedjax_rec.engine.watching import uploads
from fedjax_rec.storage import to_arrays

KEYS = SMALL | {"server.rule": "buffered", "server.lr": 1, "server.weight_decay": 0, "client.epochs": 1}


def lags(sim, state):
    return np.asarray(Round(sim.plan, state).server.lag(jnp.arange(sim.clients)))


def test_it_steps_on_a_full_buffer_with_late_uploads_weighted_by_their_staleness(tiny):
    sim = fr.build("fedmf", tiny, KEYS | {"participation": 0.3, "server.buffer": 7, "network.delay": 4})
    state = trained(sim, 0)
    Q = np.array(state.shared["Q"])
    buffer = []
    steps = []  # the rounds that ended in one
    seen = set()
    for round in range(10):
        after, _ = sim.round(state, {})
        cohort = np.flatnonzero(to_arrays(sim, after)["clients/last_round"] == round)
        for user, upload in uploads(sim, state, cohort):
            staleness = sum(step >= round - lags(sim, state)[user] for step in steps)
            buffer.append(upload["Q"] / np.sqrt(1 + staleness))
            seen.add(staleness)
        if len(buffer) >= 7:
            Q += np.mean(buffer, axis=0)
            buffer = []
            steps.append(round)
        state = after
        assert_close(state.shared["Q"], Q)
    assert steps == [1, 3, 5, 7, 9] and seen == {0, 1, 2}


@pytest.mark.slow
def test_with_no_delay_and_a_small_buffer_it_is_the_mean(tiny):
    keys = KEYS | {"privacy.clip": 0.1, "privacy.noise": 0.01}
    assert_close(*(trained(fr.build("fedmf", tiny, keys | {"server.rule": x}), 3).shared for x in ("buffered", "mean")))


@pytest.mark.slow
def test_a_clients_own_noise_shrinks_with_its_upload():
    data = fr.load("synthetic", {"data.clients": 40, "data.items": 1000})
    noise = {"privacy.mechanism": "gaussian", "privacy.clip": 1e-9, "privacy.noise": 1, "client.lr": 0}
    sim = fr.build("fedmf", data, KEYS | noise | {"network.delay": 3})
    state = trained(sim, 4)
    step = sim.round(state, {})[0].shared["Q"] - state.shared["Q"]
    assert np.std(step) == pytest.approx(np.sqrt((1 / (1 + lags(sim, state))).sum()) / 40, rel=0.04)
