"""An earlier run's parameters, put in a new run's first state. Users and items are matched by id."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.data import Dataset
from fedjax_rec.engine import Params, Plan, Simulator, State, overrides
from fedjax_rec.engine.arrays import HISTORY
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Arrays, as_dtype, from_arrays, leaf_name, migrations, to_arrays

from .earlier import Earlier

_PRIVATE = "clients/private/"


@dataclass(frozen=True)
class Matched:
    """The parameters that both runs have. The new run's others start as they would have."""

    earlier: Earlier
    plan: Plan
    data: Dataset

    @cached_property
    def users(self) -> np.ndarray:
        """For each user, their number in the earlier run, or -1."""
        return pd.Index(self.earlier.data.user_ids).get_indexer(self.data.user_ids)

    @cached_property
    def names(self) -> list[str]:
        """It raises `InputError` if one has other shapes. What a method's `fit` gives is made anew."""
        storage = self.plan.storage
        names = []
        for name in storage.own:
            if (found := self._stored_shapes(name)) and (
                storage[name].shared or not overrides(self.plan.method, "fit")
            ):
                if found != (wanted := self._wanted_shapes(name)):
                    raise InputError(f"init has {_listed(found)}, but this run has {_listed(wanted)}.")
                names.append(name)
        return names

    def placed(self, sim: Simulator, first_state: Callable[[Params], State]) -> State:
        storage = self.plan.storage
        shared = {name: self._shared(name) for name in self.names if name in storage.shared}
        arrays = {name: np.array(x) for name, x in to_arrays(sim, first_state(shared)).items()}
        known = self.users >= 0
        for name in set(self.names) - shared.keys():
            new, old = self._same_pairs if storage[name].history_only else (known, self.users[known])
            for leaf in self._wanted_shapes(name):
                arrays[leaf][new] = as_dtype(self._arrays[leaf][old], arrays[leaf].dtype)
        return from_arrays(sim, arrays)

    @cached_property
    def _same_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the training pairs that both runs have stand now, and where they stood before."""
        train = self.data.train
        items = pd.Index(self.earlier.data.item_ids).get_indexer(self.data.item_ids)
        pairs = (self.users[train.owners()] << 32) | items[train.items]
        old = pd.Index(self.earlier.data.train.pairs()).get_indexer(pairs)
        return old >= 0, old[old >= 0]

    @cached_property
    def _arrays(self) -> Arrays:
        """The earlier run's, without the rows of the items and the features that have been forgotten since."""
        wanted = {leaf: shape for name in self.plan.storage.own for leaf, shape in self._wanted_shapes(name).items()}
        arrays = migrations.by_user(self.earlier.arrays, [{HISTORY: self.earlier.data.train.sizes}], wanted)
        return {leaf: self._narrowed(x, wanted.get(leaf, [])) for leaf, x in arrays.items() if x.size}

    @cached_property
    def _staying(self) -> list[np.ndarray]:
        """Marks of what this run still has of the earlier one's items and features, if it lacks any."""
        before = self.earlier.data
        names = [(before.item_ids, self.data.item_ids)]
        for role in ("item", "user"):
            old, new = (getattr(x, f"encoded_{role}s") for x in (before, self.data))
            names += [(old.names, new.names)] if old and new else []
        return [stays for old, new in names if not (stays := pd.Index(old).isin(new)).all()]

    def _narrowed(self, array: np.ndarray, shape: list[int]) -> np.ndarray:
        """An axis is one of items or of features if its old and its new length are both theirs, and no other's."""
        for axis in range(-min(len(shape), array.ndim), 0):
            fitting = [x for x in self._staying if (len(x), x.sum()) == (array.shape[axis], shape[axis])]
            array = array.compress(fitting[0], axis) if len(fitting) == 1 else array
        return array

    def _prefix(self, name: str) -> str:
        return ("shared/" if self.plan.storage[name].shared else _PRIVATE) + name

    def _wanted_shapes(self, name: str) -> dict[str, list[int]]:
        """By the stored name of each leaf: its shape on the server, on one client, or for one pair."""
        kind = self.plan.storage[name]
        if kind.history_only:
            return {f"{self._prefix(name)}/{HISTORY}": list(kind.declared.shape)}
        leaves = jax.tree.leaves_with_path({self._prefix(name): kind.shapes(self.plan.items)})
        return {leaf_name(path): list(x.shape) for path, x in leaves if x.size}

    def _stored_shapes(self, name: str) -> dict[str, list[int]]:
        first = name not in self.plan.storage.shared  # an axis over the clients or the pairs
        own = (leaf for leaf in self._arrays if f"{leaf}/".startswith(f"{self._prefix(name)}/"))
        return {leaf: list(self._arrays[leaf].shape[first:]) for leaf in own}

    def _shared(self, name: str) -> Any:
        def stored(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
            return as_dtype(self._arrays.get(f"shared/{leaf_name(path)}", np.zeros(like.shape)), like.dtype)

        return jax.tree.map_with_path(stored, {name: self.plan.storage[name].shapes(self.plan.items)})[name]


def _listed(shapes: dict[str, list[int]]) -> str:
    text = ", ".join(f"{leaf} of shape {shape}" for leaf, shape in shapes.items())
    return text.replace("shared/", "").replace(_PRIVATE, "").replace(f"/{HISTORY} of shape [", " of shape [history, ")
