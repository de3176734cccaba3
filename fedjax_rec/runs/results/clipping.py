"""How a run's uploads met the clip: what a user needs in order to choose one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.engine import QUANTILES
from fedjax_rec.noise.accounting import mechanism_of


def clipping(config: Mapping[str, Any], rows: pd.DataFrame) -> dict[str, Any] | None:
    """The share of uploads clipped, and each quantile of their norms as its median over the rounds."""
    if "privacy.clip" not in config or "clipped" not in rows:
        return None
    norms = {f"q{q}": rows[f"upload_norm_q{q}"].median() for q in QUANTILES}
    return {
        "norm": mechanism_of(config).norm,
        "clip": float(rows["clip"].iloc[-1]) if "clip" in rows else config["privacy.clip"] or None,
        "share_clipped": float(rows["clipped"].mean()),
        "norm_quantiles": {name: float(x) if np.isfinite(x) else None for name, x in norms.items()},
        "outside_guarantee": True,
    }


def describe_clipping(found: Mapping[str, Any]) -> str:
    norms = ", ".join("not finite" if x is None else f"{x:.3g}" for x in found["norm_quantiles"].values())
    clipped = f"{found['share_clipped']:.0%} were clipped to {found['clip']:g}" if found["clip"] else "there is no clip"
    return (
        f"Uploads, measured outside any guarantee: the {', '.join(f'{q}%' for q in QUANTILES)} quantiles of their "
        f"{found['norm']} norms are {norms}, and {clipped}."
    )
