"""The bytes that a method sends and keeps."""

import numpy as np

from fedjax_rec.config.config import Config
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.cohort import cohort_size

Traffic = dict[str, int | None]
_NAMES = ("upload_per_client", "download_per_client", "upload_per_round", "download_per_round", "private_per_client")


def traffic(config: Config, data: Dataset) -> Traffic:
    """The `bytes` object of a result; all None for a centralised reference.

    Whole tables travel, since the choice of rows would show the server a client's history.
    """
    if not config.method.federated:
        return dict.fromkeys(_NAMES)
    layout, history = config.layout(), data.train.sizes.mean()
    shared, private = (round(layout.bytes(side, data.items, history)) for side in (True, False))
    if config.values.get("eval.table") == "local":
        private += shared
    a_round = shared * int(cohort_size(np.float32(config["participation"]), data.users))
    return dict(zip(_NAMES, (shared, shared, a_round, a_round, private), strict=True))


def describe_traffic(counts: Traffic) -> str:
    if counts["upload_per_round"] is None:
        return "No traffic: this reference is centralised."
    return (
        "Bytes: a client uploads {upload_per_client:,} and downloads {download_per_client:,} a round "
        "({upload_per_round:,} each way for the cohort), and keeps {private_per_client:,} private."
    ).format(**counts)
