"""A check on forgetting: plant a secret in the leaving party's columns, and look for it in the remaining model.

The party gets one more column: the label plus a secret, which is a random function of the other parties' features.
The column is worth using only once the secret is taken off, so the others learn the secret, in their own weights.
The labels do not depend on it, so a model that never had the party cannot know it.
"""

from dataclasses import replace

import numpy as np

from fedjax_rec.data import VALIDATION
from fedjax_rec.studies.inference import roc

from .features import Samples
from .federation import Federation


def plant(samples: Samples, party: str, seed: int) -> tuple[Samples, np.ndarray]:
    """The samples with the planted column, and each row's secret."""
    rng = np.random.default_rng(seed)
    secret = np.zeros(len(samples.labels))
    for own in (own for name, own in samples.parties.items() if name != party):
        secret += rng.normal(size=own.codes.max(initial=0) + 1)[own.codes].sum(axis=1)
        secret += own.numbers @ rng.normal(size=own.numbers.shape[1]) / np.sqrt(own.numbers.shape[1] or 1)
    secret = (secret - secret.mean()) / (secret.std() or 1)
    column = samples.labels - 0.5 + secret + 0.5 * rng.normal(size=len(secret))
    own = samples.parties[party]
    planted = replace(own, numbers=np.column_stack([own.numbers, column]).astype(np.float32))
    return replace(samples, parties=samples.parties | {party: planted}), secret[samples.subsets == VALIDATION]


def logits(federation: Federation, without: str) -> np.ndarray:
    """The scores of the validation rows, with one party's output left out."""
    others = tuple(name for name in federation.parties if name != without)
    return federation.trainer.logits(federation.training.last.best, others, VALIDATION)


def knowledge(scores: np.ndarray, reference: np.ndarray, secret: np.ndarray) -> float:
    """The AUC with which the secret's sign is read from a model's scores; 0.5 is chance.

    `reference` has the scores of a model that never had the party. What they explain is taken off first.
    """
    if not np.isfinite(scores).all():
        return np.nan
    return roc(np.polyval(np.polyfit(reference, scores, 1), reference) - scores, secret > 0)[0]
