"""A row a user and a column an item: scipy's sparse matrices and their files, and a dense matrix as text."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import KeyValues

from . import looks
from .limits import check_archive, check_limit
from .records import read_frame
from .table import Table
from .text import File, Text, reading

_WIDEST_TABLE = 8  # a MATLAB array of so few columns has a row an interaction
_NOT_ARRAYS = ("cell", "struct", "object", "char", "function", "opaque", "unknown")


def read_matrix(matrix: Any, config: KeyValues, name: str = "the matrix") -> Table:
    """The numbers of the rows and the columns, from 0, are the ids."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(f"{name} must be users × items of real numbers, not {matrix.dtype} of shape {matrix.shape}.")
    check_limit(name, "rows", matrix.nnz if scipy.sparse.issparse(matrix) else int(np.count_nonzero(matrix)))
    entries = scipy.sparse.coo_array(matrix)
    return _entries(pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data}), config, name)


def _entries(frame: pd.DataFrame, config: KeyValues, name: str) -> Table:
    if config["data.time_column"] == "rows":
        raise InputError("data.time_column=rows does not apply to a matrix, whose entries have no order.")
    frame = frame.astype({"rating": float})
    empty = frame["rating"].fillna(0) == 0
    zeros = [f"left out {empty.sum():,} stored zeros and NaNs"] if empty.any() else []
    return replace(read_frame(frame[~empty], name), notes=["a row a user, a column an item", *zeros])


@contextmanager
def parsing(file: object, kind: str) -> Iterator[None]:
    """The libraries raise errors of every type for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {file} as {kind}: {str(error).rstrip('.') or type(error).__name__}.") from error


def read_market(text: Text, config: KeyValues) -> Table:
    content = "".join(block for _, block in text.blocks()).lstrip().encode() + b"\n"
    with parsing(text.name, "Matrix Market"):
        check_limit(text.name, "rows", scipy.io.mminfo(io.BytesIO(content))[2])
        matrix = scipy.io.mmread(io.BytesIO(content), spmatrix=False)
    return read_matrix(matrix, config, text.name)


def read_npz(file: File, config: KeyValues) -> Table:
    with reading(file), file.open("rb") as stream, parsing(file, "a sparse matrix from scipy.sparse.save_npz"):
        with zipfile.ZipFile(stream) as archive:
            check_archive(file, archive)
            if "format.npy" not in archive.namelist():
                raise ValueError(f"it holds the arrays {', '.join(x.removesuffix('.npy') for x in archive.namelist())}")
            with archive.open("data.npy") as entries:
                np.lib.format.read_magic(entries)
                check_limit(file, "rows", math.prod(np.lib.format.read_array_header_1_0(entries)[0]))
        stream.seek(0)
        matrix = _sound(scipy.sparse.load_npz(stream))
    return read_matrix(matrix, config, str(file))


def _sound(matrix: Any) -> Any:
    """scipy follows a compressed matrix's pointers unchecked."""
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix


def read_matlab(file: File, variable: str, config: KeyValues) -> Table:
    """`variable` may be empty if the file has one array."""
    with reading(file), file.open("rb") as stream, parsing(file, "a MATLAB file of version 7 or earlier"):
        listed = scipy.io.whosmat(stream)
        arrays = {x: (shape, kind) for x, shape, kind in listed if kind not in _NOT_ARRAYS and min(shape) > 1}
        if variable and variable not in arrays:
            raise InputError(f"{file} has no matrix {variable!r}. {nearest(variable, arrays)}")
        if not variable and len(arrays) != 1:
            advice = f"the matrices {', '.join(arrays)}. Name one with data.file" if arrays else "no matrix"
            raise InputError(f"{file} holds {advice}.")
        variable = variable or next(iter(arrays))
        shape, kind = arrays[variable]
        if kind not in ("sparse", "logical"):
            check_limit(file, "bytes when unpacked", 8 * math.prod(shape))
        matrix = _sound(scipy.io.loadmat(stream, variable_names=[variable], spmatrix=False)[variable])
    layout = config["data.layout"]
    narrow = matrix.shape[1] <= _WIDEST_TABLE and not scipy.sparse.issparse(matrix)
    if narrow and layout != "matrix" and not looks.matrix(matrix[:200].astype(str).tolist()):
        layout = "table"
    if layout == "table" and matrix.ndim == 2 and not scipy.sparse.issparse(matrix):
        table = read_frame(pd.DataFrame(matrix).convert_dtypes(), str(file))
    else:
        table = read_matrix(matrix, config, str(file))
    return replace(table, notes=[f"the variable {variable!r}", *table.notes])


def cells(line: str) -> list[str]:
    """A line of a dense matrix."""
    separator = next((mark for mark in "\t;," if mark in line), None)
    return [cell.strip(' "') for cell in line.split(separator)]


def read_dense(text: Text, config: KeyValues) -> Table:
    """A first row that does not begin with a number names the items, and the first column then names the users."""
    lines = ((n, line) for first, block in text.blocks() for n, line in enumerate(block.split("\n"), first))
    rows = ((number, cells(line)) for number, line in lines if line.strip())
    top = cells(next(line for line in text.sample if line.strip()))
    labelled = not looks.is_number(top[0]) and len(set(top)) == len(top)
    items = np.array(next(rows)[1][1:] if labelled else range(len(top)))
    users = []
    columns = []
    ratings = []
    total = 0
    for place, (number, row) in enumerate(rows):
        if len(row) != len(top):
            raise InputError(f"{text.name}, line {number}: {len(row)} fields, where the first row has {len(top)}.")
        with parsing(f"{text.name}, line {number},", "a row of numbers"):
            values = np.array([0 if x in ("", "NA") else x.replace(",", ".") for x in row[labelled:]], float)
        [filled] = np.nonzero(np.nan_to_num(values))
        check_limit(text.name, "rows", total := total + len(filled))
        users.append(np.full(len(filled), row[0] if labelled else place))
        columns.append(items[filled])
        ratings.append(values[filled])
    if not total:
        raise InputError(f"{text.name} has no entry but 0.")
    pieces = {"user": users, "item": columns, "rating": ratings}
    return _entries(pd.DataFrame({role: np.concatenate(x) for role, x in pieces.items()}), config, text.name)
