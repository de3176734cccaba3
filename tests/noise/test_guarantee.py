"""Which runs with noise have an ε."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import FEATURES, SMALL, rated

import fedjax_rec as fr
from fedjax_rec.config.guarantee import privacy_of
from fedjax_rec.config.resolver import resolve

NOISY = {"method": "fedmf", "privacy.clip": 1, "privacy.epsilon": 1}
BUDGET = {"method": "fcf", "privacy.mechanism": "gaussian", "privacy.clip": 1, "privacy.epsilon_total": 1}


class Fitted(fr.methods.FedMF):
    def fit(self, train):
        return {"p": np.full((train.shape[0], self.config["model.dim"]), train.mean(), np.float32)}


class Vouched(Fitted):
    keeps_guarantee = True


class FittedAgain(Vouched):
    def fit(self, train):
        return super().fit(train)


class Silent(fr.attacks.Targeted):
    """It inherits no word from its built-in parent."""


class Copying(fr.attacks.Attack):
    keeps_guarantee = True


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (NOISY, None),
        (NOISY | {"attack.name": "poisonfrs", "attack.target": "3"}, None),
        (NOISY | {"data.split": "time", "data.validation_from": "5"}, None),
        (NOISY | {"data.split": "time", "data.test_from": "5"}, "everyone's times set where training ends"),
        (NOISY | {"data.min_item_interactions": 2}, "choose which items stay"),
        (NOISY | {"attack.name": "poisonfrs"}, "choose the item that the attack aims at"),
        (NOISY | {"attack.name": "sign-flip", "attack.share": 0}, None),
        (NOISY | {"method": Vouched}, None),
        (NOISY | {"eval.patience": 2}, None),
        (BUDGET, None),
        (NOISY | {"attack.name": "sign-flip"}, "copies of honest histories"),
        (NOISY | {"attack.name": Copying}, "copies of honest histories"),
        (NOISY | {"attack.name": Silent}, "Silent does not set keeps_guarantee"),
        (NOISY | {"method": Fitted}, "Fitted.fit reads everyone's raw data"),
        (NOISY | {"method": FittedAgain}, "FittedAgain.fit reads"),
        (BUDGET | {"als.shrink": "auto"}, "als.shrink=auto chose on the raw validation items"),
        (BUDGET | {"eval.patience": 2}, "eval.patience chose the last round"),
    ],
)
def test_an_epsilon_is_stated_only_where_it_holds(keys, cause):
    config = resolve([keys])
    privacy = privacy_of(config, config.bind(None), most_rounds=3)
    assert (privacy["epsilon_total"] is None) == (cause is not None) and (cause or "ε =") in privacy["statement"]


def test_under_a_budget_no_validation_item_changes_what_a_run_gives(tiny, other_held_out):
    first, second = (fr.run(data=data, config=BUDGET | SMALL | {"eval.every": 1}) for data in (tiny, other_held_out))
    assert first.best_round == 15 and first.chosen == {} and first.privacy["epsilon_total"] == 1
    assert np.array_equal(*(x.sim.scores(x.state, np.arange(13)) for x in (first, second)))
    stopped = fr.run(data=tiny, config=BUDGET | SMALL | {"eval.every": 1}, callback=lambda row: row["round"] == 2)
    assert stopped.privacy["epsilon_total"] is None and "a callback" in stopped.privacy["statement"]


def stated(keys, data):
    config = resolve([dict(data.config), keys]).sized(data)
    return privacy_of(config, config.bind(data), 3, data=data)


def test_a_scale_that_one_user_can_move_voids_it(tiny):
    keys = NOISY | {"server.weights": "equal"}
    data = rated(tiny)
    assert stated(keys, data)["epsilon_total"] == 3
    own = np.isin(data.touched.pairs(), data.train.pairs()[:2])
    wider = replace(data, ratings=np.where(own, 6, data.ratings))
    assert "one user's rating sets the scale" in stated(keys, wider)["statement"]
    assert stated(keys, replace(wider, config={**data.config, "data.rating_range": "1..6"}))["epsilon_total"] == 3

    keys = NOISY | {"method": "fedfm"}
    assert "everyone's 'age' sets" in stated(keys, fr.load(tiny, FEATURES))["statement"]
    assert stated(keys, fr.load(tiny, FEATURES | {"data.user_feature_columns": "group"}))["epsilon_total"] == 3


@pytest.mark.parametrize("method", ["fedmf", "sasrec", "gru4rec", "fpmc"])
def test_under_noise_no_preset_reads_the_histories(tiny, frame, method):
    shorter = fr.load(frame[frame["time"] < 12])
    pair = [replace(rated(x) if method == "fedmf" else x, item_ids=tiny.item_ids) for x in (tiny, shorter)]

    def alike(keys):
        first, second = (resolve([dict(x.config), keys | {"method": method}]).sized(x).values for x in pair)
        return first == second

    assert alike(NOISY) and not alike({})


def test_two_runs_that_differ_in_one_user_do_not_share_their_noise(tiny, frame, other_held_out):
    def noise(data, keys=None):
        sim = fr.build(data=data, config=NOISY | SMALL | {"client.lr": 0} | (keys or {}))
        before = sim.init(jax.random.key(0))
        return np.ravel(sim.round(before, {})[0].shared["Q"] - before.shared["Q"])

    changed = fr.load(frame[(frame["user"] != frame["user"].mode()[0]) | (frame["time"] > 0)])
    assert changed.users == tiny.users and abs(np.corrcoef(noise(tiny), noise(changed))[0, 1]) < 0.3
    assert np.array_equal(noise(tiny), noise(other_held_out))
    stored = {"privacy.noise_from": "seed"}
    assert np.array_equal(noise(tiny, stored), noise(changed, stored))


def test_the_digest_covers_all_that_a_client_trains_on_and_nothing_held_out(tiny):
    data = fr.load(rated(tiny), FEATURES | {"data.feedback": "ratings"})
    trained = np.isin(data.touched.pairs(), data.train.pairs())
    others = [
        replace(data, ratings=data.ratings + trained),
        replace(data, order=0 * data.order),
        replace(data, user_features=data.user_features.of(np.arange(13)[::-1])),
    ]
    assert len({x.training_digest for x in (data, *others)}) == 4
    assert replace(data, ratings=data.ratings + ~trained).training_digest == data.training_digest


def test_the_printed_result_says_when_raw_validation_chose_its_round(tiny):
    assert "Raw validation items chose the round" in str(fr.run(data=tiny, config=NOISY | SMALL, rounds=2))
    assert "Raw validation" not in str(fr.run(data=tiny, config=BUDGET | SMALL | {"eval.every": 1}))
