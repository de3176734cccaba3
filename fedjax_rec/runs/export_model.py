"""`fr.export_model`."""

import os
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fedjax_rec.engine.arrays import HISTORY
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Output, to_arrays

from .results.embeddings import NoInnerProduct
from .results.result import Result


class Table(NamedTuple):
    values: np.ndarray
    rows: str | None  # what the first axis is over: `user`, `item`, `silo` or `pair`


Ids = dict[str, np.ndarray]  # for each kind of row


def export_model(result: Result, file: str | os.PathLike[str], server_only: bool = False) -> list[str]:
    """Write a run's embeddings to a file. A method that has none gets its parameters written by name.

    Args:
        result: what `fr.run` or `fr.load_run` gave.
        file: a new `.npz` or `.parquet` file.
        server_only: write only the server's parameters, which is all that an ε covers, and nothing of any user.

    Returns:
        Notes on what the file holds.

    Examples:
        >>> fr.export_model(result, "model.npz")
    """
    path = Path(file)
    check_model_file(path)
    if not isinstance(result, Result):
        raise InputError(f"fr.export_model takes a result, such as fr.load_run's, not a {type(result).__name__}.")
    if result.state is None:
        raise InputError("This run diverged before its first validation, so it has no model.")
    tables, ids, notes = _of_server(result) if server_only else _whole(result)
    Output(path.parent).write(path.name, partial(_WRITERS[path.suffix.lower()], tables, ids))
    return notes


def check_model_file(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"A model is written to an .npz or a .parquet file, not {path.name}.")
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and nothing is ever overwritten. Name a new file.")


def _whole(result: Result) -> tuple[dict[str, Table], Ids, list[str]]:
    private = "It has users' ids and parameters, which no ε covers."
    try:
        users, items = result.embeddings()
    except NoInnerProduct as error:
        tables = _parameters(result, list(result.sim.plan.storage.own))
        if not tables:
            raise InputError(f"{error.cause} It has no trained parameter either, so no file is written.") from None
        data = result.data
        clients = result.sim.plan.clients_of(data)
        ids = {"user": data.user_ids, "item": data.item_ids, "silo": clients.user_ids}
        ids |= {"pair": clients.user_ids[clients.train.owners()]}
        if any(table.rows == "pair" for table in tables.values()):
            tables["pair_items"] = Table(clients.train.items, "pair")
        return tables, ids, [f"{error.cause} So the file has its parameters by name, as they were trained.", private]
    tables = {"users": Table(users.to_numpy(), "user"), "items": Table(items.to_numpy(), "item")}
    note = (
        f"A score is the inner product of a row of `users` and a row of `items`, which have {users.shape[1]} numbers."
    )
    return tables, {"user": users.index.to_numpy(object), "item": items.index.to_numpy(object)}, [note, private]


def _of_server(result: Result) -> tuple[dict[str, Table], Ids, list[str]]:
    names = list(result.sim.plan.storage.shared)
    if not names:
        raise InputError(f"The server of {result.config['method']} holds no parameter that all clients share.")
    notes = [
        "It has the server's parameters by name, and no user's id, history or vector.",
        result.privacy["statement"],
    ]
    return _parameters(result, names), {"item": result.data.item_ids}, notes


def _parameters(result: Result, names: list[str]) -> dict[str, Table]:
    """A parameter that is a pytree has a name for each leaf, such as `server/W/params/output/bias`."""
    assert result.state is not None
    plan = result.sim.plan
    arrays = to_arrays(result.sim.without_probes(), result.state)
    tables = {}
    for name in names:
        kind = plan.storage[name]
        stored, exported = ("shared/", "server/") if kind.shared else ("clients/private/", "private/")
        rows = "silo" if plan.on_silos and name != "p" else "user"
        if kind.shared and not kind.per_client:
            rows = "item" if kind.by_item else ""
        for leaf, x in arrays.items():
            if f"{leaf}/".startswith(f"{stored}{name}/"):
                short = exported + leaf.removeprefix(stored).removesuffix(f"/{HISTORY}")
                tables[short] = Table(x, "pair" if kind.history_only else rows or None)
    return tables


def _write_npz(tables: dict[str, Table], ids: Ids, file: BinaryIO) -> None:
    used = {table.rows for table in tables.values()} | {"item"}
    texts = {f"{kind}_ids": x.astype(str) for kind, x in ids.items() if kind in used}
    arrays: dict[str, Any] = texts | {name: table.values for name, table in tables.items()}
    np.savez(file, **arrays)


def _write_parquet(tables: dict[str, Table], ids: Ids, file: BinaryIO) -> None:
    """A row for each id of each table. A parameter with no ids is one row."""
    import pyarrow as pa  # slow to import
    import pyarrow.parquet

    def block(name: str, table: Table) -> pa.Table:
        values = table.values if table.rows else table.values[None]
        flat = np.asarray(values, np.float32).reshape(len(values), -1)
        columns = {
            "name": pa.repeat(name, len(flat)),
            "id": pa.array(ids[table.rows] if table.rows else [None], pa.string()),
            "vector": pa.LargeListArray.from_arrays(np.arange(len(flat) + 1) * flat.shape[1], flat.ravel()),
            "shape": pa.repeat(pa.scalar(list(values.shape[1:]), pa.list_(pa.int64())), len(flat)),
        }
        return pa.table(columns)

    pyarrow.parquet.write_table(pa.concat_tables([block(*entry) for entry in tables.items()]), file)


_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet}
