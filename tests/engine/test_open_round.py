"""A user's own parts, hooks, optimisers and schedules, written from public names alone."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import SMALL, assert_allclose, assert_close, command, parameters, settings, trained
from jax.nn.initializers import zeros

import fedjax_rec as fr
from fedjax_rec.config.guarantee import privacy_of
from fedjax_rec.config.resolver import resolve

FedMF = fr.methods.FedMF
GENTLE = SMALL | {"client.epochs": 2, "server.lr": 2.0, "rounds": 2}


def after(tiny, method="fedmf", rounds=2, **keys):
    sim = fr.build(method, tiny, GENTLE | keys)
    return parameters(sim, trained(sim, rounds))


class Halve(fr.uploads.UploadTransform):
    keys = {"halve.by": fr.Key(2.0, "the divisor")}

    def parameters(self, messages):
        return {"calls": fr.Parameter(zeros)}

    def apply(self, upload, state, client):
        values = jax.tree.map(lambda x: x / self.config["halve.by"], upload.values)
        return upload._replace(values=values), {"calls": state["calls"] + 1}

    def size(self, size):
        return size._replace(bits=16)


class KeptMean(fr.aggregators.Kept):
    def finish(self, cohort):
        return {"Q": self.whole(cohort)["Q"].sum(axis=0) / cohort.weight.sum()}


def test_a_transform_of_your_own_has_keys_state_and_bytes(tiny, tmp_path):
    keys = {"upload.transforms": [Halve], "halve.by": 4, "server.lr": 8, "server.weight_decay": 0}
    result = fr.run("fedmf", tiny, GENTLE | keys, out=tmp_path)
    ours = parameters(result.sim, result.state)
    assert (ours.pop("Halve: calls") == 2).all() and result.bytes["upload_per_client"] == tiny.items * 4 * 2
    assert_close(ours, after(tiny, **{"server.weight_decay": 0}))
    with pytest.raises(fr.InputError, match="Pass it again"):
        fr.load_run(tmp_path)
    assert fr.load_run(tmp_path, config={"upload.transforms": Halve}).test == result.test


@pytest.mark.slow
def test_a_rule_can_keep_single_uploads(tiny):
    keys = {"participation": 0.6, "engine.classes": 2, "engine.chunk_rows": 60}
    assert_close(after(tiny, **keys | {"server.rule": KeptMean}), after(tiny, **keys))


def test_a_run_has_an_epsilon_only_if_every_part_keeps_the_guarantee(tiny):
    class Safe(Halve):
        keeps_guarantee = True

    class NoClip(fr.uploads.Clip):
        def apply(self, upload, state, client):
            return upload, state

    class Late(Safe):
        after_clip = True

    def privacy(part):
        config = resolve([{"upload.transforms": [part], "privacy.noise": 1}])
        return privacy_of(config, config.bind(None), 1)

    assert privacy(Safe)["epsilon_per_round"] == 3
    for part in (Halve, NoClip):
        assert privacy(part)["epsilon_per_round"] is None and part.__name__ in privacy(part)["statement"]
    for keys in ({"server.rule": KeptMean}, {"upload.transforms": Late}):
        with pytest.raises(fr.InputError, match="cannot go with noise on the sum"):
            fr.build(data=tiny, config=keys | {"privacy.mechanism": "central-gaussian"})


@pytest.mark.slow
def test_the_audit_sees_a_transform_and_a_round_in_which_nothing_arrives_changes_nothing(tiny):
    class Silent(fr.uploads.UploadTransform):
        def apply(self, upload, state, client):
            return upload._replace(weight=0 * upload.weight), state

    keys = GENTLE | {"upload.transforms": [Silent], "server.optimizer": "adam"}
    sim = fr.build("fedmf", tiny, keys)
    assert_close(*((state.shared, state.optimizer) for state in (trained(sim, 0), trained(sim, 2))), 0)
    assert fr.privacy.audit("fedmf", tiny, keys).table["auc"][0] == 0.5


class Hooked(fr.Method):
    """The server counts the users of each item, and answers each client alone."""

    presets = {"tuned": {"engine.classes": 2}}

    def parameters(self):
        return {
            "n": fr.Parameter(zeros, shared=True, rows="all", trained=False),
            "mine": fr.Parameter(zeros, shared=True, per_client=True),
            "seen": fr.Parameter(zeros, (4,)),
        }

    def messages(self):
        return {"mark": fr.Parameter(zeros, rows="all")}

    def extra_rows(self, client):
        return [0, 0]

    def broadcast(self, shared):
        return shared | {"total": shared["n"].sum()}

    def score(self, params):
        return params["n"] / (1 + params["total"])

    def update(self, params, client):
        seen = jnp.stack([params["total"], params["mine"], client.user, (client.ids == 0).sum()])
        return params | {"seen": seen}, {"mark": 1.0 * client.positive}

    def server_update(self, shared, state, aggregate):
        return {"n": 13 * aggregate["mark"], "mine": 10.0 * jnp.arange(13)}, state

    def measure(self, params, client):
        return {"constant": 1.5}


def test_every_hook_of_the_server_is_called(tiny):
    result = fr.run(Hooked, tiny, rounds=2)
    expected = [[len(tiny.train.items), 10 * user, user, 1] for user in range(13)]
    assert_close(result.sim.private(result.state)["seen"], np.array(expected))
    assert (result.history["constant"] == 1.5).all()
    assert (result.bytes["upload_per_client"], result.bytes["download_per_client"]) == (120, 128)


@pytest.mark.slow
def test_an_untrained_shared_parameter_gets_the_plain_mean(tiny):
    class Counting(FedMF):
        def parameters(self):
            return super().parameters() | {"c": fr.Parameter(zeros, shared=True, trained=False)}

        def update(self, params, client):
            local, upload = super().update(params, client)
            return local, upload | {"c": 1.0 * client.steps}

    assert after(tiny, Counting, **{"server.optimizer": "momentum", "server.weight_decay": 0.1})["c"] == pytest.approx(
        4
    )


def changed(**members):
    return type("Mine", (FedMF,), members)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"update": lambda self, x, c: (x, {"Q": x["Q"][:, :1]})}, r"upload: 'Q' has the shape \[30, 1\]"),
        ({"update": lambda self, x, c: (x, {"q": x["Q"]})}, r"upload has the names \['q'\], but must have \['Q'\]"),
        ({"update": lambda self, x, c: x}, "two dictionaries"),
        ({"update": lambda self, x, c: (x | {"p": x["p"][:1]}, {"Q": x["Q"]})}, "parameters: 'p' has the shape"),
        ({"measure": lambda self, x, c: {"p": x["p"]}}, "must return scalars"),
        ({"parameters": lambda self: {"Q": fr.Parameter(zeros, shared=True, rows="history")}}, "'Q' is impossible"),
        ({"parameters": lambda self: {"Q": fr.Parameter(zeros, rows="some")}}, "'Q' is impossible"),
        ({"parameters": lambda self: {"Q": fr.Parameter(0.1)}}, "'Q' cannot be made"),
        ({"parameters": lambda self: {"Q": fr.Parameter(zeros, copy_of="R")}}, "copy_of 'R'"),
    ],
)
def test_a_mistake_is_named_before_training(tiny, members, message):
    with pytest.raises(fr.InputError, match=message):
        fr.run(changed(**members), tiny, GENTLE)


@pytest.mark.slow
def test_a_method_with_only_private_parameters_runs(tiny):
    class Alone(fr.methods.Local):
        uploads = True

    assert "uploads nothing" in fr.run(Alone, tiny, SMALL, rounds=1).privacy["statement"]


def pulled(mean):
    def update(self, params, client):
        optimizers = self.shared_optimizers() | {"p": self.user_optimizer()}
        local = client.train(params, optimizers, penalty=lambda x: mean(client, x["Q"] ** 2))
        return local, {"Q": local["Q"] - params["Q"]}

    return changed(update=update)


@pytest.mark.slow
def test_a_dependence_on_padding_fails_the_check_and_warns_in_a_run(caplog):
    padded, mended = pulled(lambda client, x: jnp.mean(x)), pulled(lambda client, x: client.mean(x))
    with pytest.raises(fr.InputError, match=r"depends on padding.*client\.mean"):
        fr.check(padded, config=GENTLE)
    fr.check(mended, config=GENTLE)
    data = fr.load("synthetic", {"data.clients": 12, "data.items": 400})
    fr.build(mended, data, GENTLE)
    assert not caplog.text
    fr.build(padded, data, GENTLE)
    assert "depends on padding" in caplog.text


@pytest.mark.slow
def test_the_check_finds_chunks_held_out_items_and_misspelt_hooks(tiny, caplog):
    class MeanOfChunks(fr.aggregators.Aggregator):
        def add(self, total, uploads):
            return self.server.add(total, uploads._replace(weight=uploads.weight / len(uploads.weight)))

        def finish(self, total):
            return total

    with pytest.raises(fr.InputError, match="grouped into chunks"):
        fr.check("fedmf", config=GENTLE | {"server.rule": MeanOfChunks})
    with pytest.raises(fr.InputError, match="held-out items"):
        fr.check("fedmf", config=GENTLE, protocol="published")
    misspelt = changed(server_updates=lambda self, *_: None)
    with pytest.raises(fr.InputError, match="Did you mean server_update"):
        fr.check(misspelt)
    fr.build(misspelt, tiny, GENTLE)
    assert "Nothing uses Mine.server_updates" in caplog.text


@pytest.mark.slow
def test_a_client_is_frozen_and_has_keys_of_its_own(tiny):
    def update(self, params, client):
        with pytest.raises(AttributeError, match="cannot be set"):
            client.round = 5
        keys = client.key("a"), client.key("b"), client.server.key("a"), client.key("a")
        return params | {"p": jnp.stack(list(map(jax.random.uniform, keys)))}, {"Q": 0 * params["Q"]}

    first, second = (after(tiny, changed(update=update), rounds)["p"] for rounds in (1, 2))
    assert len(np.unique([first, second])) == 2 * (2 * 13 + 1) and (first[:, 0] == first[:, 3]).all()


@pytest.mark.slow
def test_training_in_a_scan_draws_the_shuffles_of_successive_calls(tiny):
    def update(self, params, client):
        def epoch(x, number):
            return client.train(x, self.shared_optimizers() | {"p": self.user_optimizer()}, 1, first_epoch=number), None

        local = jax.lax.scan(epoch, params, jnp.arange(2))[0]
        return local, {"Q": local["Q"] - params["Q"]}

    keys = {"client.batch_size": 8, "client.lr": 0.5}
    assert_close(after(tiny, changed(update=update), **keys), after(tiny, **keys))


@pytest.mark.slow
def test_optax_optimisers_and_schedules_go_on_either_side(tiny):
    shapes = set()

    def watched(rate):
        return optax.chain(optax.stateless(lambda g, _: shapes.add(g.shape) or g), optax.sgd(rate))

    keys = {"client.epochs": 3, "server.optimizer": "adam", "server.lr": 0.1}
    plain = after(tiny, **keys)
    assert_close(after(tiny, **keys | {"client.optimizer": watched, "server.optimizer": optax.adam(0.1)}), plain, 1e-4)
    assert shapes == {(30, 4), (4,)}
    stops = optax.piecewise_constant_schedule(3.0, {2: 0.0})
    assert_close(
        after(tiny, rounds=4, **{"client.lr": stops, "server.weight_decay": 0}),
        after(tiny, **{"server.weight_decay": 0}),
    )
    labels = {resolve([{"server.optimizer": optax.adam(x)}])["server.optimizer"] for x in (0.1, 0.2, 0.1)}
    assert len(labels) == 2


@pytest.mark.parametrize("name", ["fedadam", "fedyogi", "fedadagrad"])
@pytest.mark.slow
def test_the_adaptive_servers_follow_their_paper(name):
    keys = {
        "server.optimizer": name,
        "server.lr": 0.3,
        "server.beta1": 0.5,
        "server.epsilon": 0.2,
        "server.weight_decay": 0,
    }
    method = resolve([{"method": "fedmf"} | keys]).bind(None).method
    shared, x, m, v = {"Q": jnp.zeros(3)}, 0, 0, 0.2**2
    state = method.server_state(shared)
    for delta in np.random.default_rng(0).normal(0, 0.3, (4, 3)):
        shared, state = method.server_update(shared, state, {"Q": jnp.asarray(delta)})
        m, square = 0.5 * m + 0.5 * delta, delta**2
        v = {"fedadam": 0.99 * v + 0.01 * square, "fedyogi": v - 0.01 * square * np.sign(v - square)}.get(
            name, v + square
        )
        x = x + 0.3 * m / (np.sqrt(v) + 0.2)
    assert_close(shared["Q"], x)


@pytest.mark.slow
def test_scores_and_validation_work_inside_jit_scan_and_vmap(tiny):
    sim = fr.build("fedmf", tiny, GENTLE | {"engine.classes": 2})

    def trial(sim, rate):
        def step(state, _):
            state, _ = sim.round(state, {"client.lr": rate})
            return state, (sim.evaluate(state, tiny), sim.scores(state, jnp.array([7, 0, 99])))

        return jax.lax.scan(step, sim.init(jax.random.key(0)), length=2)[1]

    metrics, scores = jax.jit(jax.vmap(trial, (None, 0)))(sim, jnp.array([1.0, 3.0]))
    state = trained(sim, 2)
    assert {name: float(x[1, 1]) for name, x in metrics.items()} == pytest.approx(fr.evaluate(sim, state, tiny))
    assert_close(scores[1, 1, :2], sim.private(state)["p"][[7, 0]] @ np.asarray(state.shared["Q"]).T)
    assert np.isnan(scores[1, 1, 2]).all()


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "fedmf", "client.batch_size": 16, "client.epochs": 2, "server.lr": 2.0, "participation": 0.6},
        {"method": "calibrated-sam", "server.epsilon": 0.01, "privacy.clip": 0.1, "privacy.epsilon": 1000},
    ],
    ids=lambda keys: keys["method"],
)
@pytest.mark.slow
def test_the_gradient_through_rounds_equals_finite_differences(tiny, keys):
    sim = fr.build(data=tiny, config=SMALL | keys | {"engine.static_loops": True, "model.init_scale": 0.5})

    def loss(rates):
        hyper = {"client.lr": rates[0], "server.lr": rates[1]}
        state, metrics = jax.lax.scan(lambda state, _: sim.round(state, hyper), sim.init(jax.random.key(0)), length=3)
        return metrics["loss"][-1] + sim.scores(state, jnp.array([3])).var()

    both, rates = jax.jit(jax.value_and_grad(loss)), np.array([0.7, 0.3], np.float32)
    differences = [
        (both(rates + step)[0] - both(rates - step)[0]) / 0.02 for step in 0.01 * np.eye(2, dtype=np.float32)
    ]
    assert_allclose(both(rates)[1], differences, rtol=0.02)


@pytest.mark.slow
def test_the_command_line_imports_a_class_and_a_stored_file_never_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_idea.py").write_text("import fedjax_rec as fr\nclass Mine(fr.methods.FedMF):\n    name = 'mine'\n")
    (tmp_path / "c.toml").write_text('method = "my_idea:Mine"')
    assert "never causes an import" in command("run", "c.toml").stderr and "my_idea" not in sys.modules
    keys = settings(GENTLE | {"data.clients": 20, "data.items": 30})
    assert command("run", "--method", "my_idea:Mine", *keys, "--out", "run").returncode == 0
    assert "--method" in command("recommend", "run", "--user", "1").stderr
    assert "by mine" in command("recommend", "run", "--user", "1", "--method", "my_idea:Mine").stdout
    for name, message in [("my_idea:Other", "has no class Other"), ("nowhere:Mine", "Cannot import nowhere")]:
        assert message in command("run", "--method", name).stderr


@pytest.mark.slow
def test_a_late_aggregation_hands_out_no_wound_up_table():
    late = fr.theory.with_aggregation_schedule(FedMF)
    keys = {"data.clients": 500, "data.items": 150, "aggregation.start": 20, "rounds": 30, "eval.every": 30}
    assert fr.run(late, config=keys).history["loss"].max() < 1


def test_a_quadratic_rule_that_cannot_fit_is_refused_with_a_size_that_would():
    with pytest.raises(fr.InputError, match=r"would fit with .*participation=0\.0"):
        fr.build("gpfedrec", config={"data.clients": 200_000, "data.items": 50, "memory.gb": 8})


def test_the_check_refuses_a_method_that_gives_nan():
    class Spoilt(fr.methods.FedMF):
        def update(self, params, client):
            return params, {"Q": params["Q"] * jnp.nan}

    with pytest.raises(fr.InputError, match="not finite: Q"):
        fr.check(Spoilt, config=SMALL)
    with pytest.raises(AssertionError):
        assert_close(np.array([np.nan]), np.array([np.nan]))


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_rate_beside_an_optimiser_that_has_its_own_is_refused(tiny, side):
    with pytest.raises(fr.InputError, match=f"{side}.lr does nothing"):
        fr.build("fedmf", tiny, {f"{side}.optimizer": optax.sgd(0.1), f"{side}.lr": 0.5})
    sized = resolve([{"method": "fedmf", f"{side}.optimizer": optax.sgd(0.1)}]).sized(tiny)
    assert sized[f"{side}.lr"] == fr.methods.FedMF.presets["tuned"][f"{side}.lr"]  # so its keys can be given again


@pytest.mark.slow
def test_a_run_checks_only_a_class_that_can_see_rows(tiny, caplog, monkeypatch):
    monkeypatch.setattr("fedjax_rec.runs.planning.vetting.schedule_fault", lambda config, data: "It was checked.")
    fr.run(changed(measure_server=lambda self, before, after: {}), tiny, GENTLE, rounds=1)
    assert not caplog.text
    fr.run(changed(measure=lambda self, params, client: {}), tiny, GENTLE, rounds=1)
    assert "It was checked." in caplog.text
