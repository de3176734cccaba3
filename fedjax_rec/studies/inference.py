"""Infer which items are in a client's history from one upload, and score the inference.

With a dot product, every row of an upload is a multiple of the client's vector: of one sign for the history, and
of the other for negatives. The attack finds that direction, and learns from other clients how to read it.
"""

from collections.abc import Sequence

import numpy as np
import scipy

MEASURES = ("auc", "tpr", "precision")
FALSE_POSITIVE_RATE = 0.01
_PAIRS_TO_LEARN_FROM = 200_000
_NEWTON_STEPS = 12


def upload_features(rows: np.ndarray, counts: Sequence[np.ndarray] = ()) -> np.ndarray:
    """`[items, clues]` from one upload's `[items, dim]` rows, and from any of its tables that are `[items]`."""
    rows = np.nan_to_num(rows.astype(float), posinf=0, neginf=0)
    along = rows @ np.linalg.eigh(rows.T @ rows)[1][:, -1]
    # The direction's sign is unknown. Negatives are the majority, early on the larger sum, and later the smaller rows.
    signs = np.sign([-np.sign(along).sum(), -along.sum(), (along**3).sum()])
    along = _squashed(along)
    length = _squashed(np.linalg.norm(rows, axis=1))
    own = [_squashed(np.nan_to_num(np.asarray(x, float), posinf=0, neginf=0)) for x in counts]
    return np.column_stack([np.outer(along, signs), np.abs(along), length, rows.any(axis=1), *own]).astype(np.float32)


def _squashed(x: np.ndarray) -> np.ndarray:
    """In units of the noise, where most rows hold only that, and with a logarithmic tail."""
    return np.arcsinh(x / max(np.median(np.abs(x)), 1e-4 * np.abs(x).max(), 1e-300))


def attack(features: np.ndarray, history: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    """The mean over clients of each of the `MEASURES`, from the upload, popularity, and both.

    `features` is `[clients, items, clues]`, `history` is `[clients, items]` and true where a client has an item,
    and `counts` is each item's number of users. Each half of the clients is attacked by a rule learnt on the
    other half, and with popularity counted without it.
    """
    results: dict[str, list[tuple[float, ...]]] = {"": [], "_popularity": [], "_both": []}
    for victims, known in (np.s_[0::2, 1::2], np.s_[1::2, 0::2]):
        # The rule is learnt on a client as it will be used: with a count that leaves that client out.
        others = counts - history[victims].sum(axis=0)
        popularity = np.log1p(others - history[known]), np.broadcast_to(np.log1p(others), history[victims].shape)
        upload = features[known], features[victims]
        both = [np.dstack(clues) for clues in zip(upload, popularity, strict=True)]
        scores = (
            upload[1] @ _learn(upload[0], history[known]),
            popularity[1],
            both[1] @ _learn(both[0], history[known]),
        )
        for found, score in zip(results.values(), scores, strict=True):
            found += ((*roc(*pair), precision(*pair)) for pair in zip(score, history[victims], strict=True))
    means = {name: np.mean(found, axis=0) for name, found in results.items()}
    return {f"{kind}{name}": float(mean[i]) for name, mean in means.items() for i, kind in enumerate(MEASURES)}


def _learn(features: np.ndarray, history: np.ndarray) -> np.ndarray:
    """The slopes of a logistic regression. Each client's two classes weigh alike, as they do in its AUC."""
    held = history.mean(axis=1, keepdims=True)
    weights = np.where(history, 1 / held, 1 / (1 - held)).ravel()
    picked = np.random.default_rng(0).choice(len(weights), _PAIRS_TO_LEARN_FROM, p=weights / weights.sum())
    x = np.column_stack([features.reshape(len(weights), -1)[picked], np.ones(len(picked))])
    y = history.ravel()[picked]
    slopes = np.zeros(x.shape[1])
    ridge = 1e-4 * len(x)
    for _ in range(_NEWTON_STEPS):
        p = scipy.special.expit(x @ slopes)
        curvature = (x.T * (p * (1 - p))) @ x + ridge * np.eye(len(slopes))
        slopes -= np.linalg.solve(curvature, x.T @ (p - y) + ridge * slopes)
    return slopes[:-1]


def roc(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The area under the ROC curve, and its height at `FALSE_POSITIVE_RATE`. Ties are broken at random."""
    _, level = np.unique(-scores, return_inverse=True)
    true, false = (_running(level, side) / side.sum() for side in (labels, ~labels))
    return float(np.trapezoid(true, false)), float(np.interp(FALSE_POSITIVE_RATE, false, true))


def precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """The share that is right of as many guesses as the history has items. Ties are broken at random."""
    _, level = np.unique(-scores, return_inverse=True)
    guesses, right = (_running(level, side) for side in (None, labels))
    return float(np.interp(labels.sum(), guesses, right) / labels.sum())


def _running(level: np.ndarray, counted: np.ndarray | None) -> np.ndarray:
    """How many of the `counted` entries, or of all, lie before each level."""
    return np.cumulative_sum(np.bincount(level, counted), include_initial=True)
