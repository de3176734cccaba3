"""Split training on a schedule of joins and leaves, with early stopping.

Nothing that happens before a party joins depends on whether it ever will. That is what makes rollback exact.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from fedjax_rec.data import TEST, TRAIN, VALIDATION
from fedjax_rec.engine import make_room_for_programs, warn_of_an_idle_card
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import KeyValues
from fedjax_rec.studies.inference import roc_auc

from .features import Samples, Slots
from .keys import NEVER, by_party
from .network import Network, Weights

_LEAST_PATIENCE = 100  # steps: a small table has only a few in an epoch


@dataclass(frozen=True)
class Checkpoint:
    """All that training needs to go on from a moment. The clock counts steps."""

    weights: Weights
    moments: Weights
    best: Weights  # those that validated best since the parties last changed
    optimizer: str
    end: int  # where the clock must stop
    clock: int = 0
    age: int = 0  # the steps that this optimiser has taken
    best_auc: float = 0.0
    best_clock: int = 0
    stalled: bool = False
    present: tuple[str, ...] = ()
    influenced_by: tuple[str, ...] = ()
    history: tuple[tuple[float, float], ...] = ()  # the epoch and the AUC of each validation


class Training(NamedTuple):
    last: Checkpoint
    before_joins: tuple[Checkpoint, ...]
    curve: list[tuple[float, float, float]]  # seconds, epochs and validation AUC, from where it began


class Trainer:
    def __init__(self, config: KeyValues, samples: Samples, slots: Slots) -> None:
        warn_of_an_idle_card()
        make_room_for_programs()
        self.config = config
        self.samples = samples
        self.network = Network(slots, config["model.width"])
        self.rows = {part: slots.rows(samples, part) for part in (TRAIN, VALIDATION, TEST)}
        size = len(self.rows[TRAIN].labels)
        self._batch = min(config["batch_size"], size)
        self.epoch = size // self._batch  # in steps
        self._stride = math.ceil(self.epoch / config["eval.per_epoch"])
        self._patience = max(config["patience"] * self.epoch, _LEAST_PATIENCE)
        self._stays = self._schedule()

    def with_keys(self, keys: KeyValues, samples: Samples | None = None) -> "Trainer":
        """A trainer with the same slots, and with these keys, or the samples too, changed."""
        return Trainer({**self.config, **keys}, samples or self.samples, self.network.slots)

    def _schedule(self) -> dict[str, tuple[float, float]]:
        """The steps at which each party joins and leaves."""
        parties = self.samples.parties
        stays = {}
        joins, leaves = (by_party(self.config, kind) for kind in ("joins", "leaves"))
        for name in (joins | leaves).keys() - parties.keys():
            raise InputError(f"Unknown party {name!r}. {nearest(name, parties)}")
        for name in parties:
            stay = joins.get(name, 0), leaves.get(name, NEVER)
            if name == self.samples.holder and stay != (0, NEVER):
                raise InputError(f"{name!r} holds the labels, so it must take part throughout.")
            if any(self.config["epochs"] <= epoch < NEVER for epoch in stay) or stay[0] >= stay[1] != NEVER:
                raise InputError(
                    f"{name!r} must join before it leaves, and both before epochs={self.config['epochs']}."
                )
            join, leave = (math.inf if epoch == NEVER else round(epoch * self.epoch) for epoch in stay)
            stays[name] = join, leave
        return stays

    def rule(self, optimizer: str, age: int) -> tuple[str, float]:
        """The update rule of an optimiser that has taken `age` steps, and its rate."""
        if optimizer != "hybrid":
            return optimizer, self.config[f"{optimizer}.lr"]
        early = age < self.config["hybrid.switch"]
        return ("radam", self.config["hybrid.lr"]) if early else ("sgd", self.config["hybrid.sgd_lr"])

    def start(self, optimizer: str) -> Checkpoint:
        weights = self.network.start(self.config["seed"])
        return self.with_fresh(
            optimizer, Checkpoint(weights, {}, weights, optimizer, self.config["epochs"] * self.epoch)
        )

    def with_fresh(self, optimizer: str, at: Checkpoint) -> Checkpoint:
        """The same moment, with a new optimiser and all the patience."""
        moments = self.network.start_moments(self.rule(optimizer, 0)[0], at.weights)
        return replace(at, optimizer=optimizer, moments=moments, age=0, stalled=False, best_clock=at.clock)

    def logits(self, weights: Weights, present: tuple[str, ...], part: int) -> np.ndarray:
        return np.asarray(self.network.logits(weights, self.rows[part], self._mask(present)))

    def auc(self, weights: Weights, present: tuple[str, ...], part: int) -> float:
        """NaN if a score is not finite."""
        logits = self.logits(weights, present, part)
        return roc_auc(logits, np.asarray(self.rows[part].labels) > 0) if np.isfinite(logits).all() else math.nan

    def train(self, at: Checkpoint) -> Training:
        """Go on until early stopping. While a join or a leave is still to come, a stalled model waits for it."""
        self._compile(at)
        began = time.perf_counter()
        first_age = at.age
        saved = []
        auc = self.auc(at.weights, self._present(at.clock), VALIDATION)
        curve = [(time.perf_counter() - began, 0.0, auc)]
        while at.clock < at.end:
            if (present := self._present(at.clock)) != at.present:
                if set(present) - set(at.influenced_by):
                    saved.append(at)
                at = replace(at, present=present, influenced_by=tuple(dict.fromkeys(at.influenced_by + present)))
                at = replace(at, best=at.weights, best_auc=0.0, best_clock=at.clock, stalled=False)
            change = min((t for stay in self._stays.values() for t in stay if t > at.clock), default=math.inf)
            if at.stalled:
                if change >= at.end:
                    break
                at = replace(at, clock=int(change))
                continue
            at = self._advance(at, int(min(change, at.end, (at.clock // self._stride + 1) * self._stride)))
            if at.clock % self._stride == 0 or at.clock == at.end:
                at = self._validated(at)
                curve.append((time.perf_counter() - began, (at.age - first_age) / self.epoch, at.history[-1][1]))
        return Training(at, tuple(saved), curve)

    def _present(self, clock: int) -> tuple[str, ...]:
        return tuple(name for name, (join, leave) in self._stays.items() if join <= clock < leave)

    def _mask(self, present: tuple[str, ...]) -> np.ndarray:
        return np.array([name in present for name in self.network.slots.names])

    def _advance(self, at: Checkpoint, until: int) -> Checkpoint:
        rule, rate = self.rule(at.optimizer, at.age)
        if rule == "radam":
            until = min(until, at.clock + self.config["hybrid.switch"] - at.age)
        numbers = {"rate": rate, "decay": self.config["weight_decay"], "seed": self.config["seed"]}
        numbers |= {"first": at.clock, "last": until}
        state = (at.weights, at.moments)
        mask = self._mask(at.present)
        weights, moments = jax.block_until_ready(
            self.network.steps(rule, self._batch, state, self.rows[TRAIN], mask, numbers)
        )
        age = at.age + until - at.clock
        if (after := self.rule(at.optimizer, age)[0]) != rule:
            moments = self.network.start_moments(after, weights)
        return replace(at, weights=weights, moments=moments, clock=until, age=age)

    def _validated(self, at: Checkpoint) -> Checkpoint:
        auc = self.auc(at.weights, at.present, VALIDATION)
        at = replace(at, history=(*at.history, (at.clock / self.epoch, auc)))
        if auc > at.best_auc:
            return replace(at, best=at.weights, best_auc=auc, best_clock=at.clock)
        return replace(at, stalled=math.isnan(auc) or at.clock - at.best_clock >= self._patience)

    def _compile(self, at: Checkpoint) -> None:
        """Take no steps with each rule to come, so that the clock never counts compilation."""
        for age in (at.age, self.config["hybrid.switch"]):
            moments = self.network.start_moments(self.rule(at.optimizer, age)[0], at.weights)
            self._advance(replace(at, age=age, moments=moments), at.clock)
        self.logits(at.weights, at.present, VALIDATION)
