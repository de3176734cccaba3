import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import SMALL, assert_close, parameters, trained

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.engine.arrays.indexing import largest
from fedjax_rec.engine.batching.sizing import class_bounds
from fedjax_rec.engine.local.optimizers import adam, adam_along


@pytest.fixture(scope="module")
def sim(tiny):
    return fr.build("calibrated-sam", tiny, SMALL)


def test_scan_equals_a_loop(sim):
    @jax.jit
    def scanned(sim, state):
        return jax.lax.scan(lambda state, _: sim.round(state, sim.hyper), state, length=3)

    state, metrics = scanned(sim, sim.init(jax.random.key(0)))
    assert metrics["loss"].shape == (3,)
    assert_close(state, trained(sim, 3))


def test_vmap_over_seeds_rates_and_cohorts_equals_single_runs(sim):
    hypers = {
        "client.lr": [0.5, 1.0, 2.0],
        "participation": [0.2, 1.0, 0.6],
        "privacy.noise": [0.0, 1e-3, 1e-4],
    }
    states = jax.vmap(sim.init)(jax.vmap(jax.random.key)(jnp.arange(3)))
    step = jax.jit(jax.vmap(fr.Simulator.round, in_axes=(None, 0, 0)))
    for _ in range(2):
        states, _ = step(sim, states, {key: jnp.array(values) for key, values in hypers.items()})
    for i in range(3):
        single = trained(sim, 2, {key: values[i] for key, values in hypers.items()}, seed=i)
        assert_close(jax.tree.map(lambda x, i=i: np.asarray(x)[i], states), single, 1e-4)


def test_a_round_makes_no_host_transfer_and_captures_no_data(sim):
    state = trained(sim, 1)
    with jax.transfer_guard("disallow"):
        after, _ = jax.block_until_ready(sim.round(state, sim.hyper))
    assert after.round == 2
    traced = jax.jit(lambda sim, state: sim.round(state, sim.hyper)).trace(sim, state)
    assert "callback" not in str(traced.jaxpr) and " sort[" not in str(traced.jaxpr)
    assert not traced.jaxpr.consts


def test_an_outer_jit_traces_once(sim):
    traces = []

    @jax.jit
    def step(sim, state, hyper):
        traces.append(1)
        return sim.round(state, hyper)

    state = sim.init(jax.random.key(0))
    for scale in (1.0, 0.5, 0.25):
        state, _ = step(sim, state, jax.tree.map(lambda x, scale=scale: x * scale, sim.hyper))
    assert len(traces) == 1


def test_chunks_classes_and_devices_change_only_rounding(tiny):
    keys = SMALL | {"client.batch_size": 16, "client.negatives": 1, "participation": 0.7}
    layouts = [{"devices": 1}, {"devices": 2, "engine.chunk_rows": 1, "engine.classes": 3}]
    sims = [fr.build("calibrated-sam", tiny, keys | layout) for layout in layouts]
    assert [(sim.mesh.size, len(sim.classes), sim.classes[0].chunk) for sim in sims] == [
        (1, 1, 13),
        (2, 3, 2),
    ]
    assert_close(*(parameters(sim, trained(sim, 3)) for sim in sims), 1e-4)


def test_client_state_is_sharded(sim):
    p = trained(sim, 1).clients.private["p"]
    assert [shard.data.shape for shard in p.addressable_shards] == [(7, 4), (7, 4)]


def test_a_user_with_every_item_trains_on_positives_alone(frame):
    everything = pd.DataFrame({"user": "all", "item": frame["item"].unique(), "time": range(30)})
    result = fr.run("fedmf", pd.concat([frame, everything]), SMALL, rounds=2, protocol="published")
    assert result.status == "ok"
    assert result.ranks.set_index("user").loc["all", ["rank", "full_rank"]].tolist() == [1, 1]
    assert "14 users have fewer than 99 untouched items" in " ".join(result.notes())


def test_hyper_refuses_what_it_cannot_change(sim):
    with pytest.raises(fr.InputError, match=r"Did you mean 'client\.lr'"):
        trained(sim, 1, {"client.lrr": 1})
    with pytest.raises(fr.InputError, match="compiled into"):
        trained(sim, 1, {"model.dim": 8})


def test_trip_count_stays_unbatched():
    counts = jnp.array([[1, 5], [3, 2]])
    assert jax.vmap(jax.vmap(largest, out_axes=None), out_axes=None)(counts) == 5


def test_class_bounds_minimise_padding():
    sizes = np.array([6] * 50 + [8] * 50 + [40] * 10 + [200])

    def bounds(items, classes):
        keys = {"method": "fedmf", "client.epochs": 1, "engine.classes": classes, "data.items": items}
        return class_bounds(sizes, resolve([keys]).bind(None))

    assert bounds(20_000, 2) == [8, 200]
    assert bounds(20_000, 3) == [8, 40, 200]
    # Every working set is the whole catalogue, so a second class would save nothing.
    assert bounds(20, 3) == [200]


def test_sam_gradient_by_hand():
    def loss(x):
        return (x["w"] ** 2).sum() / 2

    assert_close(fr.sam_gradient(loss, {"w": jnp.array([3.0, 4.0])}, {("w",): 0.5}), {"w": np.array([3.3, 4.4])})
    assert_close(fr.sam_gradient(loss, {"w": jnp.zeros(2)}, {("w",): 0.5}), {"w": np.zeros(2)})


@pytest.mark.parametrize("rows_last", [False, True])
def test_both_forms_of_adam_are_optaxs(rows_last):
    vector, rng = jnp.array([0.0, 1e-7, -2.0, 0.3]), np.random.default_rng(0)
    optimizers = [optax.adam(0.1), optax.with_extra_args_support(adam(0.1)), adam_along(0.1, vector)]
    states = [optimizer.init(jnp.zeros((4, 4))) for optimizer in optimizers]
    for _ in range(5):
        gradient = jnp.outer(rng.normal(size=4) * [0, 1e-8, 1e-3, 1], vector)
        steps, states = zip(
            *(
                optimizer.update(gradient.T if rows_last else gradient, state, rows_last=rows_last)
                for optimizer, state in zip(optimizers, states, strict=True)
            ),
            strict=True,
        )
        assert_close(steps[1:], steps[:1] * 2, 1e-6)
