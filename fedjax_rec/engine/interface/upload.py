"""What a client sends, and its size on the way."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..arrays import Params


class Upload(NamedTuple):
    """What one client sends. It is sparse: a table holds only the `[rows]` of the client's working set.

    An aggregator gets a chunk of clients at once, with a first axis `[clients]` on every field.

    Attributes:
        values: by the name of each message. A table is `[rows, ...]`.
        ids: `[rows]`, the item of each row. Padding is the catalogue's size.
        touched: `[rows]`, whether the client trained or changed the row.
        weight: the client's weight in the mean; 0 if nothing arrives.
        user: its number in the data set.
        side: numbers that travel beside the messages. A transform adds them, and its `server_update` gets their sums.

    Examples:
        >>> def halved(upload):
        ...     return upload._replace(values=jax.tree.map(lambda x: x / 2, upload.values))
    """

    values: Params
    ids: Array
    touched: Array
    weight: Array
    user: Array
    side: Params = {}
    first: Any = True  # false for a client's further tiles, which bring only their rows


class Size(NamedTuple):
    """One message as it travels. A message that is no table counts as one row.

    Attributes:
        table: whether the message has a row for each item.
        rows: how many travel.
        numbers: in a row.
        bits: of a number.
        extra: bytes beside the numbers, such as scales.
        indexed: whether its rows need their items' numbers, which all tables of an upload share.

    Examples:
        >>> fr.uploads.Size(table=True, rows=1000, numbers=16, bits=4).bytes
    """

    table: bool
    rows: float
    numbers: float
    bits: float
    extra: float = 0
    indexed: bool = False

    @property
    def bytes(self) -> float:
        return np.ceil(self.rows * self.numbers * self.bits / 8) + self.extra
