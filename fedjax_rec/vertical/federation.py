"""A trained federation, and the three ways to erase a party from it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.data import TEST, VALIDATION
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.reports import Figure
from fedjax_rec.runs.training.listeners import report
from fedjax_rec.storage import SUMMARY_FORMAT

from .keys import KEYS, without_party
from .network import Weights
from .trainer import Checkpoint, Trainer, Training

STRATEGIES = ("scratch", "rollback", "warm")


@dataclass(frozen=True, repr=False, eq=False)
class Federation:
    """A finished vertical run. Its model is the one that validated best since the parties last changed.

    Examples:
        >>> federation = fr.vertical.train("synthetic", {"data.rows": 2000}, epochs=3)
        >>> federation.parties, federation.auc, federation.history
    """

    trainer: Trainer
    training: Training
    erased: tuple[str, ...] = ()

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.trainer.config)

    @property
    def parties(self) -> tuple[str, ...]:
        """Those that the model uses."""
        return self.training.last.present

    @property
    def exact(self) -> bool:
        """Whether no erased party ever influenced the model."""
        return not set(self.erased) & set(self.training.last.influenced_by)

    @property
    def status(self) -> str:
        last = self.training.last
        numbers = last.history[-1:], last.weights["top"], self.weights
        return "ok" if last.best_auc and all(np.isfinite(x).all() for x in jax.tree.leaves(numbers)) else "diverged"

    @cached_property
    def weights(self) -> dict[str, Any]:
        """`top`, and under `parties` each one's, as NumPy arrays."""
        best = jax.device_get(self.training.last.best)
        slot = self.trainer.network.slots.names.index
        parties = {name: jax.tree.map(itemgetter(slot(name)), best["parties"]) for name in self.parties}
        return {"top": best["top"], "parties": parties}

    @cached_property
    def auc(self) -> dict[str, float | None]:
        subsets = {"validation": VALIDATION, "test": TEST}
        last = self.training.last
        return {
            name: self.trainer.auc(last.best, last.present, part) if last.best_auc else None
            for name, part in subsets.items()
        }

    @property
    def history(self) -> pd.DataFrame:
        return pd.DataFrame(self.training.last.history, columns=["epoch", "val_auc"])

    def plot(self) -> Figure:
        """The validation AUC by epoch."""
        from fedjax_rec.reports.figures import panels

        figure, [axis] = panels(1, f"A model of {', '.join(self.parties)}")
        axis.plot("epoch", "val_auc", data=self.history)
        axis.set(xlabel="epoch", ylabel="validation AUC")
        return figure

    def summary(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("status", "parties", "erased", "exact", "auc")}
        return {"format": SUMMARY_FORMAT} | facts

    def __repr__(self) -> str:
        auc = self.auc
        scores = f"AUC {auc['validation']:.4f} on validation, {auc['test']:.4f} on test" if auc["test"] else "no AUC"
        if self.status != "ok":
            optimizer = self.training.last.optimizer
            rates = " or ".join(key for key in KEYS if key.startswith(optimizer) and key.endswith("lr"))
            scores = f"diverged, so lower {rates}. Before that, {scores}"
        text = f"A model of {', '.join(self.parties)}: {scores}."
        how = "none of them ever influenced it" if self.exact else "this is APPROXIMATE, as warm keeps what it learnt"
        return f"{text} Erased: {', '.join(self.erased)}; {how}." if self.erased else text


def trained(trainer: Trainer) -> Federation:
    return Federation(trainer, trainer.train(trainer.start(trainer.config["optimizer"])))


def check_erasable(party: str, parties: Collection[str], holder: str, erased: Collection[str] = ()) -> None:
    if party in erased:
        raise InputError(f"{party!r} has been erased already.")
    if party not in parties:
        raise InputError(f"Unknown party {party!r}. {nearest(party, parties)}")
    if party == holder:
        raise InputError(f"{party!r} holds the labels, so it cannot be erased.")


def without(federation: Federation, party: str, strategy: str, optimizer: str | None) -> Federation:
    """Retrain with none of the party's columns at hand. `optimizer` is the retraining's; None keeps the run's."""
    old = federation.trainer
    (last, before_joins, _) = federation.training
    if strategy not in STRATEGIES:
        raise InputError(f"Unknown strategy {strategy!r}. {nearest(strategy, STRATEGIES)}")
    optimizer = optimizer and KEYS["optimizer"].check("optimizer", optimizer)
    samples = replace(old.samples, parties={name: x for name, x in old.samples.parties.items() if name != party})
    trainer = Trainer(without_party(old.config, party), samples, old.network.slots)

    clean = [at for at in (*before_joins, last) if party not in at.influenced_by]
    if strategy == "warm":
        start = trainer.with_fresh(optimizer or last.optimizer, _dropped(trainer, last, party))
    elif strategy == "scratch":
        start = trainer.start(optimizer or old.config["optimizer"])
        clean = []
    else:
        start = clean.pop()
        start = start if optimizer in (None, start.optimizer) else trainer.with_fresh(optimizer, start)
    training = trainer.train(start)
    checkpoints = (*(at for at in clean if at is not last), *training.before_joins)
    return Federation(trainer, training._replace(before_joins=checkpoints), (*federation.erased, party))


def _dropped(trainer: Trainer, last: Checkpoint, party: str) -> Checkpoint:
    """The model as it is, with the party's slot as it was at the start, and time for as many epochs again."""
    slot = trainer.network.slots.names.index(party)
    start = trainer.start(last.optimizer)
    parties = jax.tree.map(
        lambda now, first: now.at[slot].set(first[slot]), last.best["parties"], start.weights["parties"]
    )
    weights: Weights = last.best | {"parties": parties}
    present = tuple(name for name in last.present if name != party)
    auc = trainer.auc(weights, present, VALIDATION)
    return replace(
        last,
        weights=weights,
        best=weights,
        best_auc=auc if auc > 0 else 0.0,
        present=present,
        end=last.clock + start.end,
    )


def report_curve(federation: Federation, name: str, seed: int) -> None:
    """Tell any listeners of its validations, each of which counts as a round."""
    curve = enumerate(federation.training.curve, 1)
    rows = [{"round": number, "seconds": x[0], "epochs": x[1], "val_auc": x[2]} for number, x in curve]
    report(rows, name=name, seed=seed)
