"""Open a data source: `synthetic`, a name, a path or a DataFrame."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.files import read_path
from fedjax_rec.data.frames import table_to_log
from fedjax_rec.data.split import split
from fedjax_rec.data.synthetic import generate
from fedjax_rec.errors import InputError

SYNTHETIC = "synthetic"
DATAFRAME = "<DataFrame>"

# Where each named data set lies under $FEDJAX_REC_DATA.
NAMED = {
    "ml-100k": "ml-100k/u.data",
    "ml-1m": "ml-1m/ratings.dat",
    "ml-1m-order-only": "ml-1m-order-only/ratings.dat.gz",
    "ml-latest-small": "ml-latest-small/ratings.csv",
    "filmtrust": "filmtrust/ratings.txt",
    "lastfm-2k": "lastfm-2k/user_artists.dat",
    "amazon-video": "amazon-video/ratings.dat",
    "amazon-sports": "amazon-sports/Sports_and_Outdoors.txt",
    "gowalla": "gowalla",
}


def open_source(config: Mapping[str, Any], frame: pd.DataFrame | None = None) -> Dataset:
    """Read and split the source that the `data.*` keys describe."""
    source = config["data.source"]
    if frame is not None:
        log = table_to_log(frame, "the DataFrame", "row", config)
    elif source == DATAFRAME:
        raise InputError("This configuration was made from a DataFrame. Pass the data again.")
    elif source == SYNTHETIC:
        log = generate(config["data.clients"], config["data.items"], config["data.seed"])
    elif source in NAMED:
        log = read_path(_named_path(source), config)
    else:
        path = Path(source).expanduser()
        if not os.path.exists(path):
            raise InputError(f"No file {path}. Give a path, or one of: {', '.join([SYNTHETIC, *NAMED])}.")
        log = read_path(path, config)
        source = str(path.absolute())
    keys = {key: value for key, value in config.items() if key.startswith("data.")}
    data = split(log, config["data.min_interactions"], config["data.seed"])
    return replace(data, config=keys | {"data.source": source})


def _named_path(name: str) -> Path:
    folder = os.environ.get("FEDJAX_REC_DATA")
    if not folder or not os.path.exists(Path(folder, NAMED[name])):
        raise InputError(
            f"The data set {name} is read from $FEDJAX_REC_DATA/{NAMED[name]}, and "
            + (f"{folder} does not hold that." if folder else "FEDJAX_REC_DATA is not set.")
            + " Put it there, or give the file's path."
        )
    return Path(folder, NAMED[name])
