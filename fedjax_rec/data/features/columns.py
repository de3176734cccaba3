"""How a column of a feature table is read: as numbers, vectors, categories, flags or lists."""

import re
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError

from ..readers import values
from ..readers.limits import check_limit
from .encoding import as_numbers, as_text, names_an_id
from .table import Column

_YES = ("true", "yes", "1", "1.0")
_NO = ("false", "no", "0", "0.0", "")
_BRACKETED = r"(?s)\[.*\]"
_ENTRY = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")  # of a list as Python, JSON or NumPy prints it
_DECIMALS = r"([-+]?\d*\.\d+([eE][-+]?\d+)?[ ,;]+){2}"  # how a vector begins
_SIGN = "[$€£¥₹₩%]"
_AMOUNT = rf"-?{_SIGN}\s?-?[\d.,]+|-?[\d.,]+\s?{_SIGN}"
_ENOUGH_FOR_TEXT = 20  # rows
_LARGEST = 1e30
_MANY_BARS = 0.1  # of the cells

Lists = list[Any]  # a list of entries for each row


def read_column(column: pd.Series, kind: str | None, key: str) -> Column | None:
    """None for a column that is empty, or is free text such as a title. `key` may declare its `kind`."""
    name = str(column.name)
    where = str(column.index.name)
    cure = f"write {name}:category in {key}"
    if kind in (None, "number"):
        column = _without_sign(column)
    if kind in (None, "list", "vector") and (lists := _as_lists(column, declared=kind is not None)) is not None:
        return _of_lists(column, lists, kind)
    text = as_text(column)
    if kind in (None, "flag") and text.str.lower().isin((*_YES, *_NO)).all():
        return _labelled(name, "flag", [["yes"] if x else [] for x in text.str.lower().isin(_YES)])
    if kind == "number" or (kind is None and not names_an_id(name)):
        numbers = as_numbers(column, where, cure)
        if numbers is not None:
            values.refuse_first(column, np.abs(numbers) > _LARGEST, "which is too large.")
            return Column(name, "number", numbers[:, None])
    if kind not in (None, "category"):
        raise InputError(f"{key} calls {name!r} a {kind}, but it has values such as {text.max()[:80]!r}.")
    filled = text[text != ""]
    if kind is None and len(filled) >= _ENOUGH_FOR_TEXT and filled.nunique() > 0.9 * len(filled):
        return None
    # A word such as none may be a category. Beside a gap, pandas turns whole numbers into floats.
    words = column.astype(str).fillna("").str.strip().where(column.notna(), "")
    words = words.str.removesuffix(".0") if column.dtype.kind == "f" else words
    return _labelled(name, "category", [[x] if x else [] for x in words])


def _without_sign(column: pd.Series) -> pd.Series:
    """Amounts such as $12.99 or 5% lose their sign. Only the commonest goes, so that two currencies are refused."""
    if not pd.api.types.is_string_dtype(column.dropna()) or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    text = as_text(column)
    amounts = text.str.fullmatch(_AMOUNT)
    if amounts.sum() <= (text != "").sum() / 2:
        return column
    sign = text[amounts].str.extract(f"({_SIGN})", expand=False).mode()[0]
    return text.mask(amounts, text.str.replace(sign, "", regex=False))


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple | set | np.ndarray)


def _as_lists(column: pd.Series, declared: bool) -> Lists | None:
    """None unless the cells are lists, or text that writes them."""
    if column.dtype == object and column.map(_is_list).any():
        return [
            x if isinstance(x, np.ndarray) else list(x) if _is_list(x) else [] if pd.isna(x) else [x] for x in column
        ]
    text = as_text(column)
    filled = text[text != ""]
    if len(filled) and filled.str.fullmatch(_BRACKETED).all():
        values.refuse_first(column, text.str.contains(" ... ", regex=False).to_numpy(), "which NumPy has cut short.")
        return [list(map("".join, _ENTRY.findall(x))) for x in text]
    separator = _separator(filled, declared)
    return [re.split(separator, x) if x else [] for x in text] if separator else None


def _separator(filled: pd.Series, declared: bool) -> str | None:
    """A mark separates if there are then fewer different values, as there are not in titles. Common bars always do."""
    bars = filled.str.contains("|", regex=False)
    if bars.any() and (declared or bars.mean() > _MANY_BARS or _pieces(filled, "|") <= filled.nunique()):
        return r"\|"
    if len(filled) and filled.str.match(_DECIMALS).all():
        return r"[ ,;]+"
    numbers = not declared and np.isfinite(values.readings(filled)).all()
    for mark in () if numbers else ";,":
        if filled.str.contains(mark, regex=False).any() and (declared or _pieces(filled, mark) < filled.nunique()):
            return mark
    return r"\s+" if declared else None


def _pieces(filled: pd.Series, mark: str) -> int:
    """How many different values lie between the marks."""
    return filled.str.split(mark, regex=False).explode().str.strip().nunique()


def _of_lists(column: pd.Series, lists: Lists, kind: str | None) -> Column | None:
    name = str(column.name)
    check_limit(column.index.name, "feature values", sum(map(len, lists)))
    if kind == "vector" or (kind is None and _holds_vectors(lists)):
        return _vectors(column, lists)
    nested = np.array([not all(map(pd.api.types.is_scalar, x)) for x in lists])
    values.refuse_first(column, nested, "which holds more than text and numbers.")
    return _labelled(name, "list", [{str(x).strip() for x in own if not pd.isna(x)} - {""} for own in lists])


def _holds_vectors(lists: Lists) -> bool:
    """Lists of numbers are vectors if they have fractions, or have one length and repeat a number."""
    sample = [x for x in lists if len(x)][:200]
    entries = pd.Series(list(map(str, chain.from_iterable(sample))), dtype=object)
    numbers = pd.to_numeric(entries, errors="coerce").to_numpy(float)
    if not len(numbers) or np.isnan(numbers).mean() > 0.5:
        return False
    one_length = len(set(map(len, sample))) == 1
    repeats = np.mean([len(set(map(str, x))) < len(x) for x in sample]) > 0.5
    return bool((np.nan_to_num(numbers, posinf=0, neginf=0) % 1).any() or (one_length and repeats))


def _vectors(column: pd.Series, lists: Lists) -> Column:
    lengths = np.array(list(map(len, lists)))
    length = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
    values.refuse_first(column, (lengths > 0) & (lengths != length), f"where the other vectors have {length} numbers.")
    check_limit(column.index.name, "feature values", len(lists) * length)
    vectors = np.full((len(lists), max(length, 1)), np.nan, np.float32)
    for row in np.flatnonzero(lengths):
        vectors[row] = pd.to_numeric(np.asarray(lists[row]).ravel()[:length], errors="coerce").clip(-_LARGEST, _LARGEST)
    spoilt = (lengths > 0) & ~(np.abs(vectors) < _LARGEST).all(axis=1)
    values.refuse_first(column, spoilt, "in which something is not a finite number.")
    return Column(str(column.name), "vector", vectors)


def _labelled(name: str, kind: str, lists: Lists) -> Column | None:
    """From each row's different labels."""
    codes, labels = pd.factorize(pd.Series(list(chain.from_iterable(lists)), dtype=object), sort=True)
    if not len(labels):
        return None
    ends = np.cumsum([0, *map(len, lists)])
    matrix = scipy.sparse.csr_array((np.ones(len(codes), np.float32), codes, ends), shape=(len(lists), len(labels)))
    return Column(name, kind, matrix.sorted_indices(), tuple(labels))


def described(column: Column) -> str:
    """How it was read, in words."""
    width = column.values.shape[1]
    if column.kind == "list":
        return f"lists of {width:,} values, {column.values.nnz / max(column.filled().sum(), 1):.1f} a row"
    words = {"number": "numbers", "flag": "yes or no", "vector": f"vectors of {width:,} numbers"}
    return words.get(column.kind, f"{width:,} categories")
