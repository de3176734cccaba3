"""One step from a validated run to one on all the data."""

import pytest
from helpers import SMALL, assert_close, command, parameters

import fedjax_rec as fr


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    out = tmp_path_factory.mktemp("validated")
    return fr.run("fcf", config=SMALL | {"data.clients": 100, "data.items": 300, "eval.patience": 3}, out=out), out


def test_it_is_the_run_on_everything_with_the_best_round_and_the_chosen_values(validated, tmp_path):
    result, folder = validated
    assert result.chosen != {"als.shrink": 1, "als.popularity": 0} and result.best_round < 15
    done = command("retrain", folder, "--out", tmp_path)
    assert done.returncode == 0 and "could not choose" not in done.stdout, done.stderr
    keys = SMALL | {"data.clients": 100, "data.items": 300, "data.split": "none", "rounds": result.best_round}
    by_hand = fr.run("fcf", config=keys | result.chosen)
    for final in (fr.load_run(tmp_path), fr.retrain(result), fr.run(config=tmp_path / "config.toml")):
        assert_close(parameters(final.sim, final.state), parameters(by_hand.sim, by_hand.state))
        assert_close(final.recommend("7")["score"].to_numpy(), by_hand.recommend("7")["score"].to_numpy())
    assert "could not choose als.shrink and als.popularity" in str(fr.run("fcf", config=keys))
    with pytest.raises(fr.InputError, match="on all its data already"):
        fr.retrain(tmp_path)


def test_it_overwrites_nothing(validated):
    with pytest.raises(fr.InputError, match="nothing is ever overwritten"):
        fr.retrain(validated[0], out=validated[1])


@pytest.mark.slow
def test_users_whom_a_time_split_chose_give_no_epsilon(frame):
    keys = SMALL | {"data.split": "time", "data.min_interactions": 3}
    final = fr.retrain(fr.run(data=frame, config=keys, rounds=2))
    assert final.status == "ok" and "a time split chose the users" in final.privacy["statement"]
