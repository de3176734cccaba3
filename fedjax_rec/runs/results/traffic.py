"""What a run's clients send and keep: the bytes, and how the uploads met the clip."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from rich.filesize import decimal

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import QUANTILES, Params, Plan, Size, bytes_of, cohort_size, given_of, nbytes, only, shapes_of

Traffic = dict[str, int | None]
_NAMES = ("upload_per_client", "download_per_client", "upload_per_round", "download_per_round", "private_per_client")


def traffic(config: Config, data: Dataset) -> Traffic:
    """The `bytes` object of a result; all None for a centralised reference.

    Unless they are compressed, whole tables travel, since the choice of rows would show the server a client's history.
    """
    if not config.method.federated:
        return dict.fromkeys(_NAMES)
    plan = config.bind(data)
    private = bytes_of(plan.storage.private, data.items, plan.clients_of(data).train.sizes.mean())
    private += (data.users / plan.clients - 1) * bytes_of(only(["p"], plan.storage.private), data.items)  # in a silo
    if config["eval.table"] == "local":
        private += bytes_of(plan.storage.shared, data.items)
    by_item = 4 * data.items
    up = round(_upload_bytes(plan)) + nbytes(plan.storage.report) + by_item * plan.sampler.needs_counts
    down = _download_bytes(plan, data) + by_item * plan.sampler.has_weights
    cohort = int(cohort_size(np.float32(config["participation"]), plan.clients))
    return dict(zip(_NAMES, (up, down, up * cohort, down * cohort, round(private)), strict=True))


def _upload_bytes(plan: Plan) -> float:
    total = indices = 0.0
    for kind in plan.storage.messages.values():
        for leaf in kind.unit:
            size = Size(kind.by_item, kind.count(plan.items, 0), leaf.size, 8 * leaf.dtype.itemsize)
            for transform in plan.transforms:
                size = transform.size(size)
            total += size.bytes
            indices = max(indices, 4 * size.rows if size.indexed else 0)
    return total + indices


def _download_bytes(plan: Plan, data: Dataset) -> int:
    def download(shared: Params, record: Params, given: Params) -> Params:
        return plan.method.download(replace(plan, given=given).broadcast(shared), record)

    shapes = (shapes_of(kinds, plan.items) for kinds in (plan.storage.shared, plan.storage.records))
    return nbytes(jax.eval_shape(download, *shapes, given_of(plan.reads, data)))


def describe_traffic(counts: Traffic) -> str:
    if counts["upload_per_round"] is None:
        return "No traffic: this reference is centralised."
    return (
        "A client uploads {upload_per_client} and downloads {download_per_client} a round "
        "(the cohort, {upload_per_round} and {download_per_round}), and keeps {private_per_client} private."
    ).format(**{name: decimal(count or 0) for name, count in counts.items()})


def clipping(config: Config, rows: pd.DataFrame) -> dict[str, Any] | None:
    """The share of uploads clipped, and each quantile of their norms as its median over the rounds."""
    if "privacy.clip" not in config.values or "clipped" not in rows:
        return None
    norms = {f"q{q}": rows[f"upload_norm_q{q}"].median() for q in QUANTILES}
    return {
        "norm": config.mechanism.norm,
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
