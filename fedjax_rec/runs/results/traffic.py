"""The bytes that a method sends and keeps."""

import jax
import numpy as np
from rich.filesize import decimal

from fedjax_rec.config.config import Config
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.cohort import cohort_size
from fedjax_rec.engine.interface.parts import Size
from fedjax_rec.engine.plans.storage import Layout

Traffic = dict[str, int | None]
_NAMES = ("upload_per_client", "download_per_client", "upload_per_round", "download_per_round", "private_per_client")


def traffic(config: Config, data: Dataset) -> Traffic:
    """The `bytes` object of a result; all None for a centralised reference.

    Unless they are compressed, whole tables travel, since the choice of rows would show the server a client's history.
    """
    if not config.method.federated:
        return dict.fromkeys(_NAMES)
    layout, history = config.layout(), data.train.sizes.mean()
    private = layout.bytes(False, data.items, history)
    if config.values.get("eval.table") == "local":
        private += layout.bytes(True, data.items)
    up, down = round(upload_bytes(layout, data.items)), _download_bytes(layout, data.items)
    cohort = int(cohort_size(np.float32(config["participation"]), data.users))
    return dict(zip(_NAMES, (up, down, up * cohort, down * cohort, round(private)), strict=True))


def upload_bytes(layout: Layout, items: int) -> float:
    total = indices = 0.0
    for kind in layout.messages.values():
        for leaf in kind.unit:
            size = Size(kind.by_item, kind.count(items, 0), leaf.size, 8 * leaf.dtype.itemsize)
            for transform in layout.transforms:
                size = transform.size(size)
            total, indices = total + size.bytes, max(indices, 4 * size.rows if size.indexed else 0)
    return total + indices


def _download_bytes(layout: Layout, items: int) -> int:
    shared, record = ({name: kind.shapes(items) for name, kind in x.items()} for x in (layout.shared, layout.records))
    received = jax.eval_shape(
        lambda shared, record: layout.method.download(layout.broadcast(shared), record), shared, record
    )
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(received))


def describe_traffic(counts: Traffic) -> str:
    if counts["upload_per_round"] is None:
        return "No traffic: this reference is centralised."
    return (
        "A client uploads {upload_per_client} and downloads {download_per_client} a round "
        "(the cohort, {upload_per_round} and {download_per_round}), and keeps {private_per_client} private."
    ).format(**{name: decimal(count or 0) for name, count in counts.items()})
