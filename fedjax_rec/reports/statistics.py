"""Student's t for a mean, paired tests, and numbers as text."""

import numpy as np
import scipy
from numpy.typing import ArrayLike


def mean_and_margin(values: ArrayLike) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval. Each is NaN without enough values."""
    x = np.asarray(values, float)
    if len(x) < 2:
        return float(x[0]) if len(x) else np.nan, np.nan
    return float(x.mean()), float(scipy.special.stdtrit(len(x) - 1, 0.975) * x.std(ddof=1) / np.sqrt(len(x)))


def paired_test(differences: ArrayLike) -> dict[str, float]:
    """The mean difference, its 95% interval, and the two-sided p-value for a true mean of 0."""
    x = np.asarray(differences, float)
    mean, margin = mean_and_margin(x)
    if margin > 0:
        p = 2 * scipy.special.stdtr(len(x) - 1, -abs(mean) * np.sqrt(len(x)) / x.std(ddof=1))
    else:
        p = float(mean == 0) if margin == 0 else np.nan
    return {"n": len(x), "difference": mean, "low": mean - margin, "high": mean + margin, "p": float(p)}


def with_margin(mean: float, margin: float, form: str = ".4f") -> str:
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
    variances = np.array([x.var(ddof=1) / len(x) for x in (ours, theirs)])
    if not variances.any():
        return {"gap": gap, "p": float(gap == 0)}
    freedom = variances.sum() ** 2 / (variances**2 / [len(ours) - 1, len(theirs) - 1]).sum()
    return {"gap": gap, "p": float(2 * scipy.special.stdtr(freedom, -abs(gap) / np.sqrt(variances.sum())))}
