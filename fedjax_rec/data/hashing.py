"""Counter-based random numbers on the host: the same on every machine and NumPy version."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def mix(*words: ArrayLike) -> np.ndarray:
    """Hash integers, broadcast together, to uint64 with SplitMix64's finaliser."""
    x = np.zeros(1, np.uint64)
    for word in words:
        x = x + np.asarray(word).astype(np.uint64)
        x += 0x9E3779B97F4A7C15
        x ^= x >> 30
        x *= 0xBF58476D1CE4E5B9
        x ^= x >> 27
        x *= 0x94D049BB133111EB
        x ^= x >> 31
    return x


def uniform(*words: ArrayLike) -> np.ndarray:
    """Uniform numbers strictly between 0 and 1, one for each combination of the words."""
    return ((mix(*words) >> 12).astype(np.int64) + 0.5) * 2.0**-52


def hash_ids(ids: np.ndarray) -> np.ndarray:
    """A uint64 for each text id, which depends on that id alone."""
    return pd.util.hash_array(ids, categorize=False)
