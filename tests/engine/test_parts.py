"""Every kind of part keeps state, emits and reports in the same way, and the round adds the noise for any rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, mostly_slow, parameters, trained

import fedjax_rec as fr

KEYS = SMALL | {"client.epochs": 1, "server.lr": 2.0, "rounds": 3, "engine.classes": 2}
NOISY = KEYS | {"privacy.clip": 1.0, "privacy.noise": 0.05}


class Census:
    """It counts each client's rounds on the client, and everyone's items on the server."""

    def init(self):
        return {"items": jnp.zeros(self.server.items)}

    def parameters(self, messages):
        return {"rounds": fr.Parameter()}

    def emit(self, outcome, state):
        client = outcome.client
        values = {"items": fr.Tally(client.ids, 1.0 * client.positive, client.items), "rounds": state["rounds"] + 1}
        return values, {"rounds": values["rounds"]}

    def update(self, sums):
        return {"items": self.state["items"] + sums["items"]}

    def metrics(self, sums):
        return {"visits": sums["rounds"], "known": self.state["items"].sum()}


class Transform(Census, fr.uploads.UploadTransform):
    def apply(self, upload, state, client):
        return upload, state


KINDS = {
    "upload.transforms": Transform,
    "server.rule": type("Rule", (Census, fr.aggregators.Mean), {}),
    "cohort.rule": type("Chooser", (Census, fr.Cohort), {}),
    "client.sampler": type("Drawer", (Census, fr.Sampler), {}),
}


@pytest.mark.parametrize("key", mostly_slow(KINDS, "client.sampler"))
def test_a_part_of_any_kind_keeps_state_on_clients_and_the_server_through_a_resume(tiny, key, tmp_path):
    keys = KEYS | {key: KINDS[key]}
    fr.run("fedmf", tiny, keys, rounds=1, out=tmp_path)
    history = fr.run("fedmf", tiny, keys, out=tmp_path, resume=True).history
    assert history["visits"].tolist() == [13, 26, 39]
    assert history["known"].tolist() == [len(tiny.train.items) * rounds for rounds in range(3)]


@pytest.mark.slow
def test_an_attack_emits_from_its_fake_clients_alone(tiny):
    attack = type("Counting", (Census, fr.attacks.SignFlip), {})
    keys = KEYS | {"attack.name": attack, "attack.share": 0.25}
    assert fr.run("fedmf", tiny, keys).history["visits"].tolist() == [3, 6, 9]


def test_a_part_that_learns_from_what_it_emits_has_no_epsilon_whatever_it_sets(tiny):
    sampler = type("Drawer", (Census, fr.Sampler), {"keeps_guarantee": True})
    privacy = fr.run("fedmf", tiny, NOISY | {"client.sampler": sampler}, rounds=1).privacy
    assert privacy["epsilon_total"] is None and "Drawer learns from what it emits" in privacy["statement"]


class Forgetful(fr.aggregators.Aggregator):
    keeps_guarantee = True

    def finish(self, total):
        return jax.tree.map(lambda x: x / self.server.cohort, total)


class Mindful(Forgetful):
    keeps_guarantee = True

    def finish(self, total):
        return super().finish(self.server.noisy(total, self.server.cohort))


@pytest.mark.parametrize("rule", mostly_slow([Forgetful, Mindful], Mindful))
def test_a_rule_gets_the_noise_once_whether_or_not_it_asks(tiny, rule):
    sims = [fr.build("fedmf", tiny, NOISY | keys) for keys in ({}, {"server.rule": rule})]
    assert_close(*(parameters(sim, trained(sim, 2)) for sim in sims))


def test_noise_of_ones_own_is_a_subclass_of_the_privacy_part(tiny):
    class Constant(fr.uploads.Noise):
        def pooled(self, sums, count, number=None):
            return jax.tree.map(lambda x: jnp.full_like(x, count), sums)

    keys = KEYS | {"server.weight_decay": 0}
    sim = fr.build("fedmf", tiny, keys | {"upload.transforms": [Constant]})
    before, after = (np.asarray(trained(sim, rounds).shared["Q"]) for rounds in (0, 1))
    assert_close(after - before, np.full_like(before, 2.0))
    with pytest.raises(fr.InputError, match=r"must be a subclass of fr\.uploads\.Noise"):
        fr.build("fedmf", tiny, keys | {"upload.transforms": type("Old", (Transform,), {"pooled": Constant.pooled})})


@pytest.mark.slow
def test_a_probes_memory_may_follow_the_history_in_any_shape(tiny):
    class Places(fr.Probe):
        def client_memory(self, history_rows):
            return {"rows": 1.0 + jnp.arange(history_rows), "wide": jnp.ones((2, history_rows))}

        def look(self, view, memory):
            own = view.client.positive[: view.history_rows]
            values = {"rows": memory["rows"] @ own, "wide": (memory["wide"] @ own).sum()}
            return values, jax.tree.map(lambda x: 2 * x, memory)

    last = fr.run("fedmf", tiny, KEYS, probes=[Places()]).clients.query("round == 3")
    sizes = tiny.train.sizes
    assert last["rows"].tolist() == list(2 * sizes * (sizes + 1)) and last["wide"].tolist() == list(8 * sizes)
