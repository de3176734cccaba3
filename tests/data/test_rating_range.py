"""No stray rating sets a run's scale, and no feature is lost to rounding."""

import re

import numpy as np
import pandas as pd
import pytest

import fedjax_rec as fr
from fedjax_rec.data.features.table import standardised

RATINGS = {"data.feedback": "ratings"}
STARS = np.resize([1, 2, 3, 3, 4, 4, 4, 5, 5], 400).astype(float)


def table(ratings):
    rows = np.arange(len(ratings))
    return pd.DataFrame({"user": rows // 20, "item": rows % 20, "rating": ratings})


@pytest.mark.parametrize("strays", [[99], [-9], [8], [99, 999, 50], [45, -99]], ids=str)
def test_a_stray_rating_is_named_and_either_advice_works(strays):
    frame = table(np.r_[STARS[:45], strays, STARS[45:]])
    with pytest.raises(fr.InputError, match=f"The rating {strays[0]} of user '2' for item '5' is apart") as refusal:
        fr.load(frame, RATINGS)
    without, with_them = (
        fr.load(frame, RATINGS | {key: x, "data.min_interactions": 3})
        for key, x in re.findall(r"(data\.\w+)=(\S+)", str(refusal.value))
    )
    assert without.rating_range == (1, 5) == (without.ratings.min(), without.ratings.max())
    assert f"dropped {len(strays)} rows with a rating" in str(without.notes)
    assert with_them.rating_range == (min(1, *strays), max(5, *strays)) and set(strays) < set(with_them.ratings)


@pytest.mark.parametrize(
    "ratings",
    [
        np.r_[1, 2, 3, 4, [5] * 396],
        np.r_[1, [4, 5] * 100, 3],
        np.resize([0, 1], 400),
        np.resize([-1, 1, 1, 1], 400),
        np.resize([0, 25, 50, 100], 400),
        np.random.default_rng(0).normal(size=400),
        STARS + 1000,
    ],
)
def test_an_ordinary_scale_is_read_whole(ratings):
    data = fr.load(table(ratings), RATINGS | {"data.split": "none"})
    assert data.rating_range == pytest.approx((ratings.min(), ratings.max())) and data.interactions == len(ratings)


@pytest.mark.parametrize(
    ("ratings", "keys", "message"),
    [
        (STARS + 1e8, RATINGS, "too narrow for float32"),
        (STARS, RATINGS | {"data.rating_range": "5..1"}, r"must be LOWEST\.\.HIGHEST"),
        (STARS, RATINGS | {"data.rating_range": "1-5"}, "Each end of data.rating_range"),
        (STARS, RATINGS | {"data.rating_range": "6..9"}, "No interaction is left"),
        (STARS, {"data.rating_range": "1..5"}, "applies only if data.feedback is ratings"),
    ],
)
def test_a_range_that_cannot_be_used_is_refused(ratings, keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.load(table(ratings), keys)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_feature_is_0_and_a_huge_one_keeps_its_values(dtype):
    training = np.ones(37, bool)
    assert not standardised(np.full((37, 2), 0.1, dtype), training).any()
    vectors = np.random.default_rng(0).normal(size=(37, 3))
    for scale in (1e25, 1e-25, np.finfo(dtype).max / 100):
        found = standardised((scale * vectors).astype(dtype), training)
        np.testing.assert_allclose(found, (vectors - vectors.mean(0)) / vectors.var(0).mean() ** 0.5, atol=1e-5)
