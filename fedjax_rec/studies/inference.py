"""Infer a client's history, or one of their features, from one upload, and score the inference.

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
FEATURE_MEASURES = ("feature_auc", "feature_accuracy", "feature_accuracy_no_upload")
_FOLDS = 5
_PENALTY = 1.0  # beside a kernel whose mean diagonal is 1


def upload_features(rows: np.ndarray, counts: Sequence[np.ndarray] = ()) -> np.ndarray:
    """`[items, clues]` from one upload's `[items, dim]` rows, and from any of its tables that are `[items]`."""
    rows = _finite(rows)
    along = rows @ np.linalg.eigh(rows.T @ rows)[1][:, -1]
    # The direction's sign is unknown. Negatives are the majority, early on the larger sum, and later the smaller rows.
    signs = np.sign([-np.sign(along).sum(), -along.sum(), (along**3).sum()])
    along = _squashed(along)
    length = _squashed(np.linalg.norm(rows, axis=1))
    own = [_squashed(_finite(x)) for x in counts]
    return np.column_stack([np.outer(along, signs), np.abs(along), length, rows.any(axis=1), *own]).astype(np.float32)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(x, float), posinf=0, neginf=0)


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
            found += map(_measures, score, history[victims])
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


def _guesses(scores: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The ROC curve in counts: the right and the wrong guesses so far, from 0, as a threshold passes each score."""
    _, level = np.unique(-scores, return_inverse=True)
    return [np.cumulative_sum(np.bincount(level, side), include_initial=True) for side in (labels, ~labels)]


def roc_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The area under the ROC curve. A tie counts as half.

    SciPy's `rankdata` gives the same in twice the time, which the clock of a vertical run would count.
    """
    right, wrong = _guesses(scores, labels)
    return float(np.trapezoid(right / right[-1], wrong / wrong[-1]))


def _measures(scores: np.ndarray, labels: np.ndarray) -> tuple[float, ...]:
    """The `MEASURES` of one client's `[items]` scores. Interpolation gives the mean over all ways to break ties.

    `tpr` is the share of the history that is found at `FALSE_POSITIVE_RATE`. `precision` is the share that is right
    of as many guesses as the history has items.
    """
    right, wrong = _guesses(scores, labels)
    positives = labels.sum()
    tpr = np.interp(FALSE_POSITIVE_RATE, wrong / wrong[-1], right) / positives
    precision = np.interp(positives, right + wrong, right) / positives
    return roc_auc(scores, labels), tpr, precision


def guess_feature(blocks: Sequence[np.ndarray], groups: np.ndarray) -> dict[str, float]:
    """Ridge regression on each block of `[clients, clues]` alone, and the best of them. `groups` is `[clients]`.

    The AUC is the mean over the groups of one against the rest. With no upload, the guess is the commonest group.
    """
    labels = groups[:, None] == np.unique(groups)[None]
    fold = np.arange(len(groups)) % _FOLDS
    shares = np.array([labels[fold != i].mean(axis=0) for i in range(_FOLDS)])[fold]
    found = []
    for evidence in (_held_out_evidence(_kernel(block), labels, fold) for block in blocks):
        auc = np.mean(list(map(roc_auc, evidence.T, labels.T)))
        found.append((float(auc), _accuracy(shares + evidence, labels)))
    return dict(zip(FEATURE_MEASURES, (*max(found), _accuracy(shares, labels)), strict=True))


def _kernel(clues: np.ndarray) -> np.ndarray:
    """Each client's clues get length 1 first, since an upload's size says little."""
    clues = _finite(clues)
    clues /= np.maximum(np.linalg.norm(clues, axis=1, keepdims=True), 1e-300)
    clues -= clues.mean(axis=0)
    kernel = clues @ clues.T
    return kernel / max(kernel.diagonal().mean(), 1e-12)


def _held_out_evidence(kernel: np.ndarray, labels: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """`[clients, groups]`: how far the rule of the other folds moves each group's chance from its share."""
    evidence = np.zeros(labels.shape)
    for own in (fold == i for i in range(_FOLDS)):
        known = kernel[~own][:, ~own] + _PENALTY * np.eye((~own).sum())
        evidence[own] = kernel[own][:, ~own] @ np.linalg.solve(known, labels[~own] - labels[~own].mean(axis=0))
    return evidence


def _accuracy(chances: np.ndarray, labels: np.ndarray) -> float:
    return float((chances.argmax(axis=1) == labels.argmax(axis=1)).mean())
