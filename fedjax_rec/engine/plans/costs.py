"""What a run's parameters cost, in bytes and in work, judged from their shapes."""

from typing import Any

from .storage import Storage


def bytes_of(kinds: dict, items: float, history: float = 0) -> float:
    """The size of these parameters for one holder: the server, or a client with so long a history."""
    return sum(kind.unit_bytes * kind.count(items, history) for kind in kinds.values())


def row_bytes(storage: Storage) -> int:
    """One item's rows, or its messages if those are larger."""
    return max(sum(kind.unit_bytes for kind in kinds.values() if kind.by_item) for kinds in (storage, storage.messages))


def dense_bytes(storage: Storage) -> int:
    """All that a client has and that has no rows."""
    return sum(kind.unit_bytes for name, kind in storage.items() if not kind.by_item and name not in storage.unsent)


def _matrices(storage: Storage) -> list[Any]:
    """The shapes of the matrices of a model's layers."""
    layers = [x for x in storage.values() if x.declared.trained and not x.by_item and not x.declared.shape]
    return [leaf for kind in layers for leaf in kind.unit if leaf.ndim > 1]


def hidden_bytes(storage: Storage) -> int:
    """The outputs of a model's layers for one item, judged by the columns of their matrices."""
    return sum(x.shape[-1] * x.dtype.itemsize for x in _matrices(storage))


def step_cost(storage: Storage, share_in_layers: float) -> float:
    """About what a step on a row costs, in steps on 16 numbers with no layers."""
    return 1 + share_in_layers * (hidden_bytes(storage) / 64 + sum(x.size for x in _matrices(storage)) / 400)


def score_cost(storage: Storage) -> int:
    """About what a score costs, in scores with no layers."""
    return 1 + hidden_bytes(storage) // 16
