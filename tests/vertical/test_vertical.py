import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import assert_close, command, settings

import fedjax_rec as fr
from fedjax_rec.data.split import TRAIN
from fedjax_rec.storage import checkpoints
from fedjax_rec.vertical import comparison
from fedjax_rec.vertical.calls import prepare
from fedjax_rec.vertical.federation import trained
from fedjax_rec.vertical.keys import NEVER, gather
from fedjax_rec.vertical.trainer import Trainer

PARTIES = {"shop": ["user_id", "price"], "[bank]": ["income", "job"], "$post$": ["zone"]}
KEYS = {"data.label": "bought", "parties": PARTIES, "data.categorical": "zone"}
KEYS |= {"batch_size": 32, "epochs": 6, "eval.per_epoch": 2, "model.width": 8, "sgd.lr": 0.05, "hybrid.switch": 70}
JOINS = {"joins": {"[bank]": 1.3, "$post$": 2.6}}


def table(seed=0, rows=1000):
    rng = np.random.default_rng(seed)
    user, zone, job = (rng.integers(count, size=rows) for count in (20, 5, 3))
    price, income = rng.normal(size=(2, rows)).round(3)
    bought = user % 3 - 1 + price + income + zone % 2 + rng.normal(size=rows) > 0.5
    columns = {"user_id": user, "price": price, "income": np.where(rng.random(rows) < 0.1, np.nan, income)}
    return pd.DataFrame(columns | {"job": np.array(["a", "b", ""])[job], "zone": zone, "bought": bought})


def bits(federation):
    return jax.tree.map(lambda x: x.tobytes(), federation.weights)


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_split_training_has_the_gradient_of_one_joint_network():
    trainer = prepare(gather(table(), KEYS, {}), table())
    weights, rows = trainer.start("sgd").weights, trainer.rows[TRAIN]

    def joint(weights):
        """The parties' hidden layers side by side, under one matrix."""
        own, top, hidden = weights["parties"]["params"], weights["top"]["params"], []
        for slot in range(3):
            one_hot = jax.nn.one_hot(rows.codes[:, slot], trainer.network.slots.categories).sum(axis=1).at[:, 0].set(0)
            kernel = jnp.vstack([own["categories"]["embedding"][slot], own["numbers"]["kernel"][slot]])
            hidden.append(jnp.hstack([one_hot, rows.numbers[:, slot]]) @ kernel + own["numbers"]["bias"][slot, None])
        x = jax.nn.relu(jax.nn.relu(jnp.hstack(hidden)) @ jnp.vstack(own["output"]["kernel"]) + top["bias"][None])
        x = jax.nn.relu(x @ top["hidden"]["kernel"] + top["hidden"]["bias"][None]) @ top["output"]["kernel"]
        return optax.sigmoid_binary_cross_entropy(x[:, 0] + top["output"]["bias"], rows.labels).mean()

    split = jax.jit(trainer.network.gradient)(weights, rows, np.ones(3, bool))
    assert_close(split, jax.jit(jax.grad(joint))(weights), 1e-6)
    assert min(np.abs(leaf).max() for leaf in jax.tree.leaves(split)) > 1e-4


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "hybrid"])
def test_rollback_is_to_the_bit_a_run_that_never_had_the_party(optimizer):
    keys = KEYS | JOINS | {"optimizer": optimizer}
    never = fr.vertical.train(table(), keys | {"joins": JOINS["joins"] | {"[bank]": "never"}})
    other = table().assign(income=table(1)["income"] * 1e6, job=table(1)["job"])
    runs = [fr.vertical.train(data, keys) for data in (table(), other)]
    assert bits(runs[0])["top"] != bits(runs[1])["top"] and runs[0].auc["validation"] > never.auc["validation"] > 0.7
    for run in runs:
        rolled, scratch, warm = (fr.vertical.erase(run, "[bank]", way) for way in ("rollback", "scratch", "warm"))
        assert bits(rolled) == bits(scratch) == bits(never) != bits(warm) and rolled.history.equals(never.history)
        assert (rolled.exact, warm.exact, warm.parties) == (True, False, ("shop", "$post$")) and "APPROX" in repr(warm)


@pytest.mark.slow
def test_the_bits_do_not_depend_on_use_all_cores():
    program = """
import sys, jax, fedjax_rec as fr
if sys.argv[1:]:
    fr.use_all_cores()
weights = fr.vertical.train(config={"data.rows": 3000, "epochs": 2}).weights
print([x.tobytes().hex() for x in jax.tree.leaves(weights)])
"""
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    plain, flagged = (
        subprocess.check_output([sys.executable, "-c", program, *words], env=environment) for words in ([], ["all"])
    )
    assert plain == flagged


def test_rollback_is_exact_when_the_party_joined_after_training_had_stalled():
    keys = KEYS | {"epochs": 60, "patience": 1}
    never = fr.vertical.train(table(), keys | {"joins.[bank]": "never"})
    late = fr.vertical.train(table(), keys | {"joins.[bank]": 50})
    assert never.history["epoch"].max() < 50 < late.history["epoch"].max()
    assert bits(fr.vertical.erase(late, "[bank]")) == bits(never)


def test_a_party_that_left_is_not_used_but_must_still_be_erased():
    left = fr.vertical.train(table(), KEYS | {"joins.[bank]": 1, "leaves.[bank]": 3})
    never = fr.vertical.train(table(), KEYS | {"joins.[bank]": "never"})
    assert left.parties == never.parties and bits(left) != bits(never) == bits(fr.vertical.erase(left, "[bank]"))


@pytest.fixture
def saved(tmp_path):
    table().to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    return fr.vertical.train(tmp_path / "t.csv", KEYS | JOINS | {"optimizer": "hybrid"}, out=tmp_path / "run")


def stored(run):
    return [checkpoints.load(path) for path in sorted(run.glob("generation-*/*"))]


def test_parties_are_erased_in_turn_from_a_folder_whose_data_has_lost_their_columns(saved, tmp_path):
    run, keys = tmp_path / "run", KEYS | {"optimizer": "hybrid"}
    assert bits(fr.vertical.load_run(run)) == bits(saved) == bits(fr.vertical.train(table(), keys | JOINS))
    assert [facts["influenced_by"] for _, facts in stored(run)] == [list(PARTIES)[:n] for n in range(4)]

    table().drop(columns=["income", "job"]).to_csv(tmp_path / "t.csv")
    assert bits(fr.vertical.erase(run, "[bank]")) == bits(fr.vertical.erase(saved, "[bank]"))
    for arrays, facts in stored(run):
        assert "[bank]" not in facts["influenced_by"] and not any(name.endswith("slot-1") for name in arrays)
    assert "income" not in (run / "config.toml").read_text() and len(stored(run)) == 3

    done = command("unlearn", "--out", run, "--erase", "$post$")
    assert done.returncode == 0 and "Erased: [bank], $post$" in done.stdout, done.stderr
    alone = fr.vertical.train(table(), keys | {"joins": dict.fromkeys(JOINS["joins"], "never")})
    assert bits(fr.vertical.load_run(run)) == bits(alone) and json.loads((run / "summary.json").read_text())["exact"]


def test_warm_removes_what_the_party_influenced_and_says_that_the_model_remembers(saved, tmp_path):
    fr.vertical.erase(tmp_path / "run", "[bank]", "warm", "adam")
    *earlier, (arrays, _) = stored(tmp_path / "run")
    assert [facts["influenced_by"] for _, facts in earlier] == [[], ["shop"]]
    assert not any(name.endswith("slot-1") for name in arrays) and not fr.vertical.load_run(tmp_path / "run").exact


def test_a_mistake_or_a_full_disk_leaves_the_folder_as_it_was(saved, tmp_path, monkeypatch):
    before, save = files(run := tmp_path / "run"), checkpoints.save

    def full(path, *content):
        if path.name == "model":
            raise OSError(28, "No space left on device")
        save(path, *content)

    monkeypatch.setattr(checkpoints, "save", full)
    mistakes = {
        "Did you mean '[bank]'": ("bank",),
        "holds the labels": ("shop",),
        "Unknown strategy": ("[bank]", "cold"),
        "not the data of": ("[bank]", "rollback", None, table(1)),
        "No space left": ("[bank]",),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(fr.InputError, match=re.escape(message)):
            fr.vertical.erase(run, *arguments)
        assert files(run) == before


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({}, {"parties": PARTIES | {"more": ["price"]}}, "'price' is given more than once: to shop and more"),
        ({}, {"parties": PARTIES | {"more": ["bought"]}}, "to the label and more"),
        ({}, {"data.label": "buy"}, "has no column 'buy', the label"),
        ({}, {"data.label": ""}, "--label COLUMN"),
        ({}, {"joins.bank": 1}, "Unknown party 'bank'"),
        ({}, {"joins.shop": 1}, "holds the labels"),
        ({}, {"joins.[bank]": 3, "leaves.[bank]": 2}, "must join before it leaves"),
        ({}, {"data.rows": 500}, "does not apply"),
        ({"bought": None}, {}, "line 5: the label is missing"),
        ({"bought": "maybe"}, {}, "must have two values, not 3"),
        ({"price": "cheap"}, {}, "line 5: 'price' is 'cheap', in a column of numbers"),
    ],
)
def test_bad_input_gets_its_cause_and_makes_no_folder(tmp_path, change, keys, message):
    frame = table().astype(object)
    frame.loc[3, list(change)] = list(change.values())
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(fr.InputError, match=re.escape(message)):
        fr.vertical.train(tmp_path / "t.csv", KEYS | keys, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_command_compares_the_strategies(tmp_path):
    table(rows=3000).to_csv(tmp_path / "t.csv", index=False)
    parties = [word for name, own in PARTIES.items() for word in ("--party", f"{name}={','.join(own)}")]
    keys = settings({"batch_size": 64, "epochs": 4, "eval.per_epoch": 4, "model.width": 8})
    done = command(
        "unlearn", "--data", tmp_path / "t.csv", "--label", "bought", *parties, *keys, "--out", tmp_path / "run"
    )
    assert done.returncode == 0 and "Erasing $post$" in done.stdout, done.stderr
    found = pd.read_csv(tmp_path / "run" / "unlearn.csv").set_index(["optimizer", "strategy", "joined"]).sort_index()
    assert len(found) == 27 and found["exact"].tolist() == [strategy != "warm" for _, strategy, _ in found.index]
    scratch, rollback = (found.loc["sgd", strategy] for strategy in ("scratch", "rollback"))
    assert set(scratch["speedup"]) == {1} and set(rollback["auc"]) == set(scratch["auc"])
    assert rollback["epochs"].tolist() == pytest.approx(scratch["epochs"] * (1 - scratch.index), abs=0.03)

    secrets = pd.read_csv(tmp_path / "run" / "forgetting.csv").set_index(["optimizer", "strategy"]).loc["sgd"]
    assert secrets.loc["rollback", "secret_auc"] == secrets.loc["rollback", "never_had_auc"]
    assert (tmp_path / "run" / "unlearn.png").exists() and fr.vertical.load_run(tmp_path / "run").erased == ("$post$",)


def test_ml_100k_has_three_parties(real_data):
    trainer = prepare({"data.source": str(real_data / "ml-100k")}, None)
    shapes = {name: (own.codes.shape[1], own.numbers.shape[1]) for name, own in trainer.samples.parties.items()}
    assert shapes == {"platform": (2, 0), "demographics": (2, 1), "catalogue": (0, 21)}
    assert trainer.samples.labels.sum() == 55_375


def test_the_check_on_forgetting_finds_the_secret_in_a_model_that_only_dropped_the_party():
    base = prepare(gather(table(rows=4000), KEYS, {}), table(rows=4000))
    samples, secret = comparison.plant(base.samples, "[bank]", 0)
    planted, never, reference = (
        trained(Trainer(base.config | keys, samples, base.network.slots))
        for keys in ({}, {"joins.[bank]": NEVER}, {"joins.[bank]": NEVER, "seed": 1})
    )
    dropped, unknowing, reference = (comparison.logits(model, "[bank]") for model in (planted, never, reference))
    assert comparison.knowledge(dropped, reference, secret) > 0.8
    assert comparison.knowledge(unknowing, reference, secret) == pytest.approx(0.5, abs=0.15)
