import numpy as np
import pytest
from helpers import ITEMS, assert_close, user_scores

import fedjax_rec as fr


def test_popularity_as_a_method_is_the_baseline_of_every_result(tiny):
    result = fr.run("popularity", tiny, rounds=3)
    assert result.test == result.baselines["popularity"]
    assert_close(result.state.shared["scores"], np.bincount(tiny.train.items, minlength=tiny.items) / tiny.users)
    assert set(result.bytes.values()) == {None} and "centralised" in result.privacy["statement"]


@pytest.mark.parametrize(("clients", "items"), [(15, 40), (40, 20)])
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(clients, items):
    result = fr.run("ease", config={"data.clients": clients, "data.items": items, "ease.l2": 3})
    data = result.data
    assert (data.users < data.items) == (clients < items)
    X = data.train.matrix(data.items).toarray().astype(float)
    expected = np.zeros_like(X)
    for item in range(data.items):
        others = np.delete(X, item, axis=1)
        expected[:, item] = others @ np.linalg.solve(
            others.T @ others + 3 * np.eye(data.items - 1), others.T @ X[:, item]
        )
    assert_close(np.stack([user_scores(result.sim, result.state, user) for user in range(data.users)]), expected, 1e-4)


def test_content_is_the_cosine_of_tf_idf_vectors(tiny):
    result = fr.run("content", tiny, {"data.item_features": ITEMS[["item", "tags"]]})
    X = ITEMS["tags"].str.get_dummies("|").reindex(range(30), fill_value=0).to_numpy(float)
    X = X * (np.log(30 / X.sum(axis=0)) + 1)
    X /= np.maximum(np.linalg.norm(X, axis=1, keepdims=True), 1e-9)
    profiles = tiny.train.matrix(30) @ X
    expected = profiles @ X.T / np.linalg.norm(profiles, axis=1, keepdims=True)
    assert not tiny.new_items.any()
    assert_close(result.sim.scores(result.state, np.arange(13)), expected)
