"""A model to take away."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command, every_method, suited

import fedjax_rec as fr
from fedjax_rec.config import resolve

NO_EMBEDDINGS = {
    *("fedncf", "fedrecgel"),  # layers
    *("pfedclr", "pfedrec", "gpfedrec", "perfedrec", "feddecomp", "fedrap", "local", "ease"),  # own rows
}


def trained_briefly(method, data, **keys):
    applies = resolve([{"method": method}]).values
    small = {key: x for key, x in (SMALL | {"sequence.window": 6, "participation": 1}).items() if key in applies}
    return fr.run(method, suited(data, method), small | {"rounds": 2} | keys)


def assert_lists_agree(result, user_ids, users, item_ids, items):
    scores = pd.DataFrame(users @ items.T, user_ids, item_ids)
    for user, best in result.recommend(k=10).groupby("user"):
        known = result.data.item_ids[result.data.touched[list(result.data.user_ids).index(user)]]
        theirs = scores.loc[user].drop(known)
        np.testing.assert_allclose(theirs[best["item"]], best["score"], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(theirs.nlargest(10), best["score"], rtol=1e-4, atol=1e-5)


@every_method("calibrated-sam")
def test_the_exported_vectors_give_the_lists_of_recommend(method, tiny, tmp_path):
    result = trained_briefly(method, tiny)
    if method == "content":  # it scores with the features themselves
        with pytest.raises(fr.InputError, match="no trained parameter"):
            fr.export_model(result, tmp_path / "model.npz")
        return
    notes = fr.export_model(result, tmp_path / "model.npz")
    file = np.load(tmp_path / "model.npz")
    if method in NO_EMBEDDINGS:
        assert "has no embeddings" in notes[0] and any(name.startswith("private/") for name in file)
        with pytest.raises(fr.InputError, match="has no embeddings"):
            result.embeddings()
    else:
        assert_lists_agree(result, *(file[name] for name in ("user_ids", "users", "item_ids", "items")))


@pytest.mark.slow
def test_a_linear_score_of_ones_own_has_embeddings_also_on_silos(tiny):
    class Biased(fr.methods.FedMF):
        def parameters(self):
            return super().parameters() | {"b": fr.Parameter(shared=True, rows="all"), "c": fr.Parameter()}

        def score(self, params):
            return super().score(params) + params["b"] + params["c"]

    for keys in ({}, {"data.silos": 3}):
        result = fr.run(Biased, tiny, SMALL | keys, rounds=2)
        users, items = result.embeddings()
        assert users.shape == (13, 6)
        assert_lists_agree(result, users.index, users.to_numpy(), items.index, items.to_numpy())


def test_the_command_writes_exact_ids_and_the_servers_part_has_no_user(frame, tmp_path):
    odd = frame.replace({"user": {"u00": "=1+1", "u01": "007"}, "item": {"i00": 'é, "x"'}})
    result = fr.run("fedmf", odd, SMALL, rounds=1, out=tmp_path / "run")
    for name, more in (("all.parquet", []), ("server.parquet", ["--server-only"]), ("server.npz", ["--server-only"])):
        assert command("export", tmp_path / "run", "--model", tmp_path / name, *more).returncode == 0
    users, items = (x for _, x in pd.read_parquet(tmp_path / "all.parquet").groupby("name", sort=False))
    assert list(users["id"]) == list(result.data.user_ids) and list(items["id"]) == list(result.data.item_ids)
    assert_lists_agree(result, users["id"], np.stack(users["vector"]), items["id"], np.stack(items["vector"]))
    server = np.load(tmp_path / "server.npz")
    assert set(server) == {"item_ids", "server/Q"} and np.array_equal(server["server/Q"], result.state.shared["Q"])
    assert set(pd.read_parquet(tmp_path / "server.parquet")["id"]) == set(result.data.item_ids)
    for words, message in (
        (["--model", tmp_path / "server.npz"], "already exists"),
        (["--model", tmp_path / "model.pkl"], "an .npz or a .parquet file"),
        (["--server-only"], "--model FILE"),
    ):
        done = command("export", tmp_path / "run", *words)
        assert done.returncode == 2 and message in done.stderr
