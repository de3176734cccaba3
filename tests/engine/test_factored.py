"""An upload that is an outer product stays two factors through our parts, and reaches a user's code as an array."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, mostly_slow, parameters, suited, trained

import fedjax_rec as fr

KEYS = SMALL | {"privacy.damping": 0.5, "network.dropout": 0.1, "privacy.clip": 0.1, "privacy.noise": 0}


class Doubled(fr.uploads.UploadTransform):
    def apply(self, upload, state, client):
        return upload._replace(values=jax.tree.map(lambda x: 2 * x, upload.values)), state


class Halved(fr.uploads.Clip):
    def apply(self, upload, state, client):
        return super().apply(upload._replace(values=jax.tree.map(lambda x: x / 2, upload.values)), state, client)


class Passing(fr.methods.CalibratedSAM):
    def update(self, params, client):
        local, upload = super().update(params, client)
        assert isinstance(upload["Q"], jax.Array) and isinstance(client.outer(client.counts, local["p"]), jax.Array)
        return local, upload


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                yield from equations(inner)


def clips_whole_rows(sim):
    """Whether the L1 norm is taken of a `[clients, rows, dim]` array."""
    jaxpr = jax.make_jaxpr(fr.Simulator.round)(sim, jax.eval_shape(sim.init, jax.random.key(0)), sim.hyper).jaxpr
    ranks = {x.outvars[0].aval.ndim for x in equations(jaxpr) if x.primitive.name == "abs"}
    assert 2 in ranks  # the counts, so the clip was found
    return 3 in ranks


@pytest.mark.parametrize(
    ("keys", "dense"),
    [
        ({}, False),
        ({"upload.row_clip": 0.1}, False),
        ({"method": "fcf", "privacy.damping": None}, False),
        ({"upload.transforms": [Doubled]}, True),
        ({"method": Passing}, True),
    ],
)
def test_the_factors_are_clipped_unless_a_users_code_comes_first(tiny, keys, dense):
    keys = {name: x for name, x in (KEYS | keys).items() if x is not None}
    assert clips_whole_rows(fr.build(data=tiny, config=keys)) == dense


def test_both_paths_give_one_result(tiny):
    sims = [fr.build(data=tiny, config=KEYS | keys) for keys in ({}, {"upload.transforms": [Doubled, Halved]})]
    chex.assert_trees_all_close(*(parameters(sim, trained(sim, 2)) for sim in sims), atol=1e-4)


@pytest.mark.slow
def test_a_users_update_may_upload_the_factors(tiny):
    def method(product):
        def update(self, params, client):
            return params, {"Q": product(1.0 * client.positive, params["p"])}

        return type("Mine", (fr.methods.FedMF,), {"update": update})

    sims = [fr.build(method(product), tiny, KEYS) for product in (fr.Outer, jnp.outer)]
    chex.assert_trees_all_close(*(trained(sim, 1).shared for sim in sims), atol=1e-6)


@pytest.mark.slow
def test_a_users_hooks_get_the_copy_of_the_table_as_an_array(tiny):
    class Looking(fr.methods.CalibratedSAM):
        def measure(self, params, client):
            return super().measure(params, client) | {"size": client.mean(jnp.abs(params["Q"]))}

        def reported_loss(self, params, client):
            return client.loss(params | {"Q": 1 * params["Q"]})

    class Scoring(fr.methods.CalibratedSAM):
        def score(self, params):
            return super().score(params | {"Q": 1 * params["Q"], "A": params["A"] + 0 * params["Q"][:, :1]})

    sims = [fr.build(method, tiny, KEYS) for method in (None, Looking, Scoring)]
    results = [sim.round(trained(sim, 1), {}) for sim in sims]
    seen = [(state.shared, metrics["loss"], metrics["buffer_ratio"]) for state, metrics in results]
    chex.assert_trees_all_close(*seen, atol=1e-5)


@pytest.mark.parametrize("name", mostly_slow(["pfedclr", "calibrated-sam", "fedfm"], "pfedclr"))
def test_a_subclasss_own_score_and_rates_train_the_table(tiny, name):
    """One step of SGD from scores near 0 is in proportion to the score's scale, and to the rate."""
    parent = fr.methods.METHODS[name]

    class Steeper(parent):
        def score(self, params):
            return 5 * super().score(params)

    class Faster(parent):
        def shared_rates(self):
            return {name: 5 * rate for name, rate in super().shared_rates().items()}

    def step(method):
        keys = SMALL | {"model.init_scale": 1e-2, "client.epochs": 1, "server.optimizer": "sgd", "server.lr": 1}
        keys |= {"server.weight_decay": 0, "privacy.clip": 0, "privacy.noise": 0, "sam.rho_shared": 0}
        keys |= {"prior.weight": 0} if name == "calibrated-sam" else {}
        sim = fr.build(method, suited(tiny, name), keys)
        return np.asarray(trained(sim, 1).shared["Q"] - trained(sim, 0).shared["Q"])

    expected = 5 * step(parent)
    for method in (Steeper,) if name == "fedfm" else (Steeper, Faster):
        assert np.linalg.norm(step(method) - expected) < 0.01 * np.linalg.norm(expected)
