"""A seeded latent-factor generator, whose cost is linear in the number of interactions.

A user's chance of item i is Σₖ θₖ φₖᵢ. The item factors are φₖᵢ ∝ popularityᵢ · exp(5 zₖᵢ) with normal z
and Zipf popularity. A user's factors θ put 0.7, 0.2 and 0.1 on three of the 16 tastes.
"""

import numpy as np
import pandas as pd
import scipy

from ..hashing import uniform
from ..split import Log

_SHORTEST = 5
_LONGEST = 500
_TASTES = 16
_USERS_AT_ONCE = 16384
_FACTOR, _POPULARITY, _LENGTH, _MIXTURE, _TASTE, _ITEM = range(6)


def generate(clients: int, items: int, seed: int) -> Log:
    """The log of `clients` users. A user's history does not depend on how many others there are."""
    catalogue = np.arange(items)
    affinity = np.exp(5 * scipy.special.ndtri(uniform(seed, _FACTOR, np.arange(_TASTES)[:, None], catalogue)))
    popularity = (np.argsort(uniform(seed, _POPULARITY, catalogue)) + 10.0) ** -0.8
    factors = popularity * affinity / affinity.sum(axis=0)
    # Taste k owns the stretch from k to k + 1 of one increasing table.
    cumulative = np.cumsum(factors / factors.sum(axis=1, keepdims=True))

    pairs = np.concatenate(
        [
            _histories(np.arange(start, min(start + _USERS_AT_ONCE, clients)), cumulative, items, seed)
            for start in range(0, clients, _USERS_AT_ONCE)
        ]
    )
    return Log(
        pd.Categorical.from_codes(pairs >> 32, np.arange(clients).astype(str)),
        pd.Categorical.from_codes(pairs.astype(np.int32), catalogue.astype(str)),
        notes=("generated; the held-out items are chosen by a seeded hash",),
    )


def history_draws(users: np.ndarray, seed: int) -> np.ndarray:
    """How many items each user draws, a log-normal number. Repeats make the history a little shorter."""
    return np.minimum(_SHORTEST + np.exp(2.6 + scipy.special.ndtri(uniform(seed, _LENGTH, users))), _LONGEST).astype(
        np.int64
    )


def _histories(users: np.ndarray, cumulative: np.ndarray, items: int, seed: int) -> np.ndarray:
    """Distinct pairs, as user·2³² + item."""
    draws = history_draws(users, seed)
    while True:
        owner = np.repeat(users, draws)
        turn = np.arange(len(owner)) - np.repeat(np.cumsum(draws) - draws, draws)
        favourite = np.searchsorted([0.7, 0.9], uniform(seed, _MIXTURE, owner, turn))
        taste = np.floor(uniform(seed, _TASTE, owner, favourite) * _TASTES)
        place = np.searchsorted(cumulative, taste + uniform(seed, _ITEM, owner, turn))
        pairs = np.sort((owner << 32) | (place % items))
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        short = np.bincount((pairs >> 32) - users[0]) < _SHORTEST
        if not short.any():
            return pairs
        draws[short] *= 2
