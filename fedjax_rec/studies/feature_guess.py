"""Guess a user's feature from their upload, with a rule that is learnt on other clients."""

from collections.abc import Sequence

import numpy as np

from .inference import roc

MEASURES = ("feature_auc", "feature_accuracy", "feature_accuracy_no_upload")
_FOLDS = 5
_PENALTY = 1.0  # beside a kernel whose mean diagonal is 1


def guess_feature(blocks: Sequence[np.ndarray], groups: np.ndarray) -> dict[str, float]:
    """Ridge regression on each block of `[clients, clues]` alone, and the best of them. `groups` is `[clients]`.

    The AUC is the mean over the groups of one against the rest. With no upload, the guess is the commonest group.
    """
    labels = groups[:, None] == np.unique(groups)[None]
    fold = np.arange(len(groups)) % _FOLDS
    shares = np.array([labels[fold != i].mean(axis=0) for i in range(_FOLDS)])[fold]
    found = []
    for evidence in (_held_out_evidence(_kernel(block), labels, fold) for block in blocks):
        auc = np.mean([roc(*pair)[0] for pair in zip(evidence.T, labels.T, strict=True)])
        found.append((float(auc), _accuracy(shares + evidence, labels)))
    return dict(zip(MEASURES, (*max(found), _accuracy(shares, labels)), strict=True))


def _kernel(clues: np.ndarray) -> np.ndarray:
    """Each client's clues get length 1 first, since an upload's size says little."""
    clues = np.nan_to_num(clues.astype(float), posinf=0, neginf=0)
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
