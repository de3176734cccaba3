"""From a table to a log of text ids and times, with notes on dropped rows and on suspicious ids."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import compress

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..notes import CHECK, PLAIN, Dropped, Note
from ..split import Log
from . import looks, values
from .columns import DATE_PARTS, read_columns
from .looks import IDS
from .table import Table

_SPACES = " \t\n\xa0\u2007\u202f\u3000\ufeff"  # round an id. A quoted carriage return is part of one
_LARGEST_RATING = 1e9
_NO_ID = r"#?n/?a|<na>|nan|null|none|nil|\\n|\?|-|unknown|undefined"


def read_table(table: Table, config: KeyValues, first: int = 0) -> Log:
    """Read a table as a log, without the rows that are no interactions. Columns before `first` number the rows."""
    frame, labels, notes = read_columns(table, config, first)
    frame = _with_ids(frame)

    def among(role: str, ids: list[str]) -> np.ndarray:
        """`Series.isin` would first build a hash table of all the ids."""
        return frame[role].cat.categories.isin(ids)[frame[role].cat.codes]

    def without(marked: np.ndarray, reason: str, kind: str = CHECK) -> pd.DataFrame:
        if not marked.any():
            return frame
        notes.append(Dropped(f"dropped {marked.sum():,} {reason}", kind))
        return _with_ids(frame[~marked])

    frame = without(among("user", [""]) & among("item", [""]), "empty rows", PLAIN)
    missing = [] if table.has_gaps else values.missing_words(config)
    for role in IDS:
        frame = without(among(role, ["", *missing]), f"rows with no {role}")
    frame = without(among("user", [labels["user"]]) & among("item", [labels["item"]]), "repeats of the header", PLAIN)
    if frame.empty:
        raise InputError(f"{table.name} has no rows of data, with both a user and an item.")
    if "label" in frame:
        zeros = _zeros(frame["label"], named=bool(config.get("data.label_column")))
        frame = without(zeros, "rows labelled 0. data.label_column=none keeps them")
    if "rating" in frame:
        frame = without(_unrated(frame["rating"], missing), "rows with no rating")
    if "data.min_rating" in config:
        low = values.numbers(frame["rating"]) < config["data.min_rating"]
        frame = without(low, f"rows with a rating below {config['data.min_rating']:g}", PLAIN)

    times, unit, of_times = _times(frame, config)
    subsets = _subsets(frame["split"]) if "split" in frame else None
    return Log(
        frame["user"].array,
        frame["item"].array,
        times,
        (*table.notes, *notes, *of_times),
        subsets,
        one_clock=table.one_clock,
        time_unit=unit,
        ratings=_ratings(frame["rating"]) if config["data.feedback"] == "ratings" else None,
        labels=labels,
        silos=_silos(frame) if "silo" in frame else None,
    )


def _silos(frame: pd.DataFrame) -> pd.DataFrame:
    silos = text_ids(frame["silo"])
    values.refuse_first(frame["silo"], np.asarray(silos == ""), "but every row needs a silo.")
    return pd.DataFrame({"user": frame["user"].array, "silo": silos}).drop_duplicates().astype(object)


def _with_ids(frame: pd.DataFrame) -> pd.DataFrame:
    """Hashing the ids is most of the time of reading a file, so each column takes a core."""
    with ThreadPoolExecutor() as pool:
        user, item = pool.map(text_ids, map(frame.get, IDS))
    return frame.assign(user=user, item=item)


def text_ids(column: pd.Series) -> pd.Categorical:
    """As text, with no category unused. An empty cell is the id ''."""
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.map(str, na_action="ignore")  # or 1 and True would be one id
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    distinct = pd.Index(np.asarray(distinct))
    if distinct.dtype.kind == "f" and not (distinct % 1 > 0).any():
        if (np.spacing(abs(distinct)) > 1).any():
            raise InputError(f"{column.index.name} 1 on: the {column.name} ids are floats too large to be exact.")
        distinct = distinct.astype("Int64")  # pandas turns whole numbers into floats beside a gap
    text = distinct.astype(str).str.strip(_SPACES).where(distinct.notna(), "")
    values.refuse_first(column, text.str.contains("\0", regex=False)[codes], "which holds a NUL character.")
    return pd.Categorical(text)[codes]


def _unrated(column: pd.Series, marks: list[str]) -> np.ndarray:
    """The rows whose rating is one of the `marks` of a gap. Any other that is no number is refused."""
    codes, words = values.distinct(column)
    gaps = pd.Index(words).isin(values.marked_missing(words, marks))
    odd = ~gaps & ~np.isfinite(values.in_best_style(words)[0])
    if advice := values.gap_advice(list(compress(words, odd)), marks):
        values.refuse_first(column, odd[codes], f"which is not a number. Set {advice} if that means not rated.")
    return gaps[codes]


def _ratings(column: pd.Series) -> np.ndarray:
    ratings = values.numbers(column).astype(float)
    values.refuse_first(column, abs(ratings) > _LARGEST_RATING, "which is too large for a rating.")
    return ratings


def _zeros(labels: pd.Series, named: bool) -> np.ndarray:
    """Which rows are no interactions. Beside other numbers 0 may be a low rating, unless the column was `named`."""
    kinds = values.matches(labels, looks.NO, looks.YES, r"\d+([.,]\d+)?")
    other = (kinds < 0) | ((kinds == 2) & (kinds == 0).any() & (not named))
    values.refuse_first(labels, other, "not 0 or 1. Set data.label_column to that column, or to none.")
    return kinds == 0


def _subsets(column: pd.Series) -> np.ndarray | None:
    parts = values.matches(column, *looks.PARTS)
    reason = "not train, valid or test, nor 0, 1 or 2 for those. data.split_column=none leaves the column out."
    values.refuse_first(column, parts < 0, reason)
    return parts if len(np.unique(parts)) > 1 else None


def _times(frame: pd.DataFrame, config: KeyValues) -> tuple[np.ndarray | None, str | None, list[str]]:
    if "time" in frame and len(frame):
        column = frame["time"]
        if "clock" in frame:
            column = column.astype(str).str.replace(r"[ T]0?0:00.*", "", regex=True) + " " + frame["clock"].astype(str)
        return values.times(column, config["data.date_order"])
    if "year" in frame:
        parts = (values.numbers(frame[part]) for part in DATE_PARTS if part in frame)
        return reduce(lambda time, part: 100.0 * time + part, parts), None, []
    if config["data.time_column"] == "rows":
        return np.arange(len(frame)), None, ["time: the order of the rows"]
    return None, None, ["no time column: the held-out items are chosen by a seeded hash"]


def id_notes(log: Log) -> Iterator[str]:
    """Point out ids that may be mistakes, such as 1,024 or NA. Ids are text, and stay as they are."""
    for role, column in (("user", log.users), ("item", log.items)):
        ids = column.categories[~column.categories.str.isdecimal()]
        if len(odd := ids[ids.str.fullmatch(looks.FORMATTED)]):
            yield f"{len(odd):,} {role} ids such as {odd[0]!r} look like formatted numbers; they stay as text"
        folded = ids.str.normalize("NFKC").str.lower()
        if missing := list(ids[folded.str.fullmatch(_NO_ID)]):
            yield Note(
                f"the {role} {missing[0]!r} may stand for a missing id, and has {column.isin(missing).sum():,} "
                f"rows. data.missing={','.join(missing)} drops them",
                CHECK,
            )
        if (twins := folded.duplicated(keep=False)).any():
            first, second = ids[folded == folded[twins][0]][:2]
            yield Note(
                f"{twins.sum():,} {role} ids such as {first!a} and {second!a} differ only in case, Unicode form "
                "or a kind of space; they stay apart",
                CHECK,
            )
