"""Each hook that a user may write does what its page says, and a wrong result is named."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, by_user, mostly_slow, parameters, trained
from jax.nn.initializers import zeros

import fedjax_rec as fr

FedMF = fr.methods.FedMF
GENTLE = SMALL | {"client.epochs": 2, "server.lr": 2.0, "server.weight_decay": 0, "rounds": 2}


def after(tiny, method="fedmf", **keys):
    sim = fr.build(method, tiny, GENTLE | keys)
    return parameters(sim, trained(sim, 2))


def test_a_download_is_what_a_client_trains_on_is_scored_with_and_is_billed(tiny):
    class Halves(FedMF):
        def download(self, sent, record):
            return {"Q": sent["Q"].astype(jnp.float16)}

        def update(self, params, client):
            return params | {"p": params["Q"][0].astype(float)}, {"Q": jnp.zeros(params["Q"].shape)}

    result = fr.run(Halves, tiny, GENTLE)
    Q = np.asarray(result.state.shared["Q"]).astype(np.float16).astype(np.float32)
    p = result.sim.private(result.state)["p"]
    assert np.array_equal(p, Q[[tiny.train[user][0] for user in range(tiny.users)]])
    assert_close(result.sim.scores(result.state, [3])[0], Q @ p[3], 1e-7)
    assert result.bytes["download_per_client"] == tiny.items * 4 * 2


@pytest.mark.slow
def test_decode_undoes_apply_in_reverse_order_with_what_begin_drew(tiny):
    class Turn(fr.uploads.UploadTransform):
        def begin(self):
            self.turn = jax.random.orthogonal(self.server.key(self.name), 4)

        def apply(self, upload, state, client):
            return upload._replace(values={"Q": upload.values["Q"] @ self.turn}), state

        def decode(self, upload, state, client):
            return upload._replace(values={"Q": upload.values["Q"] @ self.turn.T}), state

    class TurnAgain(Turn):
        pass

    class NeverBack(Turn):
        def decode(self, upload, state, client):
            return upload, state

    plain = after(tiny)
    assert_close(after(tiny, **{"upload.transforms": [Turn, TurnAgain]}), plain)
    assert np.abs(after(tiny, **{"upload.transforms": [NeverBack]})["Q"] - plain["Q"]).max() > 0.01


def test_a_part_has_its_server_as_soon_as_it_is_made(tiny):
    class Early(fr.aggregators.Mean):
        def __init__(self, config):
            super().__init__(config)
            self.on = self.server and self.server.round < 1

        def finish(self, total):
            return jax.tree.map(lambda x: x * self.on, super().finish(total))

    sim = fr.build("fedmf", tiny, GENTLE | {"server.rule": Early})
    start, first, second = (trained(sim, rounds).shared["Q"] for rounds in range(3))
    assert np.array_equal(first, second) and not np.array_equal(start, first)


def test_personalise_gives_the_parameters_that_a_client_is_scored_with(tiny):
    class Mean(FedMF):
        def personalise(self, params, client):
            return {"p": client.positive @ params["Q"] / client.positive.sum()}

    sim = fr.build(Mean, tiny, GENTLE)
    state = trained(sim, 1)
    Q = np.asarray(state.shared["Q"])
    assert_close(sim.scores(state, [2, 5]), np.stack([Q @ Q[tiny.train[user]].mean(axis=0) for user in (2, 5)]))


class Momentum(fr.aggregators.Mean):
    def init(self):
        return self.server.zeros()

    def conclude(self, total, state):
        velocity = jax.tree.map(lambda mean, old: mean + 0.9 * old, self.finish(total), state)
        return velocity, velocity


@pytest.mark.slow
def test_a_rule_keeps_state_from_round_to_round_and_through_a_resume(tiny, tmp_path):
    keys = GENTLE | {"server.rule": Momentum}
    fr.run("fedmf", tiny, keys, rounds=1, out=tmp_path)
    result = fr.run("fedmf", tiny, keys | {"eval.every": 5}, out=tmp_path, resume=True)
    assert result.best_round == 2
    assert_close(parameters(result.sim, result.state), after(tiny, **{"server.optimizer": "momentum"}))


def test_side_values_are_summed_over_the_uploads_that_arrive(tiny):
    class Census(fr.uploads.UploadTransform):
        def server_state(self):
            return {"users": jnp.zeros(13), "count": jnp.zeros(())}

        def apply(self, upload, state, client):
            return upload._replace(side=upload.side | {"me": jnp.arange(13) == client.user}), state

        def server_update(self, sums):
            return {"users": sums["me"], "count": sums["arrived"]}

    sim = fr.build("fedmf", tiny, GENTLE | {"upload.transforms": [Census], "network.dropout": 0.5})
    state, metrics = sim.round(trained(sim, 0), {})
    arrived = by_user(sim, state.clients.rounds) > 0
    assert np.array_equal(state.kept["users"], arrived) and 0 < state.kept["count"] == metrics["arrived"] < 13
    assert "me" not in metrics


@pytest.mark.parametrize("base", mostly_slow([FedMF, fr.methods.CalibratedSAM, fr.methods.FedRecGEL], FedMF))
def test_a_bias_that_a_subclass_declares_is_trained_and_uploaded(tiny, base):
    class Biased(base):
        def parameters(self):
            return super().parameters() | {"b": fr.Parameter(zeros, shared=True, rows="all")}

        def score(self, params):
            return super().score(params) + params["b"]

    sim = fr.build(Biased, tiny, SMALL | {"privacy.noise": 0, "server.weight_decay": 0})
    bias = np.asarray(trained(sim, 2).shared["b"])
    assert np.corrcoef(bias, np.bincount(tiny.train.items, minlength=tiny.items))[0, 1] > 0.3


def test_a_private_parameter_moves_if_the_score_reads_it_and_otherwise_stays(tiny):
    class Offset(FedMF):
        def parameters(self):
            ones = fr.Parameter(jax.nn.initializers.ones)
            return super().parameters() | {"offset": ones, "idle": ones}

        def score(self, params):
            return super().score(params) + params["offset"]

    found = after(tiny, Offset)
    assert (found["offset"] != 1).all() and (found["idle"] == 1).all()


def test_check_and_parameters_see_the_real_numbers_of_clients_and_items(tiny):
    seen = set()

    class Sized(FedMF):
        def check(self):
            seen.add((1 / self.config["clients"], self.config["items"]))

        def parameters(self):
            return super().parameters() | {"peers": fr.Parameter(zeros, (self.config["clients"],), trained=False)}

    result = fr.run(Sized, tiny, GENTLE)
    assert seen == {(1 / 13, 30)} and result.bytes["private_per_client"] == 4 * (4 + 13)


def test_a_rule_writes_per_client_parameters_with_no_dummy_for_the_messages(tiny):
    class Echo(fr.aggregators.Kept):
        def finish(self, cohort):
            return {"sizes": cohort.values["size"], "users": jnp.where(cohort.weight > 0, cohort.user, 13)}

    class Told(fr.Method):
        aggregator = Echo

        def parameters(self):
            table = fr.Parameter(zeros, shared=True, rows="all")
            return {"b": table, "mine": fr.Parameter(zeros, shared=True, per_client=True)}

        def messages(self):
            return {"size": fr.Parameter(zeros)}

        def score(self, params):
            return params["b"]

        def update(self, params, client):
            return params, {"size": 1.0 * client.positive.sum()}

        def server_update(self, shared, state, aggregate):
            return shared | {"mine": shared["mine"].at[aggregate["users"]].set(aggregate["sizes"], mode="drop")}, state

    assert np.array_equal(trained(fr.build(Told, tiny), 1).shared["mine"], tiny.train.sizes)


def test_a_fit_with_a_row_for_each_user_serves_the_users_and_is_refused_for_a_newcomer(tiny):
    class Featured(FedMF):
        def fit(self, train):
            return {"p": np.ones((13, 4), np.float32)}

    result = fr.run(Featured, tiny, GENTLE)
    assert len(result.recommend("u03", k=2)) == 2
    with pytest.raises(fr.InputError, match=r"a row for each row of its matrix.*write refit"):
        result.recommend(items=["i01"])


def method(**members):
    return {"method": type("Mine", (FedMF,), members)}


def measuring(name):
    def update(self, params, client):
        client.measures[name] = 1.0
        return FedMF.update(self, params, client)

    return method(update=update)


def rule(finish):
    return {"server.rule": type("Rule", (fr.aggregators.Aggregator,), {"finish": finish})}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *((measuring(name), f"'{name}', which is a column") for name in ("round", "cohort", "loss", "clipped")),
        (measuring("_sum"), "in upload.side"),
        (method(measure=lambda *_: {"seconds": 1}), "'seconds', which is a column"),
        (method(measure_server=lambda *_: {"val_hr@10": 1}), "'val_hr@10', which is a column"),
        (method(update=lambda _, x, c: ({"P": x["p"]}, {"Q": x["Q"]})), r"names \['P'\], but must have \['p'\]"),
        (method(personalise=lambda _, x, c: {"P": x["p"]}), r"names \['P'\], but may have only \['Q', 'p'\]"),
        (method(fit=lambda _, train: {"P": np.zeros(13)}), r"names \['P'\], but may have only \['p'\]"),
        (method(server_update=lambda _, x, s, a: ({"q": x["Q"]}, s)), r"names \['q'\], but must have \['Q'\]"),
        (method(server_update=lambda _, x, s, a: x), "returned a dict, but must return the shared parameters and"),
        (method(server_update=lambda _, x, s, a: (x, {"n": 1})), "server state is .* but must stay"),
        (rule(lambda _, total: {"mean": total["Q"]}), r"Rule's result has the names \['mean'\], but must have \['Q'\]"),
        (
            rule(lambda _, total: total)
            | {"privacy.mechanism": "central-gaussian", "privacy.clip": 1, "privacy.epsilon_total": 8},
            "cannot go with noise on the sum",
        ),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_told_what_was_wanted(tiny, keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.run(data=tiny, config={"method": "fedmf"} | GENTLE | keys)


def test_other_numbers_trace_no_round_again(tiny):
    sim = fr.build("fedmf", tiny, GENTLE)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(fr.Simulator.round, n=1))
    state = trained(sim, 0)
    for other in (sim, fr.build("fedmf", tiny, GENTLE | {"client.lr": 0.1})):
        state, _ = step(other, state, other.hyper)
    chex.assert_tree_all_finite(state)


def test_encode_gets_the_rows_of_a_history_parameter(tiny):
    class Weighted(fr.methods.LightGCN):
        def parameters(self):
            return super().parameters() | {"w": fr.Parameter(jax.nn.initializers.ones, rows="history")}

        def encode(self, params, history, key):
            return params["p"] + history.rows["w"] @ history.rows["Q"]

    result = fr.run(Weighted, tiny, SMALL, rounds=2)
    own = result.sim.private(result.state)
    Q = np.asarray(result.state.shared["Q"])
    w = own["w"][3, : len(tiny.train[3])]
    assert (w != 1).all()
    assert_close(result.sim.scores(result.state, 3)[0], Q @ (own["p"][3] + w @ Q[tiny.train[3]]))


def test_one_check_that_cannot_run_says_so_and_the_other_still_runs(monkeypatch, caplog):
    class Padded(fr.methods.FedMF):
        def update(self, params, client):
            return params, {"Q": params["Q"] * len(params["Q"])}

    monkeypatch.setattr("fedjax_rec.runs.planning.vetting.looking_ahead", lambda config, data: 1 / 0)
    fr.build(Padded, fr.load("synthetic", {"data.clients": 12, "data.items": 400}), SMALL)
    assert "looks ahead: on a few clients it raised ZeroDivisionError" in caplog.text
    assert "depends on padding" in caplog.text


def test_a_loss_of_ones_own_takes_the_place_of_the_samples_loss(tiny):
    class Shrinking(fr.methods.FedMF):
        def update(self, params, client):
            local = client.train(params, {"p": self.optimizer(0.25)}, epochs=2, loss=lambda x: x["p"] @ x["p"])
            return local, {"Q": 0 * params["Q"]}

    sim = fr.build(Shrinking, tiny, SMALL)
    assert_close(sim.private(trained(sim, 1))["p"], sim.private(trained(sim, 0))["p"] / 4)
