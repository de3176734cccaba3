"""The base of rules that need single uploads, and not only their sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import AXIS, Aggregator, Params, Upload


class Cohort(NamedTuple):
    """A round's uploads, still sparse. The rows of all clients lie end to end, in no useful order.

    Attributes:
        values: by the name of each message. A table is `[rows, ...]`, and any other message `[clients, ...]`.
        ids: `[rows]`, the item of each row. Padding is the catalogue's size.
        touched: `[rows]`, false for padding and for a row that its client left as it was.
        owner: `[rows]`, the place of each row's client in `weight` and `user`.
        weight: `[clients]`, 0 for padding.
        user: `[clients]`, each one's number in the data set.

    Examples:
        >>> def clients_of_each_item(cohort, items):
        ...     return jnp.zeros(items).at[cohort.ids].add(cohort.touched, mode="drop")
    """

    values: Params
    ids: Array
    touched: Array
    owner: Array
    weight: Array
    user: Array


class Kept(Aggregator):
    """Keeps the cohort's uploads, and gives `finish` a `Cohort`. Its memory is linear in their rows.

    Examples:
        >>> class Largest(fr.aggregators.Kept):
        ...     def finish(self, cohort):
        ...         largest = self.server.zeros()["Q"].at[cohort.ids].max(cohort.values["Q"], mode="drop")
        ...         return {"Q": largest / self.server.cohort}
    """

    keeps_uploads = True

    def zero(self) -> Any:
        clients, rows = self.server.room

        def room(name: str, x: Any) -> Array:
            return jnp.zeros((rows, *x.shape[1:]) if name in self.server.tables else (clients, *x.shape), x.dtype)

        values = {name: jax.tree.map(lambda x, n=name: room(n, x), x) for name, x in self.server.messages.items()}
        ids = jnp.full(rows, self.server.items, jnp.int32)
        none = jnp.zeros((), jnp.int32)
        owner = jnp.zeros(rows, jnp.int32)
        user = jnp.full(clients, -1, jnp.int32)
        return Cohort(values, ids, jnp.zeros(rows, bool), owner, jnp.zeros(clients), user), none, none

    def add(self, total: Any, uploads: Upload) -> Any:
        cohort, client, row = total
        count, width = uploads.ids.shape

        def rows(stored: Array, new: Array) -> Array:
            return clients(stored, new.reshape(-1, *new.shape[2:]), row)

        def clients(stored: Array, new: Array, start: Array = client) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(stored, new.astype(stored.dtype), start, 0)

        tables = self.server.tables
        owner = jnp.repeat(client + jnp.arange(count)[:, None], width, axis=1)
        cohort = Cohort(
            {n: jax.tree.map(rows if n in tables else clients, x, uploads.values[n]) for n, x in cohort.values.items()},
            *map(rows, (cohort.ids, cohort.touched, cohort.owner), (uploads.ids, uploads.touched, owner)),
            *map(clients, (cohort.weight, cohort.user), (uploads.weight, uploads.user)),
        )
        return cohort, client + count, row + count * width

    def merge(self, total: Any) -> Cohort:
        cohort = total[0]._replace(owner=total[0].owner + jax.lax.axis_index(AXIS) * self.server.room[0])
        return jax.lax.all_gather(cohort, AXIS, tiled=True)

    def whole(self, cohort: Cohort) -> Params:
        """Each client's upload with all its rows, as `[clients, ...]`. That takes clients × items × d numbers."""

        def spread(rows: Array) -> Array:
            table = jnp.zeros((len(cohort.user), self.server.items, *rows.shape[1:]), rows.dtype)
            return table.at[cohort.owner, cohort.ids].add(rows, mode="drop")

        return cohort.values | {name: spread(cohort.values[name]) for name in self.server.tables}

    def gram(self, flat: Array) -> Array:
        """The products of all pairs of `[clients, numbers]`. Each device takes a share of the numbers."""
        share = -(-flat.shape[1] // jax.lax.axis_size(AXIS))
        flat = jnp.pad(flat, [(0, 0), (0, -flat.shape[1] % jax.lax.axis_size(AXIS))])
        own = jax.lax.dynamic_slice_in_dim(flat, jax.lax.axis_index(AXIS) * share, share, axis=1)
        return jax.lax.psum(jnp.matmul(own, own.T), AXIS)

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        return 2 * rows * (row_bytes + 9)
