"""Which runs with noise have an ε."""

import numpy as np
import pytest
from helpers import SMALL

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
        (NOISY | {"attack.name": "poisonfrs"}, None),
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
