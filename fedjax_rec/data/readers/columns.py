"""Find and read the column of each role: user, item, time, rating, label and split. Every format comes here.

`Roles` guesses from the first rows what no key names, and raises a `Doubt` where a guess could be wrong.

A column that is left out must not be able to change the result. If it could, it is used when its meaning is plain.
Otherwise the table is refused, with all the keys that it needs.
"""

import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from . import looks, values
from .looks import IDS, USUAL_NAMES, has_usual_name, is_named_as_id, plain_name, reads_ratings, untyped
from .table import Table

DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")
# These are patterns of plain names.
_SPLIT = "xlabel|.*split|(sub)?set|part(ition)?|fold|phase|is(train|test|val).*"
_OF_A_ROLE = "|".join(pattern for patterns in USUAL_NAMES.values() for pattern in patterns)
_MAY_BE_ID = rf"(?!(|id|index|unnamed\d+|.*(time|date|timestamp)|{'|'.join(DATE_PARTS)}|{_SPLIT}|{_OF_A_ROLE})$).*"
_OF_MANY_ITEMS = "(cat|genre|brand|session|order|shop|seller|store|tag|author|type|class|group|country|city|device).*"
_OF_AN_EVENT = "(?!.*(signup|regist|release|publish|birth|join|upload|export)).*"  # and not of a user or an item
_TIMELY = rf"\d+|{_OF_AN_EVENT}(time.*|date.*|hour.*|at|ts)"
_FEW = 5  # values, which make a kind and no id
_ENOUGH_FOR_RATINGS = 50  # rows
_ROLES = (*IDS, "split", "time", "rating", "label", "silo")
_NO_LABEL = "(?!verified).*"  # Amazon's flag is about the review, not the purchase
_ENOUGH_FOR_REPEATS = 20  # rows


class Doubt(Exception):
    """Raised as `Doubt(reason, *candidates)`: why no column can be taken for a role, and the columns that might be."""

    def advice(self, role: str) -> str:
        reason, *candidates = self.args
        settings = " or ".join(f"data.{role}_column={x.place + 1}" for x in candidates)
        cure = f"{settings} to take that column" if settings else f"data.{role}_column"
        return f"As to the {role}, {reason}. Set {cure}."


class Column(list[str]):
    """A column's first values, as text."""

    def __init__(self, place: int, cells: pd.Series, unnamed: bool) -> None:
        super().__init__(str(x).strip()[:200] for x in cells.to_numpy(object, na_value=""))
        self.place = place
        self.label = "" if unnamed else str(cells.name)
        self.name = plain_name(cells.name)
        self.distinct = len(set(self))

    def __str__(self) -> str:
        return f"column {self.place + 1}" + (self.label and f" ({self.label[:40]!r})")


class Roles:
    """The method `id`, or else that of a role's name, gives the role's column if it has one.

    The columns before `first` number the rows.
    """

    def __init__(self, sample: pd.DataFrame, first: int, date_order: str) -> None:
        self.found: dict[str, Column] = {}
        self.unnamed = looks.counts_from_zero(sample.columns)
        self.columns = [Column(place, sample.iloc[:, place], self.unnamed) for place in range(sample.shape[1])]
        self._first = first
        self._date_order = date_order
        self._time_by_place: Column | None = None

    def free(self, name: str = ".*", test: Callable[[Column], object] = bool) -> list[Column]:
        """The columns with no role yet, with such a name and such values."""
        taken = [x.place for x in self.found.values()]
        return [
            x for x in self.columns[self._first :] if x.place not in taken and re.fullmatch(name, x.name) and test(x)
        ]

    def named(self, role: str) -> list[Column]:
        return next(filter(None, map(self.free, USUAL_NAMES[role])), [])

    def spare_ids(self) -> list[Column]:
        return self.free(test=lambda x: looks.ids(x) and not looks.ratings(x))

    def rating(self) -> Column:
        """With no header it is the only spare column of numbers. A last column that was taken for times may be it."""
        if not self.unnamed:
            return _only(self.named("rating"))
        spare = self.free(test=lambda x: looks.mostly_numbers(x) and not looks.times(x))
        rival = [self._time_by_place] if self._time_by_place and looks.ratings(self._time_by_place) else []
        return _only(sorted(spare + rival, key=looks.ratings, reverse=True))

    def label(self) -> Column | None:
        named = list(filter(looks.numbers, self.named("label")))
        return _only(named) if named else None

    def split(self) -> Column | None:
        if plain := self.named("split") or self.free(test=looks.parts):
            return _only(plain)
        if rivals := self.free(_SPLIT, lambda x: x.distinct <= 10):
            raise Doubt(f"{rivals[0]} may be a split", rivals[0])
        return None

    def time(self) -> Column | None:
        """The finest of the columns that could be meant, if the others agree with its order."""
        timed = self.free(_TIMELY, looks.times)
        others = timed + self.free(_OF_AN_EVENT, lambda x: looks.dates(x) or looks.unix_times(x))
        named = self.named("time")
        by_parts = self._date_parts()
        meant = list(filterfalse(looks.clocks, named)) or ([] if by_parts else timed or named)
        if meant:
            return self._finest(meant, others)
        if others:
            raise Doubt(f"{others[0]} looks like times", others[0])
        if len(by_parts) > 1:
            raise Doubt(
                f"{by_parts[0]['year']} and {by_parts[1]['year']} each begin a date", *(x["year"] for x in by_parts)
            )
        if by_parts:
            self.found |= by_parts[0]
        # In MovieLens it is the last of four, after a rating or a label.
        last = [x.place - self._first for x in self.free()] in ([2, 3], [3]) and "split" not in self.found
        self._time_by_place = self.free()[-1] if self.unnamed and last else None
        return self._time_by_place

    def _date_parts(self) -> list[dict[str, Column]]:
        """Each year, month and day whose names are otherwise alike, such as `date_year`, with any finer parts."""
        dates: dict[tuple[str, str], dict[str, Column]] = {}
        for column in self.free(_OF_AN_EVENT):
            if found := re.fullmatch(f"(.*?)({'|'.join(DATE_PARTS)})(.*)", column.name):
                dates.setdefault((found[1], found[3]), {})[found[2]] = column
        return [parts for parts in dates.values() if parts.keys() >= set(DATE_PARTS[:3])]

    def widen_time(self) -> None:
        """Of several dates in parts, the user names one by its year. That brings its other parts."""
        time = self.found.pop("time")
        dates = self._date_parts()
        self.found |= next((parts for parts in dates if parts["year"] is time and len(dates) > 1), {"time": time})

    def _finest(self, meant: list[Column], others: list[Column]) -> Column:
        time = max(meant + others, key=lambda x: (not looks.days(x), x.distinct))
        if not all(x is time or self._refines(time, x) for x in meant):
            if len(meant) > 1 or looks.days(meant[0]) > looks.days(time):
                raise Doubt("several columns hold times, in different orders", *meant)
            time = meant[0]
        if looks.days(time):
            if clocks := self.free(_TIMELY, looks.clocks):
                self.found["clock"] = _only(clocks)
            elif hours := self.free("hour(min)?"):
                raise Doubt(f"{time} has only the day, and {hours[0]} has the hour")
        return time

    def _refines(self, *pair: Column) -> bool:
        with suppress(InputError):
            fine, coarse = (values.times(pd.Series(x), self._date_order)[0] for x in pair)
            return all(np.diff(coarse[np.lexsort((coarse, fine))]) >= 0)
        return False

    def id(self, role: str) -> Column:
        named = self.named(role)
        if named and "artist" in named[0].name:
            named += self.free("(track|song).*")
        candidates = named or (self._by_place(role) if self.unnamed else self._by_elimination(role))
        listed = self.free(test=looks.lists)
        if listed and (
            len(candidates) != 1 or candidates[0] in listed or (self.unnamed and candidates[0] is not self.free()[0])
        ):
            raise Doubt(f"it is a table with lists in its fields, as in {listed[0]}, but a row must be one interaction")
        own = _only(candidates)

        # Only a column that was guessed, and has a rival, must look much like ids.
        rivals = [x for x in self.spare_ids() if not (named or x is own or looks.times(x))]
        few = role == "item" and len(own) >= _ENOUGH_FOR_RATINGS and own.distinct > 1 and looks.ratings(own)
        faults = {
            "holds dates": looks.dates(own),
            "holds fractions": not named and (rivals or len(self.columns) > 4) and looks.fractions(own),
            "looks like Unix times": rivals and looks.unix_times(own) and self.free(test=looks.times) == [own],
            "looks like ratings": few and any(x.distinct > 20 for x in rivals),
        }
        if fault := next(filter(faults.get, faults), None):
            raise Doubt(f"{own} {fault}")
        return own

    def _by_place(self, role: str) -> list[Column]:
        """The next free column. If dates stand in an id's place, the ids are the columns that could be ids."""
        first = self.free(test=lambda x: not looks.parts(x))[:1]
        if not any(map(looks.dates, first)):
            return first
        could = self.spare_ids() or self.free(test=looks.ids)
        return could[:1] if role == "user" and len(could) == 2 - ("item" in self.found) else could

    def _by_elimination(self, role: str) -> list[Column]:
        """If the other id is known: the columns that could be this one, or of those, the one that is called an id."""
        [other] = set(IDS) - {role}
        free = self.free(_MAY_BE_ID, looks.ids) if other in self.found or self.named(other) else []
        # Words with more values than such an id may be the finer thing, as a product's name is beside its category.
        words = max((x.distinct for x in filterfalse(looks.numbers, free)), default=0)
        called = [x for x in free if is_named_as_id(x.name)]
        plain = (
            len(called) == 1 and max(called[0].distinct, _FEW) >= words and not re.match(_OF_MANY_ITEMS, called[0].name)
        )
        return called if plain else free


def _only(candidates: list[Column]) -> Column:
    if len(candidates) != 1:
        reason = f"{' and '.join(map(str, candidates))} could each be it" if candidates else "nothing shows it"
        raise Doubt(reason, *candidates)
    return candidates[0]


def read_columns(table: Table, config: KeyValues, first: int) -> tuple[pd.DataFrame, dict[str, str], list[str]]:
    """A column for each role, what each is called, and notes. Columns before `first` number the rows."""
    roles = Roles(table.sample, first, config["data.date_order"])
    found = roles.found
    labels = [x.label for x in roles.columns]
    shape = f"it has {len(labels)} columns and no header" if roles.unnamed else f"its columns are {str(labels)[:400]}"
    if table.sample.empty:
        raise InputError(f"{table.name} has no rows of data.")
    if len(roles.columns) < 2:
        raise InputError(f"{table.name} does not look like a table: {shape}. Set data.separator, or data.layout=lists.")
    if config["data.rating_column"] and not reads_ratings(config):
        raise InputError("data.rating_column is used only by data.min_rating, or with data.feedback=ratings.")

    given = {role: name for role in _ROLES if (name := config.get(f"data.{role}_column"))}
    for role, name in given.items():
        columns = [x for x in roles.columns if name in (x.label, untyped(x.label))]
        columns = columns or [x for x in roles.columns if name == str(x.place + 1)]
        if len(columns) == 1 and all(x is not columns[0] for x in found.values()):
            found[role] = columns[0]
        elif role in (*IDS, "rating", "silo") or name not in ("none", "rows"):
            raise InputError(
                f"data.{role}_column={name!r} is not the name, or the number from 1, of one column of {table.name} "
                f"that has no other role: {shape}."
            )
    if "time" in found:
        roles.widen_time()
    doubts: dict[str, Doubt] = {}
    for role in _ROLES:
        to_guess = role not in (*given, "silo") and (role != "rating" or reads_ratings(config))
        try:
            if to_guess and (column := roles.id(role) if role in IDS else getattr(roles, role)()):
                found[role] = column
        except Doubt as doubt:
            doubts[role] = doubt

    # Only all the rows can show a label, or an item that never repeats.
    flags = [] if "label" in given | found else roles.free(_NO_LABEL, looks.flags)
    frame = table.read({role: x.place for role, x in (found | {str(x): x for x in flags}).items()} or {0: 0})
    for flag in flags:
        if _may_be_label(frame[str(flag)], frame.get("user", lambda _: 0)):
            doubts["label"] = Doubt(f"{flag} holds 0 and 1, and its zeros may be no interactions", flag)
    if "item" in found.keys() - given.keys() and "user" in found and _never_repeats(frame, roles):
        doubts["item"] = Doubt(f"{found['item']} has no value twice")
    if doubts:
        advice = " ".join(doubt.advice(role) for role, doubt in doubts.items())
        if doubts.keys() - IDS:
            advice += " For a time, a label or a split, `none` says that there is none."
        raise InputError(f"Cannot tell the columns of {table.name} apart: {shape}. {advice}")

    notes = [f"{role}: {x}" for role, x in found.items()]
    if first:
        notes.append("left out column 1, which numbers the rows")
    if unread := roles.free():
        notes.append(f"not read: {textwrap.shorten(', '.join(map(str, unread)), 300)}")
    return frame[list(found)], {role: x.label or f"column {x.place + 1}" for role, x in found.items()}, notes


def _may_be_label(column: pd.Series, users: Any) -> bool:
    """Whether a column has 0 and 1, and little else, and is no attribute of the users."""
    kinds = pd.Series(values.matches(column, looks.NO, looks.YES), column.index)
    flag = kinds[kinds >= 0]
    return len(flag) > 0.9 * len(kinds) and flag.groupby(users, observed=True).nunique().max() > 1


def _never_repeats(frame: pd.DataFrame, roles: Roles) -> bool:
    """Whether a guessed item column is more like a review's id, where another column could be meant."""
    rivalled = roles.spare_ids() if roles.unnamed else not has_usual_name(roles.found["item"].name, "item")
    enough = len(frame) >= _ENOUGH_FOR_REPEATS
    return bool(rivalled) and enough and frame["user"].nunique() > 2 and frame["item"].is_unique
