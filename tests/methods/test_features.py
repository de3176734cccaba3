"""Methods that read features, against NumPy twins with dense matrices; and what features may and may not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import FEATURES, ITEMS, SMALL, assert_close, parameters, small, trained
from scipy.special import expit
from twin import Optimizer
from twin_draws import Draws

import fedjax_rec as fr
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.rounds.state import round_streams

NEW_ITEMS = {"data.split": "new-items", "data.min_interactions": 3} | FEATURES
WHOLE = {"participation": 1.0, "client.batch_size": 0, "client.loss": "bce", "client.negative_weight": 1.0}


@pytest.fixture(scope="module")
def data(frame):
    return fr.load(frame, NEW_ITEMS)


def pooling(encoded):
    """The dense matrix that takes a table of features to rows."""
    listed = encoded.sparse.toarray()
    numbers = encoded.numbers / np.sqrt(encoded.numbers.shape[1])
    return np.hstack([listed, numbers]) / np.sqrt(listed.sum(axis=1, keepdims=True) + 1)


def samples(sim, state, user, data):
    """Uniform draws that avoid the new items, as each item's share of the samples and its label."""
    drawn = Draws(state, data, sim.plan.config, user, hidden=np.flatnonzero(data.new_items)).items
    return np.bincount(drawn, minlength=data.items) / len(drawn), np.isin(np.arange(data.items), data.train[user])


def as_numpy(sim, state):
    return jax.tree.map(lambda x: np.array(x, float), parameters(sim, state))


def test_fedfm_matches_its_twin(data):
    keys = small("fedfm") | WHOLE | {"client.lr": 0.7}
    sim = fr.build(data=data, config=keys)
    config = sim.plan.config
    state = sim.init(jax.random.key(1))
    x = as_numpy(sim, state)
    X, Y = pooling(data.encoded_items), pooling(data.encoded_users)
    server = {name: Optimizer("adamw", config["server.lr"], config["server.weight_decay"]) for name in "QFU"}
    for round in range(2):
        sums = {name: 0 for name in "QFU"}
        for user in range(data.users):
            shares, labels = samples(sim, state, user, data)
            stream = Stream(*round_streams(state.seed, round).named).named("own rows").fold(user)
            kept = np.asarray(stream.uniform(jnp.arange(data.items)) >= 0.5)[:, None]
            start = rows = kept * x["Q"] + X @ x["F"]
            first = u = Y[user] @ x["U"]
            p = x["p"][user]
            for _ in range(2):
                slopes = 0.7 * shares * (expit(rows @ (p + u)) - labels)
                of_p = slopes @ rows + 0.7 * config["private.weight_decay"] * p
                rows, p, u = rows - np.outer(slopes, p + u), p - config["private.lr_scale"] * of_p, u - slopes @ rows
            x["p"][user] = p
            changes = {"Q": kept * (rows - start), "F": X.T @ (rows - start), "U": np.outer(Y[user], u - first)}
            sums = {name: sums[name] + changes[name] for name in sums}
        x |= {name: server[name].step(x[name], -total / data.users) for name, total in sums.items()}
        state, _ = sim.round(state, {})

    assert_close(as_numpy(sim, state), x, 3e-4)
    rows = x["Q"] * ~data.new_items[:, None] + X @ x["F"]
    assert_close(sim.scores(state, np.arange(data.users)), (x["p"] + Y @ x["U"]) @ rows.T, 5e-4)


@pytest.mark.slow
def test_ifedrec_matches_a_twin_that_steps_on_the_whole_table(data):
    sim = fr.build(data=data, config=small("ifedrec") | WHOLE)
    config = sim.plan.config
    state = sim.init(jax.random.key(1))
    x = as_numpy(sim, state)
    X, known = pooling(data.encoded_items), ~data.new_items[:, None]
    server = {name: Optimizer("adam", 0.005) for name in "Wb"}
    rate = config["client.lr"]
    for _ in range(2):
        G = np.tanh(X @ x["W"] + x["b"])
        tables = []
        for user in range(data.users):
            shares, labels = samples(sim, state, user, data)
            Q, p = x["Q"], x["p"][user]
            for _ in range(2):
                slopes = shares * (expit(Q @ p[:-1] + p[-1]) - labels)
                p = p - rate * np.append(slopes @ Q, slopes.sum())
                slopes = shares * (expit(Q @ p[:-1] + p[-1]) - labels)
                Q = Q - rate * 0.5 * data.items * (np.outer(slopes, p[:-1]) + 2 * 0.4 * (Q - G) / Q.size)
            x["p"][user] = p
            tables.append(Q)
        x["Q"] = np.mean(tables, axis=0)
        slopes = 2 * known * (G - x["Q"]) * (1 - G**2) / (known.sum() * G.shape[1])
        x |= {"W": server["W"].step(x["W"], X.T @ slopes), "b": server["b"].step(x["b"], slopes.sum(axis=0))}
        state, _ = sim.round(state, {})

    assert_close(as_numpy(sim, state), x, 3e-4)
    rows = np.where(known, x["Q"], np.tanh(X @ x["W"] + x["b"]))
    assert_close(sim.scores(state, np.arange(data.users)), x["p"][:, :-1] @ rows.T + x["p"][:, -1:], 5e-4)


@pytest.mark.parametrize("method", ["fedfm", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ifedrec", "fedmf"))])
def test_a_new_items_interactions_and_features_never_reach_training(frame, data, method):
    new = data.item_ids[data.new_items]
    others = pd.DataFrame([(user, item, 99) for user in data.user_ids[:5] for item in new], columns=frame.columns)
    items = ITEMS.copy()
    items.loc[items["item"].isin(new), ["tags", "year"]] = "unheard of|t1", 1e6
    changed = fr.load(pd.concat([frame[~frame["item"].isin(new)], others]), NEW_ITEMS | {"data.item_features": items})
    assert changed.fingerprint != data.fingerprint
    first, second = (trained(fr.build(data=x, config=small(method)), 3) for x in (data, changed))
    warm = ~data.new_items
    for name, x in first.shared.items():  # under ifedrec a new item's unused row follows its features
        assert np.array_equal(*((y[warm] if name == "Q" else y) for y in map(np.asarray, (x, second.shared[name]))))
    assert jax.tree.all(jax.tree.map(np.array_equal, first.clients, second.clients))


class ByTags(fr.methods.FedMF):
    """Features in `score` and in `encode`, by plain autodiff."""

    task = fr.tasks.Star

    def parameters(self):
        def table(role):
            return fr.Parameter(jax.nn.initializers.normal(0.3), (self.config[f"{role}_features"], 4), shared=True)

        given = {"x": fr.Parameter(given="item_features"), "y": fr.Parameter(given="user_features")}
        return super().parameters() | given | {"F": table("item"), "U": table("user")}

    def encode(self, params, history, key):
        return params["p"] + params["y"] @ params["U"] + (history.rows["x"] @ params["F"]).sum(axis=0) / 10

    def score(self, params):
        return (params["Q"] + params["x"] @ params["F"]) @ params["p"]


@pytest.mark.slow
def test_a_users_method_has_the_features_in_training_scores_and_lists_and_pays_nothing_for_them(tiny, tmp_path):
    result = fr.run(ByTags, tiny, SMALL | FEATURES | {"server.lr": 1, "client.lr": 0.3}, rounds=2, out=tmp_path)
    data, x = result.data, parameters(result.sim, result.state)
    X, Y = (np.hstack([e.sparse.toarray(), e.numbers]) for e in (data.encoded_items, data.encoded_users))
    queries = x["p"] + Y @ x["U"] + data.train.matrix(30) @ X @ x["F"] / 10
    assert_close(result.sim.scores(result.state, np.arange(13)), queries @ (x["Q"] + X @ x["F"]).T, 1e-4)

    seen = result.sim.inspect(result.state, 3)
    assert_close(seen.params["x"].dense(), X[seen.client.ids])
    assert_close(seen.params["y"].dense(), Y[3])
    assert np.abs(seen.upload["F"]).max() > 0 and set(result.state.shared) == {"Q", "F", "U"}
    assert result.bytes["download_per_client"] == result.bytes["upload_per_client"] == 16 * (30 + 8 + 4)
    assert any("can give them away" in note for note in result.notes())
    assert fr.load_run(tmp_path, method=ByTags).recommend("u03").equals(result.recommend("u03"))


@pytest.mark.slow
def test_an_item_with_features_and_no_interaction_is_recommended_as_its_twin_among_the_new(frame, data):
    new = data.item_ids[data.new_items][0]
    items = pd.concat([ITEMS, ITEMS[ITEMS["item"] == new].assign(item="unsold")])
    result = fr.run(data=frame, config=small("fedfm") | NEW_ITEMS | {"data.item_features": items}, rounds=2)
    assert result.data.fingerprint == data.fingerprint
    user = next(user for user, rows in frame.groupby("user") if new not in set(rows["item"]) and user in data.user_ids)
    for found in (result.recommend(user, 40), result.recommend(items=data.item_ids[~data.new_items][:2], k=40)):
        scores = found.set_index("item")["score"]
        assert scores["unsold"] == pytest.approx(scores[new]) and np.isfinite(scores).all()
    assert (result.recommend(k=31)["item"] == "unsold").sum() == data.users


def test_a_folder_refuses_other_features(tiny, tmp_path):
    ITEMS.to_csv(file := tmp_path / "items.csv", index=False)
    keys = small("fedfm") | {"data.item_features": file, "eval.every": 1}
    fr.run(data=tiny, config=keys, rounds=1, out=tmp_path / "run")
    ITEMS.assign(year=ITEMS["year"][::-1].to_numpy()).to_csv(file, index=False)
    with pytest.raises(fr.InputError, match=r"not the run in .* item_features"):
        fr.run(data=tiny, config=keys, rounds=2, out=tmp_path / "run", resume=True)
    file.unlink()
    assert len(fr.run(out=tmp_path / "run", resume=True, rounds=2).history) == 2


@pytest.mark.parametrize("method", ["fedfm", "ifedrec", "content"])
def test_a_method_that_needs_features_names_their_key(tiny, method):
    for data in (tiny, "synthetic"):
        with pytest.raises(fr.InputError, match=r"data\.item_features"):
            fr.run(method, data)


def test_memory_follows_the_features_that_are_present(tiny):
    lists = {f"i{i:02}": list(range(5000)) if i == 0 else [i] for i in range(30)}
    sim = fr.build("fedfm", tiny, {"data.item_features": lists})
    assert sum(x.nbytes for x in jax.tree.leaves(sim.given)) < 13 * 5029
