"""A run that diverges names its cause."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL

import fedjax_rec as fr

KEYS = SMALL | {"rounds": 9, "eval.every": 2}


def spoiling(what):
    class Spoilt(fr.methods.FedMF):
        def update(self, params, client):
            local, upload = super().update(params, client)
            poison = jnp.where((client.user == 7) & (client.round == 3), jnp.nan, 0)
            if what == "upload":
                upload = {"Q": upload["Q"] + poison}
            return local | ({"p": local["p"] + poison} if what == "local" else {}), upload

        def server_update(self, shared, state, aggregate):
            shared, state = super().server_update(shared, state, aggregate)
            return {"Q": shared["Q"] + jnp.where((what == "server") & (self.config["round"] == 3), jnp.nan, 0)}, state

    return Spoilt


@pytest.mark.slow
def test_a_nan_in_one_upload_is_found_in_its_round_and_no_rate_is_blamed(tiny, tmp_path):
    method = spoiling("upload")
    result = fr.run(method, tiny, KEYS, out=tmp_path)
    assert (result.status, len(result.history), result.best_round) == ("diverged", 4, 2)
    note = result.notes()[0]
    assert note.startswith("Diverged in round 4: Q is not finite in the upload of user 'u07'.") and "Lower" not in note
    assert np.isnan(result.sim.inspect(result.last_finite, result.divergence.number).upload["Q"]).all()
    assert fr.load_run(tmp_path, method=method).notes()[0] == note


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "parameter", "user"), [("local", "p", "u07"), ("server", "Q", None)])
def test_a_private_parameter_or_the_servers_step_is_named(tiny, stage, parameter, user):
    found = fr.run(spoiling(stage), tiny, KEYS, probes=[fr.theory.Gamma()]).divergence
    assert (found.round, found.stage, found.parameter, found.user, found.grew_to) == (4, stage, parameter, user, None)


@pytest.mark.parametrize("rate", [100.0, 1e30])
def test_a_lower_rate_is_advised_if_values_grew_first_even_within_one_round(tiny, rate):
    result = fr.run("fedmf", tiny, KEYS | {"client.lr": rate})
    assert result.divergence.round == len(result.history) and result.divergence.grew_to > 1e4
    assert f"Lower client.lr (now {rate:g})" in result.notes()[0]


def test_a_check_that_passes_says_what_it_checked(capsys):
    fr.check("fedmf", config=SMALL)
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("fedmf passed", "finite", "held-out", "padding", "chunks"))
