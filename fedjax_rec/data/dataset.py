"""A split data set: who holds which items for training, validation and test."""

import hashlib
import html
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, KeyValues

from .features.table import Encoded, Features
from .notes import Note

CANDIDATES = 99
BESIDE_THE_SPLIT = ("order", "ratings", "item_features", "user_features", "silo_of")
NOTHING_HELD_OUT = "data.split=none holds nothing out, so there are no metrics. Choose another split for this."


@dataclass(frozen=True)
class ItemLists:
    """A sorted list of item numbers for each user, end to end."""

    starts: np.ndarray  # [users + 1]
    items: np.ndarray  # [pairs]

    @classmethod
    def from_pairs(cls, users: np.ndarray, items: np.ndarray, count: int) -> Self:
        """From distinct pairs sorted by user and then by item, for `count` users."""
        starts = np.cumulative_sum(np.bincount(users, minlength=count), include_initial=True)
        return cls(starts, items.astype(np.int32))

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(np.zeros(count + 1, np.int64), np.zeros(0, np.int32))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def owners(self) -> np.ndarray:
        """The user of each entry of `items`."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    def __getitem__(self, user: int) -> np.ndarray:
        return self.items[self.starts[user] : self.starts[user + 1]]

    def __or__(self, other: Self) -> Self:
        """Each user's two lists, which share no item, as one."""
        pairs = np.concatenate([self.pairs(), other.pairs()])
        pairs.sort()
        return type(self)(self.starts + other.starts, pairs.astype(np.int32))

    def pairs(self) -> np.ndarray:
        """Each pair as user·2³² + item, in rising order."""
        return (self.owners().astype(np.int64) << 32) | self.items

    def __sub__(self, other: Self) -> Self:
        """Each user's items that are not in their other list."""
        return self.where(~np.isin(self.pairs(), other.pairs()))

    def where(self, marked: np.ndarray) -> Self:
        """The same users, with only the `marked` entries of `items`."""
        return self.from_pairs(self.owners()[marked], self.items[marked], len(self.sizes))

    def matrix(self, items: int) -> "scipy.sparse.csr_array":
        """`[users, items]`, true where a user has an item."""
        return scipy.sparse.csr_array(
            (np.ones(len(self.items), bool), self.items, self.starts), shape=(len(self.sizes), items)
        )

    def padded(self, users: np.ndarray, width: int, fill: int, values: np.ndarray | None = None) -> np.ndarray:
        """The lists of `users` as `[users, width]`. User -1 has an empty list. `values` stand in for the items."""
        values = self.items if values is None else values
        real = np.arange(width) < np.where(users >= 0, self.sizes[users], 0)[:, None]
        rows, columns = np.nonzero(real)
        table = np.full(real.shape, fill, values.dtype)
        table[real] = values[self.starts[users][rows] + columns]
        return table


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What `fr.load` returns. Users and items are numbered by their place in `user_ids` and `item_ids`.

    Attributes:
        user_ids: `[users]`, each user's id as text.
        item_ids: `[items]`, each item's id as text.
        train: each user's training items. `train[user]` is a sorted array, and `train.matrix(items)` is `[users,
            items]`.
        validation: each user's validation items, in the same form.
        test: each user's test items, in the same form.
        notes: how the source was read, and what was merged or dropped.
        item_features: if it has any. `encoded_items` has them as a model gets them: `sparse`, `numbers` and `names`.
        user_features: likewise, with `encoded_users`.
        silo_of: `[users]`, each user's silo, if it has silos. That is a place in `silo_ids`.

    Examples:
        >>> data.item_ids[data.train[0]], data.fingerprint
    """

    user_ids: np.ndarray
    item_ids: np.ndarray
    train: ItemLists
    validation: ItemLists
    test: ItemLists
    seed: int = 0
    notes: tuple[str, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)  # the `data.*` keys that made it
    candidates: Mapping[str, ItemLists] = field(default_factory=dict)  # for a part whose files bring their own
    sampled: int = CANDIDATES  # the negatives that are drawn for a held-out item
    order: np.ndarray | None = None  # for each of `train.items`, how many of its user's training items are earlier
    whole_order: np.ndarray | None = None  # the same for `touched`
    ratings: np.ndarray | None = None  # for each of `touched.items`
    item_features: Features | None = None
    user_features: Features | None = None
    id_names: Mapping[str, str] = field(default_factory=dict)  # of the log's columns for `user` and `item`
    silo_of: np.ndarray | None = None
    silo_ids: np.ndarray | None = None

    @property
    def users(self) -> int:
        return len(self.user_ids)

    @property
    def items(self) -> int:
        return len(self.item_ids)

    @property
    def interactions(self) -> int:
        return len(self.train.items) + len(self.validation.items) + len(self.test.items)

    @cached_property
    def touched(self) -> ItemLists:
        """Every item of each user, held out or not."""
        return self.train | (self.validation | self.test)

    @cached_property
    def forgotten(self) -> np.ndarray:
        """`[users]`, true for the empty place of a user whom `fr.forget` erased."""
        return self.train.sizes + self.validation.sizes + self.test.sizes == 0

    @cached_property
    def as_clients(self) -> "Dataset":
        """With each silo in the place of a user, holding all of its users' training items. Without silos, itself."""
        if self.silo_of is None or self.silo_ids is None:
            return self
        pairs = np.unique((self.silo_of[self.train.owners()].astype(np.int64) << 32) | self.train.items)
        count = len(self.silo_ids)
        nothing = ItemLists.empty(count)
        train = ItemLists.from_pairs(pairs >> 32, pairs, count)
        return Dataset(self.silo_ids, self.item_ids, train, nothing, nothing, self.seed)

    @property
    def has_held_out(self) -> bool:
        """False under `data.split=none`."""
        return len(self.test.items) > 0

    def unsplit(self) -> "Dataset":
        """The same users and items, with each user's whole history to train on."""
        nothing = ItemLists.empty(self.users)
        return replace(
            self, train=self.touched, validation=nothing, test=nothing, candidates={}, order=self.whole_order
        )

    def with_lists(self, change: Callable[[ItemLists], ItemLists]) -> "Dataset":
        """With that change to each part of the split, and to the candidates."""
        return replace(
            self,
            train=change(self.train),
            validation=change(self.validation),
            test=change(self.test),
            candidates={part: change(lists) for part, lists in self.candidates.items()},
        )

    def where(self, stays: Callable[[ItemLists], np.ndarray]) -> "Dataset":
        """With only the pairs that `stays` marks in each list, and with their order and their ratings."""
        lists_of = {"order": self.train, "whole_order": self.touched, "ratings": self.touched}
        arrays = {name: x[stays(lists)] for name, lists in lists_of.items() if (x := getattr(self, name)) is not None}
        return replace(self.with_lists(lambda lists: lists.where(stays(lists))), **arrays)

    def ratings_of(self, lists: ItemLists) -> np.ndarray:
        """Under `data.feedback=ratings`, the rating of each of `lists.items`, as in `data.ratings_of(data.train)`."""
        return self.ratings_at(lists.pairs())

    def ratings_at(self, pairs: np.ndarray) -> np.ndarray:
        if self.ratings is None:
            raise InputError("This data has no ratings. Load it with data.feedback=ratings.")
        return self.ratings[np.searchsorted(self.touched.pairs(), pairs)]

    @cached_property
    def rating_range(self) -> tuple[float, float]:
        """That of `data.rating_range`, or else the lowest and the highest training rating."""
        ratings = self.ratings_of(self.train)
        return declared_range(self.config) or (float(ratings.min()), float(ratings.max()))

    @cached_property
    def new_items(self) -> np.ndarray:
        """`[items]`, true for those that nobody trains on."""
        return np.bincount(self.train.items, minlength=self.items) == 0

    @cached_property
    def encoded_items(self) -> Encoded | None:
        return self.item_features.encoded(~self.new_items) if self.item_features else None

    @cached_property
    def encoded_users(self) -> Encoded | None:
        return self.user_features.encoded(self.train.sizes > 0) if self.user_features else None

    def of(self, users: np.ndarray) -> "Dataset":
        """Some of the users, in rising order, with the same catalogue and the same split."""
        theirs = self.where(lambda lists: np.isin(lists.owners(), users))
        if self.silo_of is not None and self.silo_ids is not None:
            silos, silo_of = np.unique(self.silo_of[users], return_inverse=True)
            theirs = replace(theirs, silo_of=silo_of.astype(np.int32), silo_ids=self.silo_ids[silos])
        return replace(
            theirs.with_lists(lambda lists: replace(lists, starts=lists.starts[np.concatenate([users, [-1]])])),
            user_ids=self.user_ids[users],
            user_features=self.user_features and self.user_features.of(users),
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids, the split, and the candidates or their seed: all that a result depends on."""
        sampled = [] if self.sampled == CANDIDATES else [self.sampled]
        header = json.dumps([self.user_ids.tolist(), self.item_ids.tolist(), self.seed, *sampled])
        digest = hashlib.sha256((header + " ".join(self.candidates)).encode())
        for part in (self.train, self.validation, self.test, *self.candidates.values()):
            digest.update(part.starts.astype("<i8").tobytes())
            digest.update(part.items.astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def training_digest(self) -> bytes:
        """A hash of all that clients may train on, and of nothing that is held out. No file or output holds it."""
        digest = hashlib.sha256((self.user_features.digest if self.user_features else "").encode())
        for array in (self.train.starts, self.train.items, self.order, self.silo_of):
            if array is not None:
                digest.update(array.astype("<i4").tobytes())
        if self.ratings is not None:
            digest.update(self.ratings_of(self.train).astype("<f4").tobytes())
        return digest.digest()

    def identity(self, reads: Collection[str]) -> str:
        """The fingerprint, with a hash of each thing that a run `reads` beside the split."""
        hashes = (f", {name} {x}" for name in BESIDE_THE_SPLIT if name in reads and (x := self._hash_of(name)))
        return self.fingerprint + "".join(hashes)

    def _hash_of(self, name: str) -> str | None:
        thing = getattr(self, name)
        if isinstance(thing, np.ndarray):
            return hashlib.sha256(thing.astype("<f4" if name == "ratings" else "<i4").tobytes()).hexdigest()[:16]
        return thing and thing.digest

    def ages(self) -> np.ndarray:
        """For each of `train.items`, how many of its user's training items are later. Ties share their mean."""
        if self.order is None:
            raise InputError(
                "Recency needs the order of each user's items, and this data has no times. Name a column in "
                "data.time_column, or set it to rows if the file is in time order."
            )
        owners = self.train.owners()
        moment = self.train.starts[owners] + self.order
        return (self.train.sizes[owners] - self.order - (np.bincount(moment)[moment] + 1) / 2).astype(np.float32)

    def held_out(self, part: str) -> tuple[ItemLists, ItemLists]:
        """The items of `validation` or `test`; and those, beside the training items, that are not ranked with them."""
        if part not in ("validation", "test"):
            raise InputError(f"The part must be 'validation' or 'test', not {part!r}.")
        if not self.has_held_out:
            raise InputError(NOTHING_HELD_OUT)
        return getattr(self, part), self.validation if part == "test" else ItemLists.empty(self.users)

    def notes_of(self, kind: str) -> list[Note]:
        """The notes of the kind `CHECK`, or of the kind `READ`."""
        return [note for note in self.notes if isinstance(note, Note) and note.kind == kind]

    def some_ids(self) -> str:
        """A few ids of each role, in words, which show at a glance if the two are swapped."""
        roles = self.user_ids[~self.forgotten], self.item_ids
        users, items = (", ".join(repr(str(x)[:24]) for x in ids[:2]) for ids in roles)
        return f"users such as {users} and items such as {items}"

    def summary(self) -> dict[str, Any]:
        """The `data` object of `summary.json`."""
        facts = {name: getattr(self, name) for name in ("users", "items", "interactions", "fingerprint")}
        if self.silo_of is not None:
            facts["silos"] = self.as_clients.users
        return facts if self.ratings is None else facts | {"ratings": self._hash_of("ratings")}

    def _repr_html_(self) -> str:
        sizes = self.train.sizes
        facts = {
            "users": f"{self.users:,}",
            "items": f"{self.items:,}",
            "training pairs": f"{len(self.train.items):,}",
            "validation pairs": f"{len(self.validation.items):,}",
            "test pairs": f"{len(self.test.items):,}",
            "history": f"{sizes.min():,} to {sizes.max():,}, median {np.median(sizes):g}",
            "fingerprint": self.fingerprint,
        }
        heading = html.escape(f"A data set with {self.some_ids()}")
        table = pd.DataFrame([facts]).to_html(index=False, border=0)
        return f"<p><b>{heading}</b></p>{table}<p>{'<br>'.join(map(html.escape, self.notes))}</p>"

    def __repr__(self) -> str:
        return (
            f"Dataset({self.users:,} users, {self.items:,} items, "
            f"{self.interactions:,} interactions, fingerprint {self.fingerprint})"
        )


def declared_range(config: KeyValues) -> tuple[float, float] | None:
    """The two ends in `data.rating_range`, if it is given."""
    if (text := config.get("data.rating_range")) is None:
        return None
    ends = [Key(0.0, least=-1e9, most=1e9).check("Each end of data.rating_range", x) for x in text.split("..")]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise InputError(f"data.rating_range must be LOWEST..HIGHEST, such as 1..5, not {text!r}.")
    return ends[0], ends[1]


def reads_of(identity: str | None) -> list[str]:
    """What a run with this `Dataset.identity` reads beside the split."""
    return [name for name in BESIDE_THE_SPLIT if f", {name} " in (identity or "")]
