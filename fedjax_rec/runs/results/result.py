"""What a run gives back."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from rich.filesize import decimal

from fedjax_rec.config import Config
from fedjax_rec.data import CHECK, NOTHING_HELD_OUT, READ, Dataset
from fedjax_rec.data.candidates import new_pool, within
from fedjax_rec.engine import Simulator, State
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import evaluated_users
from fedjax_rec.evaluation.groups import Trait, activity_groups, feature_groups, traits_of
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.key import Key, as_list
from fedjax_rec.noise.accounting import brief_statement
from fedjax_rec.reports import Figure, Report, TableAndNotes, with_margin
from fedjax_rec.storage import SUMMARY_FORMAT, devices_in_words

from .by_client import ByClient
from .by_group import group_table
from .divergence import Divergence, describe_divergence
from .embeddings import Embeddings, embeddings_of
from .recommending import Recommender
from .traffic import Traffic, describe_clipping, describe_traffic

PROTOCOLS = {
    "strict": "Protocol strict: training never saw the held-out items.",
    "published": "Protocol published: it LEAKS the held-out items into training, as negatives avoid them. "
    "Use it only to reproduce published tables.",
}
_IDLE_BUFFER = 0.01
NO_RANKS = Ranks(*np.zeros((4, 0), int))
_MOST_REMARKS = 3
_UNTRAINED = (
    "UNTRAINED: too few uploads arrived for the server ever to step, so the metrics say nothing of the method. "
    "Give more rounds or a larger participation, or a lower network.dropout or server.buffer."
)


class Note(NamedTuple):
    kind: str  # whether it holds for this `run` alone, for all of its `setting`, or states its `privacy`
    text: str


def with_null(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """For JSON, which has no NaN."""
    return json.loads(json.dumps(metrics), parse_constant=lambda _: None)


def with_nan(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: with_nan(x) if isinstance(x, Mapping) else math.nan if x is None else x for name, x in metrics.items()
    }


@dataclass(frozen=True, repr=False, eq=False)
class Result(Report):
    """A finished run. `test`, `validation`, `ranks` and `state` belong to the round that validated best.

    Under `privacy.epsilon_total` or `data.split=none` that is the last round. An attack's `er@10` is always the last's.

    Attributes:
        status: `ok`, `diverged`, or `untrained` if the server never stepped on an upload.
        config: the value of every key.
        history: a row a round, with means over the cohort and the `val_` metrics.
        test: each test metric. They are NaN if the run diverged before it had a best round.
        standard_error: of each test metric, over users.
        validation: each validation metric.
        baselines: the test metrics of `popularity`, and on ratings those of `biases`.
        chosen: the value that validation gave each key that was `auto`.
        privacy: `epsilon_per_round`, `epsilon_total`, and the guarantee's terms.
        bytes: what a client and a round upload and download.
        timing: `compile_s` and `round_s`.
        sim: the simulator.
        state: the state of the best round.
        divergence: if the run diverged, its `round`, `user`, `number`, `stage`, `parameter`, `clients` and `grew_to`.
        last_finite: the state with which that round began, unless the result was loaded.

    Examples:
        >>> result.test["ndcg@10"], result.by_activity(), result.recommend(data.user_ids[0], k=3)
    """

    status: str
    config: dict[str, Any]
    data: Dataset
    history: pd.DataFrame
    best_round: int | None
    test: dict[str, float]
    standard_error: dict[str, float]
    validation: dict[str, float]
    baselines: dict[str, dict[str, float]]
    chosen: dict[str, float]
    privacy: dict[str, Any]
    bytes: Traffic
    timing: dict[str, float]
    environment: dict[str, Any]
    sim: Simulator
    state: State | None
    test_ranks: Ranks | None
    popularity_ranks: Ranks | None  # its ranks in the test, with the biases' predictions; unless it was loaded
    resolved: Config
    by_client: ByClient
    divergence: Divergence | None
    last_finite: State | None = None
    epsilon_checked: bool = True  # false for a folder so old that its ε may not hold

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row for each client and measured round: `round`, `user`, its `history`'s length, and the probes' values.

        With silos, `user` has a silo's id, and its history has each of its users' items once.
        """
        return self.by_client.table(self._clients)

    @property
    def _clients(self) -> Dataset:
        return self.sim.plan.clients_of(self.data)

    @property
    def exact(self) -> bool:
        """False if users were forgotten, but the run started from parameters that they may have trained."""
        return not (self._forgotten and self.resolved.start)

    @property
    def _forgotten(self) -> int:
        """How many users. One that only the run's start had leaves no place in the data."""
        return self.config.get("data.forgotten", int(self.data.forgotten.sum()))

    @cached_property
    def _evaluated(self) -> np.ndarray:
        """The users of the test."""
        if not self.data.has_held_out:
            return np.zeros(0, int)
        return evaluated_users(self.data, "test", self.config["eval.users"], self.config["eval.items"])

    @cached_property
    def _pool(self) -> np.ndarray | None:
        return new_pool(self.data, "test", self.config["eval.items"]) if self.data.has_held_out else None

    @cached_property
    def traits(self) -> dict[str, Trait]:
        return traits_of(self.data, self._evaluated)

    @cached_property
    def recommender(self) -> Recommender:
        if self.state is None:
            raise InputError("This run diverged before its first validation, so it has nothing to recommend.")
        return Recommender(self.resolved.replace(self.chosen), self.data, self.sim, self.state)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row for each test item, with the length of its user's training history and its two ranks, from 1.

        On ratings it also has the `rating` and the `prediction`.
        """
        ranks = self.test_ranks or NO_RANKS
        ids = {"user": self.data.user_ids[ranks.users], "item": self.data.item_ids[ranks.items]}
        numbers = {"history": self.data.train.sizes[ranks.users], "rank": ranks.sampled, "full_rank": ranks.full}
        table = pd.DataFrame(ids | {name: column.astype(np.int32) for name, column in numbers.items()})
        return table if ranks.ratings is None else table.assign(rating=ranks.ratings, prediction=ranks.predictions)

    def recommend(
        self, user: str | int | None = None, k: int = 10, *, items: Iterable[object] | None = None
    ) -> pd.DataFrame:
        """The `k` best-scored items that a user has never touched, with their scores.

        Give a `user` of the data, or the `items` of someone new, the oldest first. With neither, it gives every
        user's list, with the columns user, rank, item and score. On ratings, `items` maps each item to its rating.
        A list follows the user's whole history, the held-out items too. The server's parameters stay as trained.
        A method that reads item features also ranks the items that have features and no interaction.
        """
        k = Key(1, least=1).check("k", k)
        if isinstance(items, str) or (user is not None and items is not None):
            raise InputError("Give either a user, or a list of the items of someone new.")
        if items is not None:
            return self.recommender.for_newcomer(items, k)
        return self.recommender.for_everyone(k) if user is None else self.recommender.for_user(str(user), k)

    def embeddings(self) -> Embeddings:
        """`users` and `items`, two DataFrames by id, whose inner products are the scores that `recommend` gives.

        It raises `InputError` for a method whose score is no such product.
        """
        return embeddings_of(self.recommender)

    def by_activity(
        self, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """A test metric by the length of the training history, in about equal `groups` or up to each of `bounds`."""
        ranks = self._tested()
        metric = metric or next(iter(self.test))
        masks, rows = zip(*activity_groups(self.data.train.sizes[self._evaluated], groups, bounds), strict=True)
        return pd.DataFrame(rows).assign(
            **{metric: [x.mean() for x in ranks.of_groups(masks, self.config["eval.k"], metric)]}
        )

    def by_group(
        self, column: str, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """A test metric by a feature of the users. A number is cut into about equal `groups`, or at `bounds`.

        `_ci` is the half-width of a 95% interval over the group's users. `gap` is its difference from all other users,
        and `p` is Welch's test of that gap, after Holm's correction if there are more than two groups.
        """
        ranks = self._tested()
        found = feature_groups(self.traits, column, groups, bounds)
        return group_table([ranks], self.config["eval.k"], metric or next(iter(self.test)), found)

    def by_silo(self) -> pd.DataFrame:
        """A row for each silo, with the number of its tested `users` and their mean of each test metric."""
        if self.data.silo_of is None:
            raise InputError("This run's data has no silos. Set data.silos or data.silo_column.")
        by_user = pd.DataFrame(self._tested().per_user(self.config["eval.k"]))
        silos = by_user.groupby(self.data.silo_of[self._evaluated])
        table = silos.size().to_frame("users").join(silos.mean())
        table.insert(0, "silo", self.data.as_clients.user_ids[table.index])
        return table.reset_index(drop=True)

    def _worst_silo(self) -> str:
        table = self.by_silo()
        metric = self.resolved.selection if self.resolved.selection in table else table.columns[2]
        worst = table.loc[table[metric].idxmin()]
        return (
            f"Over the {len(table):,} silos, {metric} has a mean of {table[metric].mean():.4f}. The worst is silo "
            f"{worst['silo']!r}, with {worst[metric]:.4f} over its {worst['users']:,} users."
        )

    def _tested(self) -> Ranks:
        if not self.data.has_held_out:
            raise InputError(NOTHING_HELD_OUT)
        if self.test_ranks is None:
            raise InputError("This run diverged before its first validation, so it has no test.")
        return self.test_ranks

    def plot(self) -> Figure:
        """The learning curve: validation metrics and training loss by round."""
        from .plots import learning_curve

        return learning_curve(self)

    def plot_embeddings(self) -> Figure:
        """The items and the users, projected on the items' two principal axes."""
        from .plots import projected_embeddings

        return projected_embeddings(self)

    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`."""
        return {
            "format": SUMMARY_FORMAT,
            "status": self.status,
            "method": self.config["method"],
            "protocol": self.config["protocol"],
            "best_round": self.best_round,
            "divergence": self.divergence and asdict(self.divergence),
            "data": self.data.summary(),
            "forgotten": {"users": self._forgotten, "exact": self.exact},
            "evaluated_users": len(self._evaluated),
            "test": with_null(self.test),
            "standard_error": with_null(self.standard_error),
            "validation": with_null(self.validation),
            "chosen": self.chosen,
            "baselines": with_null(self.baselines),
            "privacy": self.privacy,
            "bytes": self.bytes,
            "timing": self.timing,
            "environment": self.environment,
            "notes": self.notes(),
            "note_kinds": [note.kind for note in self._notes()],
            "data_notes": list(self.data.notes),
        }

    def title(self) -> str:
        name = self.config["method"]
        data = self.data
        users = np.count_nonzero(~data.forgotten)
        tested = "test" if len(self._evaluated) == users else f"test of {len(self._evaluated):,} users"
        end = f"{tested} at round {self.best_round} of {self.config['rounds']}" if self.test_ranks else "no test"
        end = end if self.status == "ok" else f"{self.status}; {end}"
        silos = "" if self._clients is data else f" in {self._clients.users:,} silo{'s' * (self._clients.users > 1)}"
        return f"{name} on {users:,} users{silos} and {data.items:,} items: {end}"

    def table(self) -> pd.DataFrame:
        """The test metrics beside the baselines', as text."""
        ours = [with_margin(self.test[name], self.standard_error[name]) for name in self.test]
        columns = {self.config["method"]: ours}
        for baseline, values in self.baselines.items():
            columns.setdefault(baseline, [f"{values[name]:.4f}" if name in values else "" for name in self.test])
        return pd.DataFrame(columns, index=list(self.test))

    def notes(self) -> list[str]:
        """All that a reader should know to use the numbers. A run prints the first few."""
        return [note.text for note in self._notes()]

    def _notes(self) -> list[Note]:
        warnings = [Note("setting" if self.status == "untrained" else "run", text) for text in self._warnings()]
        return [
            *warnings,
            Note("setting", self._protocol()),
            Note("privacy", self.privacy["statement"]),
            *self._remarks(),
        ]

    def _protocol(self) -> str:
        if not self.data.has_held_out:
            return f"Trained on everything, so there are no metrics. The result is round {self.best_round}."
        return PROTOCOLS[self.config["protocol"]]

    def _warnings(self) -> list[str]:
        if self.status == "untrained":
            return [_UNTRAINED]
        if self.status == "ok":
            return []
        cause = describe_divergence(self.divergence, len(self.history), self.resolved, self.data)
        kept = f" The metrics and the weights are those of round {self.best_round}." if self.best_round else ""
        return [cause + kept]

    def _remarks(self) -> Iterator[Note]:
        """The most pressing first."""
        data = self.data
        of_setting = partial(Note, "setting")
        if self._forgotten:
            yield of_setting(self._forgetting())
        if self._clients is not data and self._clients.users > 1 and self.test_ranks:
            yield Note("run", self._worst_silo())
        if not data.has_held_out and (unchosen := self._left_at_defaults()):
            yield of_setting(f"Validation could not choose {unchosen}. `retrain` takes an earlier run's choice.")
        for note in data.notes_of(CHECK):
            yield of_setting(f"Check the data: {note.removeprefix(CHECK)}.")
        if self.config["eval.context"] == "validation" and data.has_held_out:
            yield of_setting("With eval.context=validation, a client also holds its validation items at the test.")
        if (pool := self._pool) is not None:
            k = as_list(self.config["eval.k"])[0]
            yield of_setting(
                f"With eval.items=new, only the test's {len(pool):,} new items are ranked. "
                f"By chance, full_hr@{k} is about {min(k / len(pool), 1):.2g}; popularity ties them all, and so misses."
            )
        if "user_features" in self.resolved.bind(data).reads and self.privacy["epsilon_total"] is None:
            yield of_setting(
                "A user's features are never sent as such, but an upload without noise can give them away."
            )
        for key in self.resolved.within_data():
            if self.config[key] == min(data.users, data.items):
                yield of_setting(
                    f"{key} is lowered to {self.config[key]:,}, since the data has no more users or items."
                )
        if self.resolved.start:
            yield of_setting(self.resolved.start.note)
        if self.by_client.pieces and (kept := self._values_kept()):
            yield of_setting(f"The values for each client are those {' and '.join(kept)}.")
        if (delta := self.privacy.get("delta")) and delta >= 1 / self._clients.users:
            yield of_setting(
                f"δ = {delta:g} is not below 1 over the {self._clients.users:,} users. Lower privacy.delta."
            )
        for transform in self.resolved.bind(data).transforms:
            if remark := transform.note():
                yield of_setting(remark)
        if len(self._evaluated) < np.count_nonzero(within(data.test, self._pool).sizes):
            yield of_setting(f"Evaluated on a fixed sample of {len(self._evaluated):,} of the {data.users:,} users.")
        if self.status == "ok" and len(self.history) < self.config["rounds"]:
            yield Note("run", f"Stopped early, after round {len(self.history)}.")
        yield from map(of_setting, self._candidates())
        if any(name.startswith("er@") for name in self.test):
            yield of_setting("The exposure er is that of the last round, since the best may come before the attack.")
        if self.chosen:
            yield Note("run", f"Validation chose {' and '.join(f'{key}={x:g}' for key, x in self.chosen.items())}.")
        if "buffer_ratio" in self.history and self.history["buffer_ratio"].max() < _IDLE_BUFFER:
            yield of_setting(
                f"The buffer is idle: it stays below {_IDLE_BUFFER:.0%} of the item rows' size, so its rank hardly "
                "matters. To study it, raise buffer.lr."
            )

    def _left_at_defaults(self) -> str:
        """The keys that the preset leaves to validation, and that were not given."""
        config = self.resolved
        return " and ".join(key for key, x in config.preset.items() if x == "auto" and key not in config.given)

    def _forgetting(self) -> str:
        count = self._forgotten
        whom = f"{count:,} users" if count > 1 else "one user"
        if not self.exact:
            return f"It has forgotten {whom}, but NOT EXACTLY: it started from parameters that they may have trained."
        note = f"It has forgotten {whom} exactly: this is the run in which they never took part."
        if "data.silo_alpha" in self.config:
            note += " The others stay in their silos, though everyone's tastes chose those."
        if self.privacy["epsilon_total"] is None:
            return note
        return f"{note} The ε is this run's alone. For whoever has the earlier run too, the two add up."

    def _candidates(self) -> Iterator[str]:
        data = self.data
        pool = self._pool
        untouched = (data.items if pool is None else len(pool)) - within(data.touched, pool).sizes[self._evaluated]
        if "test" in data.candidates and pool is None:
            yield "The sampled metrics use the candidates in the data's own files."
        elif short := (untouched < data.sampled).sum():
            yield f"{short:,} users have fewer than {data.sampled} untouched items, and so fewer candidates."

    def _values_kept(self) -> list[str]:
        """The ways in which `clients` has less than the history summarises."""
        most = self.config["observe.users"]
        every = self.config["observe.every"]
        kept = []
        if 0 < most < self._clients.users:
            kept.append(f"of a fixed sample of {most:,} of the {self._clients.users:,} users (observe.users)")
        if every > 1:
            kept.append(f"of one round in {every} (observe.every)")
        return kept

    def details(self) -> list[str]:
        """The uploads' norms, the traffic and the times, in words."""
        clipping = self.privacy.get("clipping")
        return [*([describe_clipping(clipping)] if clipping else []), describe_traffic(self.bytes), self._times()]

    def _times(self) -> str:
        times = "Compiled in {compile_s:.1f} s; {round_s:.3f} s a round".format(**self.timing)
        return f"{times} on {devices_in_words(self.environment)}."

    def heading(self) -> str:
        return self.title()

    def as_text(self) -> TableAndNotes:
        table = self.table()
        validation = [f"{self.validation[name]:.4f}" if name in self.validation else "" for name in table.index]
        table = table.set_axis(["test ± s.e.", "popularity's test", "biases' test"][: table.shape[1]], axis=1)
        table.insert(0, "validation", validation)
        source = os.path.basename(self.config["data.source"])
        lines = [
            f"Data: {source}, with {self.data.some_ids()}.",
            self._times(),
            self._protocol(),
            self._privacy_in_brief(),
        ]
        if upload := self.bytes["upload_per_client"]:
            lines[1] += f" A client uploads {decimal(upload)} a round."
        lines += self._what_was_read()
        remarks = [note.text for note in self._remarks()]
        if self.data.has_held_out:
            legend = f"hr and ndcg rank a held-out item among {self.data.sampled} sampled items; full_, among all."
            checks = len(self.data.notes_of(CHECK))  # each changes what a score means
            remarks = [*remarks, legend][: max(checks + 1, _MOST_REMARKS)]
        return table.reset_index(names="metric"), [*self._warnings(), *lines, *remarks]

    def _what_was_read(self) -> list[str]:
        """Of the ratings, and of the features that the method reads or that a key names."""
        reads = self.resolved.bind(self.data).reads
        used = [name for name in ("item_features", "user_features") if name in reads or f"data.{name}" in self.config]
        subjects = [name.replace("_", " ") for name in ("ratings", *used)]
        return [f"R{note[1:]}." for note in self.data.notes_of(READ) if note.subject in subjects]

    def _privacy_in_brief(self) -> str:
        if self.privacy["epsilon_total"] is None:
            return self.privacy["statement"]
        outside = " Raw validation items chose the round, outside that ε." if self.resolved.validation_chooses else ""
        return brief_statement(self.privacy) + outside
