"""Every configuration key: its default, its range and its meaning."""

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fedjax_rec.data.readers.values import DATE_ORDERS
from fedjax_rec.engine.local.losses import LOSSES
from fedjax_rec.engine.local.optimizers import OPTIMIZERS
from fedjax_rec.errors import InputError
from fedjax_rec.models.choice import MODELS
from fedjax_rec.privacy.mechanisms import MECHANISMS

# Who takes a key: every run; methods that upload; methods whose preset names it; one kind of data source.
Scope = Literal["all", "uploads", "preset", "synthetic", "table", "file"]


@dataclass(frozen=True)
class Key:
    """A key's type is that of its default. Floats are traced; changing any other value may compile anew."""

    default: Any
    meaning: str
    scope: Scope = "all"
    least: float = 0
    most: float = 2**31 - 1
    positive: bool = False
    choices: tuple[str, ...] = ()
    optional: bool = False  # whether it is left out unless it is given
    never: bool = False  # whether "never" stands for `most`

    def check(self, name: str, value: Any) -> Any:
        """`value`, which may be text from a command line, in this key's type."""
        if isinstance(self.default, bool):
            if str(value).lower() not in ("true", "false"):
                raise InputError(f"{name} must be true or false, not {value!r}.")
            return str(value).lower() == "true"
        if isinstance(self.default, str):
            if not isinstance(value, str | int) or (self.choices and value not in self.choices):
                wanted = f"one of {', '.join(self.choices)}" if self.choices else "text"
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
            return str(value)
        if self.never and value == "never":
            return float(self.most)
        whole = isinstance(self.default, int)
        try:
            number = float(value) if isinstance(value, str | numbers.Real) and type(value) is not bool else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (whole and number % 1):
            raise InputError(f"{name} must be a {'whole' if whole else 'finite'} number, not {value!r}.")
        if self.positive and number <= 0:
            raise InputError(f"{name} must be above 0, not {value}.")
        if number < self.least:
            raise InputError(f"{name} must be at least {self.least:,}, not {value}.")
        if number > self.most:
            raise InputError(f"{name} must be at most {self.most:,}, not {value}.")
        return int(number) if whole else number


def _number(default: float, meaning: str, scope: Scope = "all", positive: bool = False) -> Key:
    return Key(default, meaning, scope, most=1e38, positive=positive)


def _budget(meaning: str) -> Key:
    return Key(1.0, meaning, "uploads", most=1e38, positive=True, optional=True)


KEYS: dict[str, Key] = {
    "method": Key("calibrated-sam", "the method's name"),
    "preset": Key("tuned", "`tuned` or `paper`"),
    "protocol": Key("strict", "`published` leaks the held-out items", choices=("strict", "published")),
    "rounds": Key(100, "rounds of training", least=1),
    "seed": Key(0, "seed of the start, the cohorts, the negatives and the noise"),
    "participation": Key(1.0, "fraction of the clients in a round", most=1, positive=True),
    "devices": Key(0, "devices to use; 0 is all", most=4096),
    "data.source": Key("synthetic", "`synthetic`, a name or a path; the same as `--data`"),
    "data.seed": Key(0, "seed of the split, the candidates and the generator"),
    "data.min_interactions": Key(5, "users with fewer distinct items are dropped", least=3),
    "data.min_item_interactions": Key(1, "items with fewer distinct users are dropped", least=1),
    "data.min_rating": Key(0.0, "rows with a lower rating are dropped", "table", -1e38, 1e38, optional=True),
    "data.clients": Key(2000, "users of `synthetic`", "synthetic", least=1),
    "data.items": Key(1000, "items of `synthetic`", "synthetic", least=20),
    "data.user_column": Key("", "the column's name, or its number from 1", "table"),
    "data.item_column": Key("", "likewise", "table"),
    "data.rating_column": Key("", "likewise", "table"),
    "data.time_column": Key("", "likewise, or `none`", "table"),
    "data.date_order": Key("auto", "of dates such as 01/02/2024", "table", choices=("auto", *DATE_ORDERS)),
    "data.file": Key("", "the file to read in a zip or a folder", "file"),
    "data.layout": Key("auto", "a row a pair, or a line a user", "file", choices=("auto", "table", "lists")),
    "data.separator": Key("", "any text, `tab` or `space`", "file"),
    "data.encoding": Key("utf-8", "the file's text encoding", "file"),
    "model.name": Key("dot", "the scorer; `model` for short. In Python, a flax module too", "preset", choices=MODELS),
    "model.dim": Key(32, "length of the user and item vectors", least=1),
    "model.init_scale": _number(0.1, "standard deviation of their start"),
    "model.layers": Key("32-16", "widths of the hidden layers of `mlp` and `neumf`", "preset"),
    "model.mlp_dim": Key(16, "length of the vectors that `neumf` adds for its MLP branch", "preset", least=1),
    "model.lr_scale": _number(1.0, "the rate of a model's layers, as a multiple of `client.lr`", "preset"),
    "client.optimizer": Key("sgd", "with fresh state each round; momentum is 0.9", choices=tuple(OPTIMIZERS)),
    "client.lr": _number(1.0, "local rate"),
    "client.epochs": Key(1, "local passes over the samples", least=1),
    "client.batch_size": Key(0, "examples a step; 0 is all"),
    "client.loss": Key("bce", "cross-entropy or pairwise", choices=tuple(LOSSES)),
    "client.negatives": Key(4, "negatives a positive, drawn once a round", least=1, most=1000),
    "client.negative_weight": _number(1.0, "a negative's weight in `bce`, beside a positive's 1"),
    "client.resample": Key(True, "false draws the same negatives and batches in every round"),
    "private.lr_scale": _number(1.0, "the user vector's rate, as a multiple of `client.lr`", "preset"),
    "private.weight_decay": _number(0.0, "this times p is added to p's gradient", "preset"),
    "private.epochs": Key(1, "passes of the personalising step", "preset"),
    "buffer.rank": Key(2, "rank of AB; 0 is no buffer", "preset"),
    "buffer.rows": Key("history", "items that have a row of A", "preset", choices=("history", "all")),
    "buffer.lr": _number(0.01, "rate of A and B", "preset"),
    "table.lr_scale": _number(80.0, "`pfedrec`: the table's rate is `client.lr` × this × the items", "preset"),
    "prox.mu": _number(0.0, "`fedprox`: μ, the pull towards the server's parameters", "preset"),
    "admm.penalty": _number(0.2, "`fedapm`: R, the weight of the constraint x = u", "preset", positive=True),
    "admm.proximity": _number(0.0, "`fedapm`: S, the pull of p towards its value at the round's start", "preset"),
    "admm.weight_decay": _number(0.0, "`fedapm`: this times x is added to x's gradient", "preset"),
    "ease.l2": Key(250, "`ease`: the ridge penalty λ", "preset", least=1),
    "sam.rho_shared": _number(0.0, "SAM radius of the shared parameters; 0 is off", "uploads"),
    "sam.rho_private": _number(0.0, "SAM radius of the private parameters; 0 is off"),
    "server.optimizer": Key("sgd", "steps on minus the mean upload", "uploads", choices=tuple(OPTIMIZERS)),
    "server.lr": _number(1.0, "its rate; SGD at 1 is plain averaging", "uploads"),
    "server.weight_decay": _number(0.0, "this times a shared parameter is added to its gradient", "uploads"),
    "server.average": Key(
        "all",
        "a row's mean is over the cohort, those who touched it, or every client, absent or not",
        "uploads",
        choices=("all", "touched", "population"),
    ),
    "server.weights": Key("equal", "or by the length of the history", "uploads", choices=("equal", "size")),
    "privacy.mechanism": Key("laplace", "the noise, and who adds it", "uploads", choices=tuple(MECHANISMS)),
    "privacy.clip": _number(
        0.0, "bound C on an upload's norm, L1 for `laplace` and otherwise L2; 0 is none", "uploads"
    ),
    "privacy.noise": _number(0.0, "Laplace scale λ, or Gaussian σ; 0 is none", "uploads"),
    "privacy.epsilon": _budget("ε a round, which sets the noise"),
    "privacy.epsilon_total": _budget("ε for the whole run, which sets the noise"),
    "privacy.delta": Key(1e-5, "δ of the Gaussian mechanisms", "uploads", 1e-30, 0.5, positive=True),
    "privacy.damping": Key(
        0.0, "share of an upload's part along the table's mean row to remove before the clip", "uploads", most=1
    ),
    "aggregation.start": Key(
        1.0, "counterfactual: first round that takes the server's table, or `never`", "preset", 1, never=True
    ),
    "aggregation.anneal": Key(1.0, "counterfactual: the server's share shrinks by this each round", "preset", most=1),
    "calibration.start": Key(1.0, "counterfactual: first round with the buffer, or `never`", "preset", 1, never=True),
    "eval.every": Key(5, "rounds between validations; the last round is always one", least=1),
    "eval.k": Key(10, "the cut-off of HR and NDCG", least=1),
    "eval.select": Key(
        "ndcg",
        "the validation metric that picks the best round",
        choices=("hr", "ndcg", "full_hr", "full_ndcg"),
    ),
    "eval.users": Key(0, "evaluate on a fixed sample of this many users; 0 is all"),
    "eval.table": Key(
        "server",
        "score on the server's table or the client's own copy",
        "uploads",
        choices=("server", "local"),
    ),
    "checkpoint.every": Key(0, "rounds between checkpoints; 0 saves as often as takes 5% of the time"),
    "engine.classes": Key(0, "the most size classes; 0 chooses up to six", most=16),
    "engine.chunk_rows": Key(0, "rows in one vmapped chunk; 0 chooses by the device"),
}

# These change where and how fast a run goes, and its result only by rounding.
_HOW_IT_RUNS = {"devices", "checkpoint.every", "engine.classes", "engine.chunk_rows"}


def first_difference(stored: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> str | None:
    """Why a run with the keys `now` cannot continue one with the `stored` keys."""
    for key in {**stored, **now}:
        added_since = key not in stored and key in KEYS and not KEYS[key].optional and now[key] == KEYS[key].default
        if key not in free and key not in _HOW_IT_RUNS and not added_since and now.get(key) != stored.get(key):
            return f"it has {key}={stored.get(key, 'unset')}, not {now.get(key, 'unset')}"
    return None
