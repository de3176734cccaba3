"""The key `init`: start a run from the parameters of an earlier one.

1. `Earlier` reads that run from a result or a folder. A folder is read without the code that made it.
2. `start_from` refuses it if it has other features, or has trained on this run's held-out items.
3. `Matched` puts its parameters in the new run's first state. Users and items are matched by id.
"""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from fedjax_rec.config import Config, Start, set_by_everyone
from fedjax_rec.data import Dataset, ItemLists
from fedjax_rec.engine import Params, Plan, Simulator, State, overrides
from fedjax_rec.engine.arrays import HISTORY
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Arrays, as_dtype, epsilon_checked, from_arrays, leaf_name, migrations, to_arrays

from .results.result import Result
from .resume import StoredRun
from .training.journal import holding

LABEL = "parameters "  # how the value of the key `init` begins, in a stored configuration
_PRIVATE_IN_ANY_FORMAT = re.compile(r"clients/(\d+/)?private/(?!copy: )")
_PRIVATE = "clients/private/"


@dataclass(frozen=True)
class Earlier:
    """A finished run to start from. `arrays` are those of its best state, under a checkpoint's names."""

    keys: dict[str, Any]
    round: int
    data: Dataset
    arrays: Arrays
    privacy: dict[str, Any]
    start: Start | None  # its own

    @classmethod
    def of(cls, source: object) -> Self:
        if isinstance(source, Result):
            if source.state is None or source.best_round is None:
                raise InputError("init is a run that diverged before its first validation, so it has no parameters.")
            return cls(
                keys=source.config,
                round=source.best_round,
                data=source.data,
                arrays=to_arrays(source.sim, source.state),
                privacy=source.privacy if source.epsilon_checked else {"epsilon_total": None},
                start=source.resolved.start,
            )
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"init is a result or the folder of a run, not a {type(source).__name__}.")
        if str(source).startswith(LABEL):
            raise InputError(f"This configuration started from the {source}. Pass that run again, as init= or --init.")
        run = StoredRun.read(Path(source))
        summary = run.summary()
        best = summary.get("best_round", 0)
        if not (checkpoint := best and holding(run.path, best)):
            raise InputError(f"init needs a run that has finished with a best round, and {run.path} holds none.")
        return cls(
            keys=dict(run.identity.keys),
            round=best,
            data=run.data(),
            arrays=checkpoint.of_round(best),
            privacy=summary["privacy"] if epsilon_checked(summary) else {"epsilon_total": None},
            start=run.start(),
        )

    @cached_property
    def label(self) -> str:
        """It tells these parameters from any others, wherever their run is kept."""
        digest = hashlib.sha256(self.data.fingerprint.encode())
        for name in sorted(self.arrays):
            if name.startswith("shared/"):
                digest.update(np.ascontiguousarray(self.arrays[name]).tobytes())
        # A sum is the same in every format, whatever the order of the clients and the zeros between them.
        private = (x for name, x in self.arrays.items() if _PRIVATE_IN_ANY_FORMAT.match(name))
        digest.update(str(sum(int(np.ascontiguousarray(x).view(np.uint8).sum()) for x in private)).encode())
        return f"{LABEL}{digest.hexdigest()[:12]} of {self.keys['method']}, round {self.round}"

    @cached_property
    def trained_on(self) -> Dataset:
        """The pairs that this run and its own start have seen. Under `published`, negatives show the held-out items."""
        data = self.data
        seen = [(data, data.touched if self.keys["protocol"] == "published" else data.train)]
        if self.start:
            seen.append((self.start.trained_on, self.start.trained_on.train))
        users, items = (
            np.unique(np.concatenate([getattr(x, ids) for x, _ in seen])) for ids in ("user_ids", "item_ids")
        )
        nothing = ItemLists.empty(len(users))
        everyone = Dataset(users, items, nothing, nothing, nothing)
        pairs = np.unique(np.concatenate([_pairs(lists, own, everyone) for own, lists in seen]))
        return replace(everyone, train=ItemLists.from_pairs(pairs >> 32, pairs, len(users)))


def _pairs(lists: ItemLists, own: Dataset, other: Dataset) -> np.ndarray:
    """As `lists.pairs()`, with `other`'s numbers for `own`'s ids. A pair with an id that it lacks is below 0."""
    users = pd.Index(other.user_ids).get_indexer(own.user_ids).astype(np.int64)
    items = pd.Index(other.item_ids).get_indexer(own.item_ids)
    return (users[lists.owners()] << 32) | items[lists.items]


def start_from(earlier: Earlier, config: Config, data: Dataset) -> Start:
    _check_items(earlier.data, data)
    _check_features(earlier.data, data, config.bind(data).reads)
    # Under `published` the negatives leak anyway, so only the earlier run's own training items count.
    _check_held_out(earlier.data if config["protocol"] == "published" else earlier.trained_on, config, data)
    return inherited_from(earlier, config, data)


def inherited_from(earlier: Earlier, config: Config, data: Dataset) -> Start:
    """`data` has no feature that the earlier run lacks."""
    matched = Matched(earlier, config.bind(data), data)
    if not matched.names:
        raise InputError(f"init is a run of {earlier.keys['method']}, which has no parameter of {config['method']}'s.")
    counts = {"users": matched.users >= 0, "items": matched.items >= 0}
    had = [f"{known.sum():,} of these {len(known):,} {role}" for role, known in counts.items() if not known.all()]
    note = f"Started from {', '.join(matched.names)} of {earlier.keys['method']} at its round {earlier.round}"
    note += f", which had {' and '.join(had)}." if had else "."
    # A stored summary may state an ε that these keys do not allow.
    privacy = {"epsilon_total": None} if set_by_everyone(earlier.keys, earlier.data) else earlier.privacy
    return Start(note=note, privacy=privacy, trained_on=earlier.trained_on, parameters=matched.placed)


def _check_items(earlier: Dataset, data: Dataset) -> None:
    if not pd.Index(data.item_ids).isin(earlier.item_ids).any():
        raise InputError(
            f"init has none of this run's items: it has ids such as {earlier.item_ids[0]!r}, and this run has ids such "
            f"as {data.item_ids[0]!r}."
        )


def _check_features(earlier: Dataset, data: Dataset, reads: set[str]) -> None:
    """A table with a row for each feature means nothing for other features, even if they are as many."""
    for role in ("item", "user"):
        before, now = (getattr(x, f"encoded_{role}s") for x in (earlier, data))
        if f"{role}_features" in reads and before and now and before.names != now.names:
            raise InputError(f"init has other {role} features, or other categories of them among its training rows.")


def _check_held_out(trained_on: Dataset, config: Config, data: Dataset) -> None:
    held_out = data.validation | data.test
    leaks = np.flatnonzero(np.isin(_pairs(held_out, data, trained_on), trained_on.train.pairs()))
    if len(leaks):
        user = data.user_ids[held_out.owners()[leaks[0]]]
        item = data.item_ids[held_out.items[leaks[0]]]
        raise InputError(
            f"init has trained on {len(leaks):,} of this run's held-out items, such as {item!r} of user {user!r}, so "
            "they would leak. Start from a run with the same split, under protocol=strict."
        )
    trained = pd.Index(data.item_ids).isin(trained_on.item_ids[~trained_on.new_items])
    seen = np.intersect1d(held_out.items, np.flatnonzero(data.new_items & trained))
    if len(seen) and (config["data.split"] == "new-items" or config["eval.items"] == "new"):
        raise InputError(
            f"init has trained on {len(seen):,} of the items that this run holds out as new, such as "
            f"{data.item_ids[seen[0]]!r}, so they would leak. Start from a run with the same split."
        )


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
    def clients(self) -> np.ndarray:
        """Likewise for each client. A silo is not matched with a user."""
        before, now = self.earlier.data.as_clients, self.plan.clients_of(self.data)
        return pd.Index(before.user_ids if self._same_clients else []).get_indexer(now.user_ids)

    @cached_property
    def items(self) -> np.ndarray:
        """Likewise for each item."""
        return pd.Index(self.earlier.data.item_ids).get_indexer(self.data.item_ids)

    @property
    def _same_clients(self) -> bool:
        return self.plan.on_silos == (self.earlier.data.silo_of is not None)

    @cached_property
    def names(self) -> list[str]:
        """It raises `InputError` if one has other shapes. What a method's `fit` gives is made anew."""
        storage = self.plan.storage
        names = []
        for name in storage.own:
            if not (self._same_clients or name == "p" or name in storage.shared):
                continue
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
        if (self.items < 0).any():
            fresh = jax.device_get(first_state({}).shared)
            known = self.items >= 0
            for name in [name for name in shared if storage[name].by_item]:
                shared[name][~known] = fresh[name][~known]
        arrays = {name: np.array(x) for name, x in to_arrays(sim, first_state(shared)).items()}
        for name in set(self.names) - shared.keys():
            places = self.users if name == "p" else self.clients
            same: Any = self._same_pairs if storage[name].history_only else (places >= 0, places[places >= 0])
            new, old = (np.ix_(x, self.items >= 0) if storage[name].declared.rows == "all" else x for x in same)
            for leaf in self._wanted_shapes(name):
                arrays[leaf][new] = as_dtype(self._arrays[leaf][old], arrays[leaf].dtype)
        return from_arrays(sim, arrays)

    @cached_property
    def _same_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the training pairs that both runs have stand now, and where they stood before."""
        before, now = self.earlier.data.as_clients, self.plan.clients_of(self.data)
        old = pd.Index(before.train.pairs()).get_indexer(_pairs(now.train, now, before))
        return old >= 0, old[old >= 0]

    @cached_property
    def _arrays(self) -> Arrays:
        """The earlier run's, with a row for each of this run's items, and without the features that are gone."""
        wanted = {leaf: shape for name in self.plan.storage.own for leaf, shape in self._wanted_shapes(name).items()}
        arrays = migrations.by_user(self.earlier.arrays, [{HISTORY: self.earlier.data.train.sizes}], wanted)
        storage = self.plan.storage
        axes = {self._prefix(x): int(x not in storage.shared) for x in storage.own if storage[x].declared.rows == "all"}

        def fitted(leaf: str, x: np.ndarray) -> np.ndarray:
            if leaf in axes and x.shape[axes[leaf] : axes[leaf] + 1] == (self.earlier.data.items,):
                x = x.take(self.items, axes[leaf])  # a new item's row is replaced later
            return self._narrowed(x, wanted.get(leaf, []))

        return {leaf: fitted(leaf, x) for leaf, x in arrays.items() if x.size}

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
