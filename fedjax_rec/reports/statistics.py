"""Confidence intervals, t-tests and Holm's correction. SciPy imports its slow `stats` only when one is asked for."""

import warnings

import numpy as np
import scipy
from numpy.typing import ArrayLike


def mean_and_margin(values: ArrayLike) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval. Each is NaN without enough values."""
    x = np.asarray(values, float)
    if len(x) < 2:
        return float(x[0]) if len(x) else np.nan, np.nan
    standard_error = x.std(ddof=1) / np.sqrt(len(x))
    return float(x.mean()), float(scipy.stats.t.ppf(0.975, len(x) - 1) * standard_error)


def paired_test(differences: ArrayLike) -> dict[str, float]:
    """The mean difference, its 95% interval, and the two-sided p-value for a true mean of 0."""
    x = np.asarray(differences, float)
    mean, margin = mean_and_margin(x)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of small or constant samples
        p = 1 if mean == margin == 0 else scipy.stats.ttest_1samp(x, 0).pvalue
    return {"n": len(x), "difference": mean, "low": mean - margin, "high": mean + margin, "p": float(p)}


def with_margin(mean: float, margin: float = np.nan, form: str = ".4f") -> str:
    """A mean as text, such as `0.6120 ± 0.0040`. A margin that is NaN is left out."""
    if np.isnan(mean):
        return "none"
    return f"{mean:{form}}" + ("" if np.isnan(margin) else f" ± {margin:{form.removeprefix('+')}}")


def holm(p_values: ArrayLike) -> np.ndarray:
    """P-values corrected for their number by Holm's method. A NaN is no test, and stays."""
    p = np.array(p_values, float)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    p[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return p


def gap_test(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """The difference of two independent samples' means, and Welch's two-sided p-value for a true one of 0."""
    gap = float(ours.mean() - theirs.mean()) if len(theirs) else np.nan
    if min(len(ours), len(theirs)) < 2:
        return {"gap": gap, "p": np.nan}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a constant sample
        p = 1 if gap == 0 else scipy.stats.ttest_ind(ours, theirs, equal_var=False).pvalue
    return {"gap": gap, "p": float(p)}
