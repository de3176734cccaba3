"""Smaller uploads. They chain in this order: error feedback, the largest rows, a low rank, few bits."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.engine.arrays.blocks import masked, put
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.engine.interface.parts import Size, Upload, UploadTransform
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, declare
from fedjax_rec.uploads.row_clip import row_squares

FEEDBACK = declare("upload.feedback", False, "add what compression left out to the client's next upload", "uploads")
TOP = declare("upload.top", 0, "send only so many rows, those of the largest norm; 0 sends all", "uploads")
RANK = declare("upload.rank", 0, "send so many numbers a row, in a random subspace (CoLR); 0 sends all", "uploads")
BITS = declare(
    "upload.bits", 0, "round each number at random to so many bits, from 2; 0 sends float32", "uploads", most=32
)


class _Compression(UploadTransform):
    """It is on unless its `key` is 0."""

    keeps_guarantee = after_clip = enforced = True
    key: Key

    def active(self) -> bool:
        return bool(self.key(self.config))

    def against_noise(self) -> str:
        return (
            f"{self.key.name} acts on each upload after its clip. That would void the clip's bound, or need a whole "
            "table of noise drawn for every client"
        )


class Feedback(_Compression):
    """Keep what compression left out of each row, and add it when the client next uploads that row."""

    key = FEEDBACK
    enforced = False

    def check(self) -> None:
        if not any(key(self.config) for key in (TOP, RANK, BITS)):
            raise InputError("upload.feedback needs upload.top, upload.rank or upload.bits.")

    def parameters(self, messages: dict[str, Parameter]) -> dict[str, Parameter]:
        return {
            name: replace(x, init=lambda *args, init=x.init: tree.zeros_like(init(*args)), copy_of=None, common=True)
            for name, x in messages.items()
        }

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        errors = {name: masked(client.real, x) if name in self.server.tables else x for name, x in state.items()}
        values = tree.add(upload.values, errors)
        return upload._replace(values=values), values

    def decode(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        return upload, tree.sub(state, upload.values)


class Top(_Compression):
    """Send the `upload.top` rows of the largest L2 norm, with their items' numbers."""

    key = TOP

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        squares, tables = row_squares(upload, self.server.tables), self.server.tables
        largest = jax.lax.top_k(jnp.where(client.real, squares, -1), min(TOP(self.config), len(squares)))[1]
        kept = put(jnp.zeros(len(squares), bool), largest, True)
        values = upload.values | {name: client._scaled(upload.values[name], kept) for name in tables}
        return upload._replace(values=values, touched=upload.touched & kept), state

    def size(self, size: Size) -> Size:
        return size._replace(rows=min(size.rows, TOP(self.config)), indexed=True) if size.table else size

    def note(self) -> str:
        return "The indices of a sparse upload show the client's history: its largest rows are mostly its own items."


class LowRank(_Compression):
    """CoLR: send each row's coordinates in a subspace of `upload.rank` dimensions, which the round's cohort shares.

    The server multiplies them by d/rank, which makes them unbiased. Where clients make up for what was lost, it does
    not, since that would amplify the loss. A row that is a matrix counts as one vector.
    """

    key = RANK

    def check(self) -> None:
        if RANK(self.config) >= (length := self.config.get("model.dim", 1) + self.config.get("model.mlp_dim", 0)):
            raise InputError(f"upload.rank={RANK(self.config)} must be below the length of a row, {length}.")

    def begin(self) -> None:
        rank = RANK(self.config)
        lengths = {name: math.prod(self.server.messages[name].shape[1:]) for name in self.server.tables}
        self._bases = {
            name: _basis(self.server.key(f"subspace {name}"), rank, length)
            for name, length in lengths.items()
            if length > rank
        }

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        values = dict(upload.values)
        for name, basis in self._bases.items():
            values[name] = values[name].reshape(len(upload.ids), -1) @ basis.T
        return upload._replace(values=values), state

    def decode(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        values = dict(upload.values)
        made_up_for = FEEDBACK(self.config) or client.method.tracks_uploads
        for name, basis in self._bases.items():
            scale = 1 if made_up_for else basis.shape[1] / len(basis)
            values[name] = (values[name] @ (basis * scale)).reshape(-1, *self.server.messages[name].shape[1:])
        return upload._replace(values=values), state

    def size(self, size: Size) -> Size:
        return size._replace(numbers=min(size.numbers, RANK(self.config))) if size.table else size


def _basis(key: Array, rank: int, length: int) -> Array:
    """`[rank, length]` orthonormal rows, uniformly at random, by Gram and Schmidt's method."""
    draws = jax.random.normal(key, (rank, length))

    def add(i: Array, rows: Array) -> Array:
        row = draws[i] - (rows @ draws[i]) @ rows
        return rows.at[i].set(row / jnp.linalg.norm(row))

    return jax.lax.fori_loop(0, rank, add, jnp.zeros_like(draws))


class Quantise(_Compression):
    """Round each array to 2^`upload.bits` - 1 even levels about 0, up or down at random, which is unbiased."""

    key = BITS

    def check(self) -> None:
        if BITS(self.config) == 1:
            raise InputError(
                "upload.bits must be at least 2: with one bit, 0 is no level, and untouched rows are noise."
            )

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        values = {}
        for name, tree_ in upload.values.items():
            leaves, structure = jax.tree.flatten(tree_)
            stream = self.server.stream(f"rounding {name}", client.user)
            ids = upload.ids if name in self.server.tables else None
            values[name] = jax.tree.unflatten(
                structure, [quantise(x, BITS(self.config), stream.fold(i), ids) for i, x in enumerate(leaves)]
            )
        return upload._replace(values=values), state

    def size(self, size: Size) -> Size:
        return size._replace(bits=min(size.bits, BITS(self.config)), extra=size.extra + 4)


def quantise(x: Array, bits: int, stream: Stream, ids: Array | None = None) -> Array:
    """With the `ids` of its rows, a number's rounding depends on its item and not on its place."""
    flat = x.reshape(1 if ids is None else len(ids), -1)
    counters = jnp.arange(flat.shape[1])[None] + (0 if ids is None else ids[:, None] * flat.shape[1])
    gap = jnp.abs(flat).max() / float(2 ** (bits - 1) - 1)
    return (jnp.floor(flat / jnp.where(gap > 0, gap, 1) + stream.uniform(counters)) * gap).reshape(x.shape)
