"""Estimate a run's peak memory from shapes alone, and refuse what cannot fit."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import jax
import numpy as np

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.data.sources.synthetic import history_lengths
from fedjax_rec.engine import (
    Plan,
    bytes_of,
    chunk_clients,
    class_bounds,
    dense_bytes,
    given_of,
    hidden_bytes,
    host_memory,
    nbytes,
    only,
    overrides,
    row_bytes,
)
from fedjax_rec.engine.batching.enrolment import lists_free_items
from fedjax_rec.engine.batching.sizing import tile_shapes
from fedjax_rec.engine.rounds.local_copies import without_probes
from fedjax_rec.engine.rounds.start import state_shapes
from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .refusals import check_silos

_PROGRAM = 0.7e9  # Python, JAX and the compiler
_PROGRAM_A_CLASS = 0.16e9
_HOST_BYTES_A_PAIR = 75  # at the peak of the split
_GENERATOR_BYTES_AN_ITEM = 700
_MEAN_HISTORY = 20
_COPIES_IN_A_FIT = 3
_BYTES_A_SILO_SAMPLE = 30
_COPIES_OF_A_VECTOR = 8


@dataclass(frozen=True)
class Footprint:
    """Peak bytes of one process on its host, and on each of its devices. A CPU device is in the host's."""

    host: float
    device: float
    limit: float = 0  # the user's own, in place of what the machine reports

    def fits(self) -> bool:
        return self.host <= (self.limit or host_memory()) and self.device <= (self.limit or _device_memory())

    def __str__(self) -> str:
        if self.device > (most := self.limit or _device_memory()):
            pool = "" if self.limit else " of it, a share that XLA_CLIENT_MEM_FRACTION sets"
            return f"about {self.device / 1e9:,.1f} GB on each device, and JAX may use {most / 1e9:,.1f} GB{pool}"
        return (
            f"about {self.host / 1e9:,.1f} GB of memory, and {(self.limit or host_memory()) / 1e9:,.1f} GB can be had"
        )


class TooLarge(InputError):
    def __init__(self, message: str, need: Footprint | None = None) -> None:
        super().__init__(message)
        self.need = need


def _device_memory() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def estimate(config: Config, data: Dataset | None, runs: int = 1, saved: bool = False) -> Footprint:
    """The footprint of `runs` runs vmapped together, or of one that is `saved` in checkpoints.

    Without `data`, that of `synthetic` before it is made.
    """
    plan = config.bind(data)
    storage = plan.storage
    clients = plan.clients
    items = plan.items
    users = data.users if data else config["data.clients"]
    sizes = data.train.sizes if data else history_lengths(users, items, config["data.seed"])
    fakes = 1 + config.values.get("attack.share", 0)
    pairs = float((sizes + 2).mean()) * users * fakes
    of_silos = _beside_silos(plan, data, users, pairs) if plan.on_silos else 0
    if plan.on_silos:
        sizes = data.as_clients.train.sizes if data else np.array([min(int(pairs / clients), items)])
    scale = clients / len(sizes) * fakes
    bounds = np.array(class_bounds(sizes, plan, scale, config["rounds"]))
    padded = bounds[np.searchsorted(bounds, sizes)]
    widths = plan.width(padded)
    sent_rows = float(plan.sent_rows(widths).sum()) * scale

    devices = config["devices"] or jax.device_count()
    tiles = {shape.width: shape.chunk for shape in tile_shapes([sizes], plan, devices)}
    chunks = tiles or {width: chunk_clients(width, plan, clients) for width in map(int, np.unique(widths))}
    block = max(plan.sent_rows(width) * chunk for width, chunk in chunks.items())
    a_row = row_bytes(storage) + plan.task.share_in_layers * hidden_bytes(storage)
    scratch = 16.0 * (block * a_row + max(chunks.values()) * dense_bytes(storage))
    whole = bytes_of(storage.messages, items)
    sent_row = bytes_of(only(storage.sent_tables, storage.messages), 1)
    share = config["participation"]
    scratch += 3 * whole + plan.aggregator.memory(share * clients, share * sent_rows, sent_row, whole)
    if batch := config["client.batch_size"]:
        samples = int(bounds[-1]) * (1 + plan.task.negatives) + batch
        scratch += 8.0 * max(block, 2 * samples) * config["client.epochs"]

    evaluated = min(config["eval.users"] or users, users)
    candidates = 2 * evaluated * config["data.candidates"] * np.min_scalar_type(items).itemsize
    lists = 4 * 1.2 * pairs * (1 + (config["protocol"] == "published") + plan.task.ordered + plan.task.rated)
    if lists_free_items(plan) and not tiles:
        lists += clients * items * np.min_scalar_type(items).itemsize

    state = state_shapes(plan, sizes, config.probes)
    sharded = nbytes(state.populations)
    replicated = nbytes(state.with_clients()) + 2 * bytes_of(storage.shared, items)  # with a broadcast and a step
    if overrides(config.method, "fit"):
        lists += _COPIES_IN_A_FIT * sharded
    if config["rounds"] > config["eval.every"] or runs > 1:  # the best round's state is kept too
        sharded += nbytes(without_probes(state, plan).populations)
    given = nbytes(given_of(plan.reads, data)) if data else 0
    device = (runs * (sharded + of_silos) + lists + candidates) / devices + given + runs * (2 * replicated + scratch)
    limit = config["memory.gb"] * 1e9
    saving = saved * (sharded + 2 * replicated)
    program = _PROGRAM + _PROGRAM_A_CLASS * len(tiles or bounds)
    drawn = candidates / 2  # one part's, on their way to the devices
    if jax.default_backend() != "cpu":
        return Footprint(program + drawn + saving + _HOST_BYTES_A_PAIR * pairs, device, limit)
    running = device * devices / jax.process_count() + drawn + saving + _HOST_BYTES_A_PAIR / 3 * pairs
    return Footprint(program + max(running, _HOST_BYTES_A_PAIR * pairs), 0, limit)


def _beside_silos(plan: Plan, data: Dataset | None, users: int, pairs: float) -> float:
    """What silos need beyond a client that trains a whole table: their users' vectors, and their samples."""
    largest = pairs / plan.clients
    if data and data.silo_of is not None:
        largest = np.bincount(data.silo_of, data.train.sizes).max()
    samples = largest * (1 + plan.task.negatives) * (plan.config["devices"] or jax.device_count())
    vectors = users * bytes_of(only(["p"], plan.storage), plan.items)
    return 8 * pairs + _BYTES_A_SILO_SAMPLE * samples + _COPIES_OF_A_VECTOR * vectors


def check_memory(config: Config, data: Dataset | None, saved: bool = False, extra: float = 0) -> None:
    """`extra` is the bytes that the caller needs on the host beside the run."""
    check_silos(config, config.bind(data))
    config.bind(data).check_data()
    config.bind(data).storage.check(config.method.name)  # the estimate needs each parameter's shape

    def need(change: KeyValues, saved: bool = saved) -> Footprint:
        found = estimate(config.replace(change), data, saved=saved)
        return replace(found, host=found.host + extra)

    if not need({}).fits():
        remedies = ["no --out, whose checkpoints take memory"] if saved and need({}, saved=False).fits() else []
        remedies += _remedies(config, lambda change: need(change).fits())
        raise TooLarge(
            f"This run needs {need({})}. That is an estimate, and a higher memory.gb overrides it. "
            f"It would fit with {'; or '.join(remedies) or 'more hosts, or a smaller data set'}.",
            need({}),
        )


def check_generator_memory(config: KeyValues) -> None:
    pairs = config["data.clients"] * _MEAN_HISTORY
    need = Footprint(_PROGRAM + _HOST_BYTES_A_PAIR * pairs + _GENERATOR_BYTES_AN_ITEM * config["data.items"], 0)
    if not (need := replace(need, limit=config.get("memory.gb", 0) * 1e9)).fits():
        raise TooLarge(f"Generating this data needs {need}. Lower data.clients or data.items.", need)


def _remedies(config: Config, fits: Callable[[Mapping[str, Any]], bool]) -> Iterator[str]:
    """Changes of as few keys as possible under which the estimate fits."""
    lighter = {
        "buffer.rows": "history",
        "eval.table": "server",
        "client.batch_size": 0,
        "engine.chunk_rows": 0,
        "upload.feedback": False,
    }
    lighter = {key: value for key, value in lighter.items() if config.values.get(key, value) != value}
    changes = [{key: value} for key, value in lighter.items() if fits({key: value})]
    if not changes and fits(lighter):
        changes = [{key: value for key, value in lighter.items() if not fits(lighter | {key: config[key]})} or lighter]
    for key, least in (("model.dim", 4), ("data.clients", 100), ("data.items", 100)):
        least = max(least, config.values.get("data.silos", 0)) if key == "data.clients" else least
        if key in config.values and config[key] > least and fits({key: least}):
            ladder = [step * 10**power for power in range(9, -1, -1) for step in (8, 4, 2, 1)]
            changes.append({key: next(x for x in ladder if x < config[key] and fits({key: x}))})
    if config.parts.aggregator.keeps_uploads:
        shares = (step / 10**power for power in range(1, 7) for step in (5, 2, 1))
        changes += islice(({"participation": x} for x in shares if fits({"participation": x})), 1)
    for change in changes:
        yield " and ".join(f"{key}={value}" for key, value in change.items())
