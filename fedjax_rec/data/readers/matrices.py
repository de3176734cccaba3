"""A row a user and a column an item: scipy's sparse matrices and their files, and a dense matrix in a grid."""

import io
import math
import re
import zlib
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from . import looks, values
from .records import read_frame
from .table import Grid, Table, chosen
from .text import SAMPLE, File, Text, check_limit, opened, reading, small_archive

_WIDEST_TABLE = 8  # a MATLAB array of so few columns has a row an interaction
_NOT_ARRAYS = "cell|struct|object|char|function|opaque|unknown"
_GAPS = (99, 999, 9999, -1, -99, -999, -9999)  # that people write for "not rated"
_COMPRESSED = 15  # the type of such an element in a MATLAB file


def read_matrix(matrix: Any, config: KeyValues, name: str = "the matrix") -> Table:
    """The numbers of the rows and the columns, from 0, are the ids. Repeated entries are summed, as in scipy."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(f"{name} must be users × items of real numbers, not {matrix.dtype} of shape {matrix.shape}.")
    if getattr(matrix, "format", "") == "dia":  # its conversion takes memory for every row
        check_limit(name, "rows", max(matrix.shape))
    check_limit(name, "rows", matrix.size if scipy.sparse.issparse(matrix) else np.count_nonzero(matrix))
    entries = sparse_entries(matrix, name)
    rated = _rated(entries.data, config, name) & (entries.data != 0)
    return _entries(entries.row[rated], entries.col[rated], entries.data[rated], config, name)


def sparse_entries(matrix: Any, name: str) -> "scipy.sparse.coo_array":
    with reading(name):
        if hasattr(matrix, "check_format"):  # scipy follows a compressed matrix's pointers unchecked
            matrix.check_format(full_check=True)
        entries = scipy.sparse.coo_array(matrix, dtype=float, copy=True)
        entries.sum_duplicates()
    return entries


def _rated(ratings: np.ndarray, config: KeyValues, name: str) -> np.ndarray:
    """Which cells are no gaps. A common number that may stand for one needs a word from the user."""
    gaps = pd.to_numeric(values.missing_words(config), errors="coerce")
    for gap in () if len(gaps) else _GAPS:
        if 4 * (ratings == gap).sum() > ratings.size:
            raise InputError(
                f"{name} is full of {gap}. If that means not rated, set data.missing={gap}; or else to none."
            )
    return ~(np.isnan(ratings) | np.isin(ratings, gaps))


def _entries(users: Any, items: Any, ratings: Any, config: KeyValues, name: str, *notes: str) -> Table:
    if config["data.time_column"] == "rows":
        raise InputError("data.time_column=rows does not apply to a matrix, whose entries have no order.")
    columns = {"user": users, "item": items} | ({"rating": ratings} if looks.reads_ratings(config) else {})
    table = read_frame(pd.DataFrame(columns), name)
    return table._replace(notes=["a row a user, a column an item", *notes], has_gaps=True)


def read_market(text: Text, config: KeyValues) -> Table:
    with reading(text.name, " as Matrix Market"):
        content = io.StringIO("".join(text.blocks()).lstrip() + "\n")
        return read_matrix(scipy.io.mmread(content, spmatrix=False), config, text.name)


def sparse_matrix(file: File) -> Any:
    with opened(file, " as a sparse matrix from scipy.sparse.save_npz") as stream:
        entries = small_archive(file, stream).open("data.npy")
        np.lib.format.read_magic(entries)
        check_limit(file, "rows", math.prod(np.lib.format.read_array_header_1_0(entries)[0]))
        stream.seek(0)
        return scipy.sparse.load_npz(stream)


def read_matlab(file: File, variable: str, config: KeyValues) -> Table:
    """`variable` may be empty if the file has one array."""
    with opened(file, " as a MATLAB file of version 7 or earlier") as stream:
        names = [
            name for name, shape, kind in scipy.io.whosmat(stream) if not re.match(_NOT_ARRAYS, kind) and min(shape) > 1
        ]
        variable = chosen(file, "matrix", variable, names)
        if scipy.io.matlab.matfile_version(stream)[0]:
            # An element begins with its size, and then a sparse one's number of entries.
            element = dict(scipy.io.matlab.varmats_from_mat(stream))[variable].getbuffer()[128:]
            head = zlib.decompressobj().decompress(element[8:], 24) if element[0] == _COMPRESSED else element[:24]
            check_limit(file, "bytes when unpacked", int.from_bytes(head[4:8], "little"))
            check_limit(file, "rows", int.from_bytes(head[20:24], "little"))
        matrix = scipy.io.loadmat(stream, variable_names=[variable], spmatrix=False)[variable]
    layout = config["data.layout"]
    dense = matrix.ndim == 2 and not scipy.sparse.issparse(matrix)
    narrow = dense and matrix.shape[1] <= _WIDEST_TABLE and not looks.matrix(matrix[:SAMPLE].astype(str).tolist())
    if (dense and layout == "table") or (narrow and layout == "auto"):
        return read_frame(pd.DataFrame(matrix).convert_dtypes(), str(file))
    return read_matrix(matrix, config, str(file))


def read_dense(grid: Grid, config: KeyValues) -> Table:
    """A first row that does not begin with a number names the items, and the first column then names the users."""
    start, top = min(grid.filled().items())
    labelled = int(not looks.is_number(top[0]) and len(set(top)) == len(top))
    check_limit(grid.name, "rows", len(top) * sum(1 for _ in grid.words()))
    frame = grid.read(start + labelled, len(top), {i: i for i in range(len(top))})
    frame = frame[frame.ne("").any(axis=1)]
    cells = frame.iloc[:, labelled:].stack().droplevel(1).rename("rating")
    filled = values.matches(cells, "|nan?", *map(re.escape, values.missing_words(config))) < 0
    ratings: np.ndarray = np.full(len(cells), np.nan)
    ratings[filled] = values.numbers(cells[filled])
    ratings = ratings.reshape(len(frame), -1)

    # A first column may count each row's ratings. It then also shows whether 0 is one.
    rated = _rated(ratings, config, grid.name)
    choices = rated & (ratings != 0), rated
    counted = [x for x in choices if np.array_equal(x[:, 1:].sum(axis=1), ratings[:, 0])]
    skip = len(counted[:1])
    rows, columns = np.nonzero((counted or choices)[0][:, skip:])
    users = frame[0].to_numpy()[rows] if labelled else rows
    items = np.array(top[1 + skip :])[columns] if labelled else columns
    notes = ["left out the first column, which counts each row's ratings"] if counted else []
    return _entries(users, items, ratings[rows, columns + skip], config, grid.name, *notes)
