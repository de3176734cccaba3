"""An earlier run's parameters, put in a new run's first state. Users and items are matched by id."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.data import Dataset
from fedjax_rec.engine import Method, Params, Plan, Simulator, State
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Arrays, from_arrays, leaf_name, to_arrays

from .earlier import Earlier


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
        fits = self.plan.makers.method.fit is not Method.fit
        names = []
        for name in storage.own:
            if (found := self._stored_shapes(name)) and (storage[name].shared or not fits):
                if found != (wanted := self._wanted_shapes(name)):
                    raise InputError(f"init has {_listed(found)}, but this run has {_listed(wanted)}.")
                names.append(name)
        return names

    def placed(self, sim: Simulator, first_state: Callable[[Params], State]) -> State:
        storage = self.plan.storage
        shared = {name: self._shared(name) for name in self.names if name in storage.shared}
        arrays = {name: np.array(x) for name, x in to_arrays(sim, first_state(shared)).items()}
        known = self.users >= 0
        for name in self.names:
            for leaf, _ in self._leaves(name):
                if name in storage.records:
                    arrays[f"shared/{leaf}"][known] = self._arrays[f"shared/{leaf}"][self.users[known]]
                elif name in storage.private:
                    self._copy_private(leaf, storage[name].history_only, sim.bounds, arrays)
        return from_arrays(sim, arrays, with_probes=True)

    @cached_property
    def _arrays(self) -> Arrays:
        """The earlier run's, without the rows of the items and the features that have been forgotten since."""
        arrays = dict(self.earlier.arrays)
        prefixes = "shared/", *(f"clients/{i}/private/" for i in range(len(self.earlier.bounds)))
        for name in self.plan.storage.own if self._staying else ():
            for (leaf, shape), prefix in product(self._wanted_shapes(name).items(), prefixes):
                if prefix + leaf in arrays:
                    arrays[prefix + leaf] = self._narrowed(arrays[prefix + leaf], shape)
        return arrays

    @cached_property
    def _staying(self) -> list[np.ndarray]:
        """Marks of what this run still has of the earlier one's items and features, if it lacks any."""
        before = self.earlier.data
        names = [(before.item_ids, self.data.item_ids)]
        for role in ("item", "user"):
            old, new = (getattr(x, f"encoded_{role}s") for x in (before, self.data))
            names += [(old.names, new.names)] if old and new else []
        return [stays for old, new in names if not (stays := pd.Index(old).isin(new)).all()]

    def _narrowed(self, array: np.ndarray, shape: list[Any]) -> np.ndarray:
        """An axis is one of items or of features if its old and its new length are both theirs, and no other's."""
        for axis in range(-min(len(shape), array.ndim), 0):
            fitting = [x for x in self._staying if (len(x), x.sum()) == (array.shape[axis], shape[axis])]
            array = array.compress(fitting[0], axis) if len(fitting) == 1 else array
        return array

    def _leaves(self, name: str) -> Iterator[tuple[str, Any]]:
        """A parameter's leaves by their stored names, as one client holds them."""
        shapes = {name: self.plan.storage[name].shapes(self.plan.items)}
        return ((leaf_name(path), x) for path, x in jax.tree.leaves_with_path(shapes) if x.size)

    def _wanted_shapes(self, name: str) -> dict[str, list[Any]]:
        kind = self.plan.storage[name]
        return {
            leaf: ["history", *x.shape[1:]] if kind.history_only else list(x.shape) for leaf, x in self._leaves(name)
        }

    def _stored_shapes(self, name: str) -> dict[str, list[Any]]:
        kind = self.plan.storage[name]
        prefix = "shared/" if kind.shared else "clients/0/private/"
        shapes = {}
        for key, x in self._arrays.items():
            if f"{key}/".startswith(f"{prefix}{name}/") and x.size:
                shape: list[Any] = list(x.shape[1:] if kind.per_client or not kind.shared else x.shape)
                of_history = kind.history_only and shape[:1] == self.earlier.bounds[:1]
                shapes[key.removeprefix(prefix)] = ["history", *shape[1:]] if of_history else shape
        return shapes

    def _shared(self, name: str) -> Any:
        def stored(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
            found = self._arrays.get(f"shared/{leaf_name(path)}", np.zeros(like.shape))
            return found.view(like.dtype) if found.dtype.kind == "V" else found.astype(like.dtype)

        return jax.tree.map_with_path(stored, {name: self.plan.storage[name].shapes(self.plan.items)})[name]

    def _copy_private(self, leaf: str, of_history: bool, bounds: list[int], arrays: dict[str, np.ndarray]) -> None:
        classes = np.searchsorted(bounds, self.data.train.sizes)
        for i in range(len(bounds)):
            users = np.flatnonzero(classes == i)
            target = arrays[f"clients/{i}/private/{leaf}"]
            for j, members in enumerate(self.earlier.members):
                places = pd.Index(members).get_indexer(self.users[users])
                slots = np.flatnonzero(places >= 0)
                if not len(slots):
                    continue
                source = self._arrays[f"clients/{j}/private/{leaf}"]
                if of_history:
                    new, old = self._same_items(users[slots], target.shape[1], source.shape[1])
                    target[slots[new[0]], new[1]] = source[places[slots][old[0]], old[1]]
                else:
                    target[slots] = source[places[slots]]

    def _same_items(self, users: np.ndarray, width: int, old_width: int) -> tuple[Any, Any]:
        """Where the items that both histories of these users have stand now, and stood before: each as (user, row)."""
        owners = np.arange(len(users), dtype=np.int64)[:, None] << 32
        earlier = self.earlier.data
        numbers_then = pd.Index(earlier.item_ids).get_indexer(self.data.item_ids)[self.data.train.items]
        now = owners + self.data.train.padded(users, width, earlier.items, numbers_then)
        before = owners + earlier.train.padded(self.users[users], old_width, earlier.items + 1)
        _, new, old = np.intersect1d(now, before, return_indices=True)
        return np.divmod(new, width), np.divmod(old, old_width)


def _listed(shapes: dict[str, list[Any]]) -> str:
    return ", ".join(f"{leaf} of shape [{', '.join(map(str, shape))}]" for leaf, shape in shapes.items())
