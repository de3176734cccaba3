"""Under `eval.table=local`, a client's untrained rows are those of the table that it last received."""

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_close

import fedjax_rec as fr
from fedjax_rec.storage import from_arrays, to_arrays


class Clock(fr.methods.FedMF):
    """Every row of the table is the number of the server's steps. A client notes in p the number that it received."""

    def score(self, params):
        return params["Q"][:, 0]

    def update(self, params, client):
        return params | {"p": params["Q"][0]}, {"Q": 0 * params["Q"]}

    def server_update(self, shared, state, aggregate):
        return {"Q": shared["Q"] + 1}, state


KEYS = SMALL | {"eval.table": "local", "client.negatives": 1, "rounds": 8}


def after(sim, rounds):
    state = sim.init(jax.random.key(0), shared={"Q": np.zeros((30, 4), np.float32)})
    for _ in range(rounds):
        state, _ = sim.round(state, {})
    return state


@pytest.mark.parametrize("keys", [{"network.chances": np.full(13, 0.6)}, {"network.delay": 2}], ids=["away", "late"])
def test_a_client_that_was_away_or_late_is_scored_on_the_table_that_it_had(tiny, keys):
    sim = fr.build(Clock, tiny, KEYS | keys)
    state = after(sim, 8)
    received = sim.private(state)["p"][:, 0]
    assert len(set(received)) > 2
    assert_close(sim.scores(state, np.arange(13)), np.tile(received[:, None], 30))


def test_a_stored_ring_of_tables_of_another_length_keeps_its_rounds(tiny):
    sim = fr.build(Clock, tiny, KEYS | {"network.delay": 2})
    arrays = to_arrays(sim, after(sim, 5))
    assert arrays["parts/eval.table/Q"][:, 0, 0].tolist() == [3, 4, 2]
    arrays["parts/eval.table/Q"] = arrays["parts/eval.table/Q"][[1, 0]]  # as a ring of two would hold rounds 3 and 4
    assert from_arrays(sim, arrays).kept["eval.table"]["Q"][:, 0, 0].tolist() == [3, 4, 3]
