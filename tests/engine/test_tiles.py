"""Tiles are a schedule: a round in tiles gives what it gives in size classes."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, mostly_slow, parameters, trained

import fedjax_rec as fr
from fedjax_rec.engine.arrays import Tile
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.theory import Gamma, Sharpness, Skew

TILED = [
    *("calibrated-sam", "pfedclr", "fedmf", "fedprox", "fedalt", "fedsim"),
    *("feddecomp", "pfedrec", "fedncf", "fedrecgel", "lightgcn", "fcf", "ials"),
]
# Several tiles for each client, and several chunks.
IN_TILES = {"engine.tile": 4, "engine.chunk_rows": 200}
GENTLE = {"method": "fedmf", "client.lr": 1.0, "client.epochs": 1, "server.lr": 2.0}
CASES = {name: {"method": name} for name in TILED} | {
    "tiles of whole blocks": {"engine.tile": 8, "participation": 0.5},
    "one device, no negatives repeated": {"devices": 1, "client.resample": False, "engine.tile": 3},
    "gaussian": {"privacy.mechanism": "gaussian"},
    "privunit": {"privacy.mechanism": "privunit"},
    "central, Poisson": {"privacy.mechanism": "central-gaussian", "cohort.rule": "poisson", "participation": 0.6},
    "adaptive clip": GENTLE | {"privacy.clip": 0.1, "privacy.clip_quantile": 0.5, "network.dropout": 0.3},
    "Adam on clients": GENTLE | {"client.optimizer": "adam", "client.lr": 0.05, "server.weights": "size"},
    "touched rows": GENTLE | {"server.average": "touched", "upload.row_clip": 0.01},
    "compression": GENTLE | {"upload.rank": 2, "upload.feedback": True},
    "delay": GENTLE | {"network.delay": 2, "server.rule": "buffered", "eval.table": "local", "participation": 0.7},
    "priorities": GENTLE | {"cohort.rule": "loss", "participation": 0.4},
    "attack": {"attack.name": "sign-flip", "attack.share": 0.3},
}


def is_tiled(sim):
    return bool(sim.rosters[0].tile_schedule)


def both(data, keys, rounds=3, **arguments):
    """The parameters, the scores and the last round's metrics, in tiles and in size classes."""
    found = []
    for schedule in ({}, {"engine.tile": 0}):
        sim = fr.build(data=data, config=SMALL | keys | schedule, **arguments)
        assert is_tiled(sim) != bool(schedule)
        state, metrics = sim.round(trained(sim, rounds - 1), {})
        found.append((parameters(sim, state), sim.scores(state, np.arange(3)), metrics))
    return found


@pytest.mark.parametrize("case", mostly_slow(CASES, "calibrated-sam", "lightgcn", "tiles of whole blocks"))
def test_tiles_give_what_size_classes_give(tiny, case):
    assert_close(*both(tiny, IN_TILES | CASES[case]), 3e-4)


@pytest.mark.parametrize("probes", mostly_slow([(Skew(), Gamma()), (Skew(), Sharpness())], (Skew(), Gamma())))
def test_probes_see_the_same_in_tiles(tiny, probes):
    keys = SMALL | IN_TILES | {"rounds": 3, "participation": 0.8, "privacy.noise": 0}
    tables = [fr.run(data=tiny, config=keys | x, probes=probes).clients for x in ({}, {"engine.tile": 0})]
    pd.testing.assert_frame_equal(*tables, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize("method", mostly_slow(["fcf", "lightgcn"], "fcf"))
def test_a_history_is_read_alike_in_tiles_for_an_evaluation(tiny, method):
    found = []
    for schedule in ({}, {"engine.tile": 0}):
        sim = fr.build(method, tiny, SMALL | IN_TILES | schedule)
        found.append(Evaluator(sim, EvaluationSet.everyone(tiny), 0).top(sim, trained(sim, 1), 3)[1])
    assert_close(*found, 1e-3)


@pytest.mark.slow
def test_check_finds_a_personalise_that_misses_the_other_tiles():
    class Careless(fr.methods.FedMF):
        tiled = True

        def personalise(self, params, client):
            return {"p": params["p"] + client.counts @ params["Q"]}

    with pytest.raises(fr.InputError, match=r"in tiles is not its result in size classes.*the best scores"):
        fr.check(Careless, config=SMALL | {"client.epochs": 1})


def test_the_tuned_presets_take_tiles_by_default():
    data = fr.load("synthetic", {"data.clients": 30, "data.items": 400})
    assert [name for name in TILED if not is_tiled(fr.build(name, data))] == []


@pytest.mark.parametrize(
    "keys",
    [
        {"client.batch_size": 8},
        {"client.loss": "bpr"},
        {"protocol": "published"},
        {"client.sampler": "popularity"},
        {"server.rule": "median"},
        {"upload.top": 3},
        {"method": "scaffold"},
    ],
    ids=str,
)
def test_what_cannot_be_tiled_takes_size_classes_by_itself(tiny, keys):
    assert not is_tiled(fr.build(data=tiny, config={"method": "fedmf", "engine.tile": 4} | keys))


class Centred(fr.methods.FedMF):
    """It takes the mean row from its upload."""

    def total(self, client, x):
        return x

    def update(self, params, client):
        local, upload = super().update(params, client)
        rows = jnp.where(client.real[:, None], upload["Q"], 0)
        return local, {"Q": rows - self.total(client, rows.sum(axis=0, keepdims=True)) / 30}


class Careful(Centred):
    tiled = True

    def total(self, client, x):
        return client.total(x)


def test_a_subclass_inherits_tiles_only_if_it_sees_no_rows(tiny):
    class Renamed(fr.methods.FedMF):
        name = "renamed"

    class Scoring(fr.methods.FedMF):
        def score(self, params):
            return 2 * super().score(params)

    class Halve(fr.uploads.UploadTransform):
        def apply(self, upload, state, client):
            return upload, state

    assert [is_tiled(fr.build(x, tiny)) for x in (Renamed, Careful, Scoring, Centred)] == [True, True, False, False]
    assert not is_tiled(fr.build("fedmf", tiny, {"upload.transforms": Halve}))
    assert not is_tiled(fr.build(type("Mixed", (fr.methods.FedProx, Scoring), {}), tiny))
    task = type("OwnLoss", (fr.tasks.Implicit,), {"loss": fr.tasks.Implicit.loss})
    assert not is_tiled(fr.build(type("OwnTask", (fr.methods.FedMF,), {"task": task}), tiny))


def test_a_tiled_part_emits_a_clients_value_once_and_a_tally_from_every_tile(tiny):
    class Counting(fr.Sampler):
        tiled = True

        def emit(self, outcome, state):
            client = outcome.client
            items = fr.Tally(client.ids, 1 * client.positive, client.items)
            return {"items": items, "own": client.total(client.positive.sum())}, state

        def metrics(self, sums):
            return {"by item": sums["items"].sum(), "by client": sums["own"]}

    sim = fr.build("fedmf", tiny, SMALL | IN_TILES | {"client.sampler": Counting})
    _, metrics = sim.round(trained(sim, 0), {})
    assert is_tiled(sim) and metrics["by item"] == metrics["by client"] == len(tiny.train.items)


def test_check_finds_a_sum_that_misses_the_other_tiles(capsys):
    keys = SMALL | {"client.epochs": 1}
    with pytest.raises(fr.InputError, match=r"in tiles is not its result in size classes.*client\.total"):
        fr.check(type("Careless", (Centred,), {"tiled": True}), config=keys)
    fr.check(Careful, config=keys)
    assert "Tiles give what size classes give" in capsys.readouterr().out


def test_check_finds_a_parts_measure_that_misses_the_other_tiles():
    class Careless(fr.Sampler):
        tiled = True

        def emit(self, outcome, state):
            return outcome.client.positive.sum(), state

        def metrics(self, sums):
            return {"positives": sums}

    with pytest.raises(fr.InputError, match=r"fedmf with Careless: Its result in tiles.*the history's positives"):
        fr.check("fedmf", config=SMALL | {"client.epochs": 1, "client.sampler": Careless})


def test_total_sums_over_one_clients_tiles_in_derivatives_of_any_order():
    tiles = Tile(slot=jnp.array([0, 0, 1, 2, 2]), number=jnp.array([0, 1, 0, 0, 1]), lead=jnp.array([0, 0, 2, 3, 3]))

    def in_tile(tile, x):
        def share(x):  # of the cube of the client's sum
            return tile.once(tile.total(x) ** 3)

        return tile.total(x), tile.max(-x), jax.grad(share)(x), jax.jvp(jax.grad(share), (x,), (1.0,))[1]

    total, most, slope, curvature = jax.vmap(in_tile)(tiles, jnp.array([1.0, 2, jnp.nan, 4, 5]))
    np.testing.assert_array_equal(total, [3, 3, np.nan, 9, 9])
    np.testing.assert_array_equal(np.delete(most, 2), [-1, -1, -4, -4])
    np.testing.assert_array_equal(slope, 3 * total**2)
    np.testing.assert_array_equal(curvature, 12 * total)


def test_one_clients_nan_stays_its_own_and_is_named(tiny):
    class Poisoned(fr.methods.CalibratedSAM):
        tiled = True

        def update(self, params, client):
            return super().update(params | {"p": jnp.where(client.user == 5, jnp.nan, params["p"])}, client)

    keys = SMALL | {"engine.tile": 4}
    sim = fr.build(Poisoned, tiny, keys)
    private = sim.private(trained(sim, 1))
    for name in "pAB":
        assert np.isnan(private[name]).reshape(tiny.users, -1).any(axis=1).nonzero()[0].tolist() == [5]
    assert "'u05'" in " ".join(fr.run(Poisoned, tiny, keys, rounds=2).summary()["notes"])


def histories(sizes, items):
    """Data whose users train on so many items. Two more of each are held out."""
    rng = np.random.default_rng(0)
    rows = [(user, item) for user, size in enumerate(sizes) for item in rng.choice(items, size + 2, replace=False)]
    return fr.load(pd.DataFrame(rows, columns=["user", "item"]), {"data.min_interactions": 3})


@pytest.mark.parametrize(
    "sizes, items",
    [
        pytest.param([1, 1, 38, 37, 20, 5], 40, id="one item, and nearly all"),
        pytest.param([20_000] + [5] * 40, 30_000, id="a giant", marks=pytest.mark.slow),
    ],
)
def test_extreme_histories_give_what_size_classes_give(sizes, items):
    keys = {"engine.tile": 8, "engine.classes": 2, "privacy.noise": 0}
    assert_close(*both(histories(sizes, items), keys), 1e-3)


def test_a_giant_among_small_clients_takes_memory_that_is_linear_in_the_samples():
    data = histories([20_000] + [5] * 4000, 30_000)
    sim = fr.build(data=data, config={"model.dim": 4})
    samples = 5 * len(data.train.items)
    assert len(sim.rosters[0].tile_schedule) == 2 and sim.rows < 3 * samples
    state = jax.eval_shape(sim.init, jax.random.key(0))
    program = jax.jit(lambda sim, state: sim.round(state, {})).lower(sim, state).compile()
    assert program.memory_analysis().temp_size_in_bytes < 200 * samples


@pytest.mark.slow
def test_runs_in_one_vmap_may_have_other_cohorts(tiny):
    sim = fr.build("fedmf", tiny, SMALL | IN_TILES | {"participation": 0.5})
    start = sim.init(jax.random.key(0))
    shares = jnp.array([0.1, 0.5, 1.0])
    together = jax.jit(jax.vmap(lambda share: sim.round(start, {"participation": share})[0].shared["Q"]))(shares)
    assert_close(together, jnp.stack([sim.round(start, {"participation": x})[0].shared["Q"] for x in shares]))


def test_probes_keep_one_number_a_row_of_the_defaults_copies(tiny):
    def state_bytes(keys, probes):
        sim = fr.build(data=tiny, config=keys, probes=probes)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(sim.init, jax.random.key(0))))

    plain = state_bytes({}, [])
    assert state_bytes({}, [Skew()]) - plain < (state_bytes({"eval.table": "local"}, [Skew()]) - plain) / 8


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 2])
def test_probes_see_the_same_in_factors_as_in_whole_copies(tiny, delay):
    keys = SMALL | {"rounds": 4, "network.delay": delay, "participation": 0.8}
    runs = (fr.run(data=tiny, config=keys | {"eval.table": x}, probes=[Skew(), Gamma()]) for x in ("server", "local"))
    pd.testing.assert_frame_equal(*(run.clients for run in runs), rtol=5e-3, atol=1e-4)
