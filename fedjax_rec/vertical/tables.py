"""A vertical run's table, its label and its parties' columns: generated, from ML-100K, or the user's."""

import os
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.data import DATAFRAME, SYNTHETIC, File, Text, reading, uniform
from fedjax_rec.data.features.files import GENRES, movielens_columns
from fedjax_rec.data.readers.grids import delimited
from fedjax_rec.data.readers.looks import has_header
from fedjax_rec.data.readers.table import Columns, Table, find_table
from fedjax_rec.data.sources.named import locate
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import Keys, KeyValues

from .keys import OF_FILES, OF_SYNTHETIC, OF_TABLES, by_party


@dataclass(frozen=True)
class PartyTable:
    where: str  # what messages put before an entry of the frame's index
    frame: pd.DataFrame
    label: str
    parties: dict[str, list[str]]  # each one's columns
    holder: str
    categorical: tuple[str, ...] = ()


def keys_of_source(source: str) -> Keys:
    """Which keys a source takes."""
    if source == "ml-100k" or os.path.isdir(source):
        return {}
    return {SYNTHETIC: OF_SYNTHETIC, DATAFRAME: OF_TABLES}.get(source, OF_TABLES | OF_FILES)


def open_table(config: KeyValues, frame: pd.DataFrame | None) -> PartyTable:
    source = config["data.source"]
    if source == SYNTHETIC:
        return _generate(config["data.rows"], config["data.seed"])
    if not keys_of_source(source):
        path = Path(source) if os.path.isdir(source) else locate(source)
        with reading(path):
            return _movielens(
                zipfile.Path(path, "ml-100k/") if path.suffix == ".zip" else path if path.is_dir() else path.parent
            )
    if source == DATAFRAME and frame is None:
        raise InputError("This run was made from a DataFrame. Pass the data again.")
    return _users_table(config, frame)


def _generate(rows: int, seed: int) -> PartyTable:
    """A shop knows who bought what, a bank has four numbers with gaps, and an insurer a region and two numbers."""

    def normal(purpose: int, *index: Any) -> np.ndarray:
        return scipy.special.ndtri(uniform(seed, purpose, *index))

    row = np.arange(rows)
    counts = {"customer_id": 500, "product_id": 300, "region": 12}
    ids = {name: (uniform(seed, i, row) ** 1.5 * count).astype(int) for i, (name, count) in enumerate(counts.items())}
    x = normal(3, np.arange(6)[:, None], row)
    logit = normal(4, ids["customer_id"]) + normal(5, ids["product_id"]) + 0.4 * normal(6, ids["region"])
    logit += 0.7 * x[0] + 0.6 * x[1] * x[2] + 0.4 * x[4]
    x[:4][uniform(seed, 7, np.arange(4)[:, None], row) < 0.05] = np.nan
    numbers = ["income", "debt", "savings", "accounts", "claims", "premium"]
    frame = pd.DataFrame(
        ids | dict(zip(numbers, x, strict=True)) | {"label": uniform(seed, 8, row) < scipy.special.expit(logit)}
    )
    parties = {"shop": ["customer_id", "product_id"], "bank": numbers[:4], "insurer": ["region", *numbers[4:]]}
    return PartyTable("synthetic, row", frame, "label", parties, "shop", ("region",))


def _filled_rows(table: Table, columns: Columns) -> pd.DataFrame:
    frame = table.read(columns).apply(lambda column: column.str.strip())
    return frame[(frame != "").any(axis=1)]


def _movielens(folder: File) -> PartyTable:
    """Whether a rating is 4 or more."""

    def read(name: str) -> pd.DataFrame:
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. A folder must be ML-100K's, with u.data, u.user and u.item.")
        return movielens_columns(folder / name)

    frame, users, items = map(read, ("u.data", "u.user", "u.item"))
    for key, more in (("user_id", users), ("item_id", items.assign(year=items["released"].str[-4:]))):
        frame = frame.join(more.drop_duplicates(key).set_index(key), on=key)
    stars = pd.to_numeric(frame["stars"], errors="coerce")
    parties = {
        "platform": ["user_id", "item_id"],
        "demographics": ["age", "gender", "occupation"],
        "catalogue": ["year", *GENRES],
    }
    return PartyTable(
        f"{folder / 'u.data'}, line",
        frame.assign(stars=(stars >= 4).where(stars.notna())),
        "stars",
        parties,
        "platform",
    )


def _users_table(config: KeyValues, frame: pd.DataFrame | None) -> PartyTable:
    label = config["data.label"]
    parties = by_party(config, "parties")
    name = config["data.source"]
    if frame is None and not os.path.isfile(name):
        raise InputError(f"No file {name}. Give a CSV file, ML-100K's folder, ml-100k or synthetic.")
    if not label or not parties:
        raise InputError("Name the label's column and each party's: --label COLUMN --party NAME=COLUMN,COLUMN ...")
    holder = config["data.label_holder"] or next(iter(parties))
    if holder not in parties:
        raise InputError(f"The holder of the labels, {holder!r}, is no party. {nearest(holder, parties)}")
    columns = [label, *(column for own in parties.values() for column in own)]
    for column, count in Counter(columns).items():
        if count > 1:
            owners = ["the label"] * (column == label) + [party for party, own in parties.items() if column in own]
            raise InputError(f"The column {column!r} is given more than once: to {' and '.join(owners)}.")
    for party in (party for party, own in parties.items() if not own and party != holder):
        raise InputError(f"The party {party!r} has no columns.")

    if frame is None:
        # The header is the row that names the label.
        keys = {"data.separator": config["data.separator"], "data.user_column": label, "data.item_column": label}
        text = Text(Path(name), config["data.encoding"])
        table = find_table(delimited(text, lambda rows: has_header(rows, keys), keys["data.separator"]), keys)
    labels = list(map(str, table.sample.columns if frame is None else frame.columns))
    for column in (*columns, *config["data.categorical"]):
        if labels.count(column) != 1:
            found = "has two columns" if column in labels else "has no column"
            raise InputError(f"{name} {found} {column!r}{', the label' * (column == label)}. {nearest(column, labels)}")
    places = {f"column {column}": labels.index(column) for column in columns}
    chosen = _filled_rows(table, places) if frame is None else frame.iloc[:, list(places.values())]
    where = str(chosen.index.name) if frame is None else "the DataFrame, row"
    return PartyTable(
        where, chosen.set_axis(columns, axis=1), label, parties, holder, tuple(config["data.categorical"])
    )
