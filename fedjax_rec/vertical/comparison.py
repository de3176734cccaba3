"""`fr.unlearn`: every strategy and optimiser, for a party that joined early, half way or late."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import ConfigSource, seed_list
from fedjax_rec.data import VALIDATION
from fedjax_rec.errors import InputError
from fedjax_rec.reports import Figure, Report, TableAndNotes, to_csv
from fedjax_rec.storage import Folder, Output, devices_in_words
from fedjax_rec.storage.store import environment
from fedjax_rec.studies.inference import roc_auc

from . import store
from .calls import prepare
from .features import Samples
from .federation import STRATEGIES, Federation, check_erasable, report_curve, trained, without
from .keys import NEVER, OPTIMIZERS, Source, gather
from .trainer import Trainer

JOINED = (0.0, 0.5, 0.8)
TOLERANCE = 0.005
_RATE_FACTORS = (1, 0.5, 0.2, 0.05)
_CASE = ["joined", "strategy", "optimizer"]
_LINES = {"scratch": "-", "rollback": "--", "warm": ":"}


@dataclass(frozen=True, repr=False, eq=False)
class UnlearnReport(Report):
    """`table` has a row for each seed and case, `curves` their validations, and `forgetting` the planted secret's fate.

    `model` is the first seed's federation, after the party that joined half way was erased by `rollback`.
    """

    party: str
    table: pd.DataFrame
    curves: pd.DataFrame
    forgetting: pd.DataFrame
    model: Federation

    def plot(self) -> Figure:
        """Validation AUC against the time spent retraining, for the first seed. A curve ends at the target."""
        from fedjax_rec.reports.figures import BASELINE, legend_below, panels, series

        seed = self.table["seed"].iloc[0]
        table, curves = (frame[frame["seed"] == seed] for frame in (self.table, self.curves))
        target = table["target_auc"].iloc[0]
        longest = table["seconds"].max()
        figure, axes = panels(
            table["joined"].nunique(), f"Retraining without {self.party}, until the target is reached"
        )
        for axis, (joined, cases) in zip(axes, curves.groupby("joined"), strict=True):
            for (strategy, optimizer), curve in cases.groupby(["strategy", "optimizer"], sort=False):
                reached = (curve["auc"] >= target).cummax()
                curve = curve[~reached.shift(fill_value=False)]
                style = series(OPTIMIZERS.index(optimizer), len(curve)) | {"linestyle": _LINES[strategy]}
                style["markevery"] = [len(curve) - 1]
                axis.plot(curve["seconds"], curve["auc"], label=f"{strategy}, {optimizer}", **style)
            axis.axhline(target, label="target", **BASELINE)
            axis.set(title=f"joined at {joined:.0%}", xlabel="seconds", ylabel="validation AUC")
            axis.set(xlim=(0, 1.1 * longest), ylim=(target - 0.04, curves["auc"].max() + 0.003))
        legend_below(figure)
        return figure

    def as_text(self) -> TableAndNotes:
        cases = self.table.fillna({"seconds": np.inf, "epochs": np.inf, "speedup": 0}).groupby(_CASE, sort=False)
        text = cases[["seconds", "epochs", "speedup", "auc"]].median()
        secrets = self.forgetting.groupby(_CASE)["secret_auc"].mean()
        text = text.assign(exact=cases["exact"].all(), secret_auc=secrets).reset_index()
        forms = {"joined": "{:.0%}", "seconds": "{:.3f}", "epochs": "{:.2f}", "speedup": "{:.1f}×", "auc": "{:.4f}"}
        shown = text.assign(**{name: text[name].map(form.format) for name, form in forms.items()})
        shown.loc[np.isinf(text["seconds"]), ["seconds", "epochs", "speedup"]] = "never"
        shown["secret_auc"] = text["secret_auc"].map("{:.3f}".format).replace("nan", "")
        seeds = self.table["seed"].nunique()
        medians = f"; medians over {seeds} seeds" if seeds > 1 else ""
        return shown, [
            f"Erasing {self.party}{medians}. seconds and epochs: the retraining "
            f"needed to come within {TOLERANCE} of the validation AUC of scratch with sgd at a rate of "
            f"{self.model.config['sgd.lr']:g}, without compilation. "
            "joined: as a share of what that baseline needs. auc: the best on validation.",
            "secret_auc: how well a secret planted in the party's columns can be read from the remaining model. "
            f"A model that never had the party gives {self.forgetting['never_had_auc'].mean():.3f}, and one that only "
            f"dropped it, with no retraining, {self.forgetting['only_dropped_auc'].mean():.3f}.",
            "warm is approximate. rollback saves nothing for a party that was there from the start.",
            f"Run on {devices_in_words(environment(1))}.",
        ]


def unlearn(
    data: Source = None,
    config: ConfigSource = None,
    *,
    party: str | None = None,
    seeds: int | Iterable[int] = 1,
    out: Folder | None = None,
    **keys: Any,
) -> UnlearnReport:
    """Compare the ways to erase a party from a vertical federation.

    Args:
        data: `synthetic`, `ml-100k` or its folder, a CSV file or a DataFrame.
        config: a mapping of a vertical run's keys, or the path of a TOML file.
        party: the party to erase; by default the last.
        seeds: a count, or a list.
        out: a new folder. It gets unlearn.csv, forgetting.csv and unlearn.png, and is the run folder of the report's
            `model`.
        **keys: keys that override `config`.

    Returns:
        A report with `table`, `forgetting`, `model` and `plot()`.

    Examples:
        >>> fr.unlearn("synthetic", {"data.rows": 2000}, epochs=3).table
    """
    given = gather(data, config, keys)
    for key, value in given.items():
        if key.startswith(("joins.", "leaves.")) or (key == "optimizer" and value != "sgd"):
            raise InputError(f"{key} does not apply to the comparison, which sets it. fr.vertical.train takes it.")
    with Output.locked(out) as output:
        output.check_unused()
        base = prepare(given, data)
        names = list(base.samples.parties)
        holder = base.samples.holder
        party = party or next((name for name in reversed(names) if name != holder), holder)
        check_erasable(party, names, holder)
        seeds = seed_list(seeds, base.config["seed"])
        base = base if "sgd.lr" in given else _with_tuned_sgd(base, party, "hybrid.sgd_lr" not in given)
        trials = [_Trial(base, party, seed) for seed in seeds]
        rows, curves = zip(*(case for trial in trials for case in trial.timed()), strict=True)
        secrets = pd.DataFrame(row for trial in trials for row in trial.secrets())
        model = without(trials[0].joined_at(JOINED[1]), party, "rollback", None)
        report = UnlearnReport(party, pd.DataFrame(rows), pd.concat(curves), secrets, model)
        if output.mine:
            store.save(model, output.mine)
        output.write("unlearn.csv", to_csv(report.table))
        output.write("forgetting.csv", to_csv(secrets))
        output.plot("unlearn.png", report.plot)
    return report


def _with_tuned_sgd(base: Trainer, party: str, hybrid_too: bool) -> Trainer:
    """With the highest rate, from the default down, at which the baseline validates about as well as at any."""
    keys = ["sgd.lr", "hybrid.sgd_lr"] if hybrid_too else ["sgd.lr"]
    rates = [{key: base.config[key] * factor for key in keys} for factor in _RATE_FACTORS]
    aucs = np.array([trained(base.with_keys(own | {f"joins.{party}": NEVER})).training.last.best_auc for own in rates])
    return base.with_keys(rates[np.argmax(aucs >= aucs.max() - TOLERANCE / 2)])


class _Trial:
    """One seed's comparison. The federation trains with SGD, like the baseline, which never has the party.

    Only the retraining's optimiser varies.
    """

    def __init__(self, base: Trainer, party: str, seed: int) -> None:
        self._never = base.with_keys({"seed": seed, f"joins.{party}": NEVER})
        self._party = party
        self._seed = seed
        self._baseline = trained(self._never)
        if self._baseline.status != "ok":
            raise InputError("The baseline diverged. Lower sgd.lr.")
        self._target = self._baseline.training.last.best_auc - TOLERANCE
        _, self._epochs = self._needed(self._baseline)

    def joined_at(self, share: float, samples: Samples | None = None) -> Federation:
        """A federation that the party joined after that share of the epochs that the baseline needs."""
        return trained(self._never.with_keys({f"joins.{self._party}": share * self._epochs}, samples))

    def _needed(self, federation: Federation) -> tuple[float, float]:
        """The seconds and the epochs until the target AUC. NaN if it was never reached."""
        for seconds, epochs, auc in federation.training.curve:
            if auc >= self._target:
                return seconds, epochs
        return np.nan, np.nan

    def _erased(self, federation: Federation, share: float) -> Iterator[tuple[dict[str, Any], Federation]]:
        for strategy, optimizer in itertools.product(STRATEGIES, OPTIMIZERS):
            case = {"seed": self._seed, "joined": share, "strategy": strategy, "optimizer": optimizer}
            yield case, without(federation, self._party, strategy, optimizer)

    def timed(self) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
        """For each case, its row of the report's table, and its validation curve."""
        for share in JOINED:
            for i, (case, federation) in enumerate(self._erased(self.joined_at(share), share)):
                seconds, epochs = self._needed(federation)
                if i == 0:  # the baseline again, timed beside the others
                    baseline = seconds
                row = case | {
                    "exact": federation.exact,
                    "seconds": seconds,
                    "epochs": epochs,
                    "speedup": baseline / seconds,
                    "auc": federation.auc["validation"],
                    "test_auc": federation.auc["test"],
                    "target_auc": self._target,
                }
                curve = pd.DataFrame(federation.training.curve, columns=["seconds", "epochs", "auc"])
                report_curve(federation, f"joined at {share:g}, {case['strategy']}, {case['optimizer']}", self._seed)
                yield row, curve.assign(**case)

    def secrets(self) -> Iterator[dict[str, Any]]:
        """For each case, how well a secret that was planted in the party's columns can be read after the erasure."""
        samples, secret = plant(self._never.samples, self._party, self._seed)
        other_seed = (self._seed + 2**20) % 2**30
        reference = logits(trained(self._never.with_keys({"seed": other_seed})), self._party)
        planted = self.joined_at(JOINED[1], samples)

        def known(model: Federation) -> float:
            return knowledge(logits(model, self._party), reference, secret)

        controls = {"never_had_auc": known(self._baseline), "only_dropped_auc": known(planted)}
        for case, federation in self._erased(planted, JOINED[1]):
            yield case | {"secret_auc": known(federation)} | controls


def plant(samples: Samples, party: str, seed: int) -> tuple[Samples, np.ndarray]:
    """Plant a secret in the leaving party's columns. Returns the new samples, and each validation row's secret.

    The party gets one more column: the label plus a secret, which is a random function of the other parties' features.
    The column is worth using only once the secret is taken off, so the others learn the secret, in their own weights.
    The labels do not depend on it, so a model that never had the party cannot know it.
    """
    rng = np.random.default_rng(seed)
    secret = np.zeros(len(samples.labels))
    for own in (own for name, own in samples.parties.items() if name != party):
        secret += rng.normal(size=own.codes.max(initial=0) + 1)[own.codes].sum(axis=1)
        secret += own.numbers @ rng.normal(size=own.numbers.shape[1]) / np.sqrt(own.numbers.shape[1] or 1)
    secret = (secret - secret.mean()) / (secret.std() or 1)
    column = samples.labels - 0.5 + secret + 0.5 * rng.normal(size=len(secret))
    own = samples.parties[party]
    planted = replace(own, numbers=np.column_stack([own.numbers, column]).astype(np.float32))
    return replace(samples, parties=samples.parties | {party: planted}), secret[samples.subsets == VALIDATION]


def logits(federation: Federation, party: str) -> np.ndarray:
    """The scores of the validation rows, with one party's output left out."""
    others = tuple(name for name in federation.parties if name != party)
    return federation.trainer.logits(federation.training.last.best, others, VALIDATION)


def knowledge(scores: np.ndarray, reference: np.ndarray, secret: np.ndarray) -> float:
    """The AUC with which the secret's sign is read from a model's scores; 0.5 is chance.

    `reference` has the scores of a model that never had the party. What they explain is taken off first.
    """
    if not np.isfinite(scores).all():
        return np.nan
    return roc_auc(np.polyval(np.polyfit(reference, scores, 1), reference) - scores, secret > 0)
