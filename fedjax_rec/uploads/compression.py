"""Smaller uploads. They chain in this order: error feedback, the largest rows, a low rank, few bits."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.engine import (
    Client,
    Parameters,
    Params,
    Size,
    Stream,
    Upload,
    UploadTransform,
    factored,
    masked,
    put,
    scaled_rows,
    zeroed,
)
from fedjax_rec.engine.arrays import WHOLE, Tile
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.models.choice import vector_length

from .privacy import row_squares


class _Compression(UploadTransform):
    """It is on unless the key that is its `switch` is 0."""

    keeps_guarantee = after_clip = enforced = True
    switch: str

    def active(self) -> bool:
        return bool(self.config[self.switch])

    def against_pooling(self) -> str:
        return f"{self.switch} changes each upload after its clip, which voids the clip's bound on the sum"


class Feedback(_Compression):
    """Keep what compression left out of each row, and add it when the client next uploads that row."""

    switch = "upload.feedback"
    tiled = True
    keys = {switch: Key(False, "add what compression left out to the client's next upload")}
    enforced = False

    def check(self) -> None:
        if not any(self.config[x.switch] for x in (Top, LowRank, Quantise)):
            raise InputError("upload.feedback needs upload.top, upload.rank or upload.bits.")

    def parameters(self, messages: Parameters) -> Parameters:
        return {name: replace(zeroed(x), copy_of=None, common=True) for name, x in messages.items()}

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        errors = {name: masked(client.real, x) if name in self.server.tables else x for name, x in state.items()}
        values = tree.add(upload.values, errors)
        return upload._replace(values=values), values

    def decode(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        return upload, tree.sub(state, upload.values)


class Top(_Compression):
    """Send the `upload.top` rows of the largest L2 norm, with their items' numbers."""

    switch = "upload.top"
    keys = {switch: Key(0, "send only so many rows, those of the largest norm; 0 sends all")}

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        squares = row_squares(upload, self.server.tables)
        largest = jax.lax.top_k(jnp.where(client.real, squares, -1), min(self.config["upload.top"], len(squares)))[1]
        sent = put(jnp.zeros(len(squares), bool), largest, True)
        values = upload.values | {name: scaled_rows(upload.values[name], sent) for name in self.server.tables}
        return upload._replace(values=values, touched=upload.touched & sent), state

    def size(self, size: Size) -> Size:
        return size._replace(rows=min(size.rows, self.config["upload.top"]), indexed=True) if size.table else size

    def note(self) -> str | None:
        if self.config["own_noise"]:
            return None
        return "The indices of a sparse upload show the client's history: its largest rows are mostly its own items."


class LowRank(_Compression):
    """CoLR: send each row's coordinates in a subspace of `upload.rank` dimensions, which the round's cohort shares.

    The server multiplies them by d/rank, which makes them unbiased. Where clients make up for what was lost, it does
    not, since that would amplify the loss. A row that is a matrix counts as one vector.
    """

    switch = "upload.rank"
    tiled = True
    keys = {switch: Key(0, "send so many numbers a row, in a random subspace (CoLR); 0 sends all")}

    def check(self) -> None:
        rank = self.config["upload.rank"]
        length = vector_length(self.config)
        if rank >= length:
            raise InputError(f"upload.rank={rank} must be below the length of a row, {length}.")

    def begin(self) -> None:
        rank = self.config["upload.rank"]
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
        made_up_for = self.config["upload.feedback"] or client.method.tracks_uploads
        for name, basis in self._bases.items():
            scale = 1 if made_up_for else basis.shape[1] / len(basis)
            values[name] = (values[name] @ (basis * scale)).reshape(-1, *self.server.messages[name].shape[1:])
        return upload._replace(values=values), state

    def size(self, size: Size) -> Size:
        return size._replace(numbers=min(size.numbers, self.config["upload.rank"])) if size.table else size


def _basis(rng: Array, rank: int, length: int) -> Array:
    """`[rank, length]` orthonormal rows, uniformly at random."""
    columns, triangle = jnp.linalg.qr(jax.random.normal(rng, (rank, length)).T)
    return columns.T * jnp.sign(triangle.diagonal())[:, None]


class Quantise(_Compression):
    """Round each array to 2^`upload.bits` - 1 even levels about 0, up or down at random, which is unbiased."""

    switch = "upload.bits"
    tiled = True
    keys = {switch: Key(0, "round each number at random to so many bits, from 2; 0 sends float32", most=32)}

    def check(self) -> None:
        if self.config["upload.bits"] == 1:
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
                structure,
                [
                    quantise(x, self.config["upload.bits"], stream.fold(i), ids, client.tile)
                    for i, x in enumerate(leaves)
                ],
            )
        return upload._replace(values=values), state

    def size(self, size: Size) -> Size:
        return size._replace(bits=min(size.bits, self.config["upload.bits"]), extra=size.extra + 4)


def quantise(x: Array, bits: int, stream: Stream, ids: Array | None = None, tile: Tile = WHOLE) -> Array:
    """With the `ids` of its rows, a number's rounding depends on its item and not on its place."""
    flat = x.reshape(1 if ids is None else len(ids), -1)
    counters = jnp.arange(flat.shape[1])[None] + (0 if ids is None else ids[:, None] * flat.shape[1])
    gap = tile.max(jnp.abs(flat).max()) / float(2 ** (bits - 1) - 1)
    return (jnp.floor(flat / jnp.where(gap > 0, gap, 1) + stream.uniform(counters)) * gap).reshape(x.shape)
