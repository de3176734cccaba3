"""A run's complete configuration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import tomli_w
from flax.traverse_util import unflatten_dict

from fedjax_rec.aggregators import RULE, RULES
from fedjax_rec.attacks import ATTACK, ATTACKS
from fedjax_rec.config.guarantee import breach, public_facts
from fedjax_rec.config.keys import RUN_KEYS
from fedjax_rec.config.objects import METRICS, TRANSFORMS
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.cohort import most_rounds
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.interface.parts import Parts
from fedjax_rec.engine.interface.probe import Probe
from fedjax_rec.engine.network import CHANCES
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.evaluation.ranking import EXTRA_METRICS, Metric
from fedjax_rec.key import Key, Scaled, as_list
from fedjax_rec.methods import METHODS
from fedjax_rec.noise.accounting import DELTA, NOISE, NOISE_KEYS, account, noise_scale
from fedjax_rec.storage import code
from fedjax_rec.storage.identity import Identity
from fedjax_rec.uploads import chain

_OUTSIDE_THE_ROUND = {key.name for key in (*RUN_KEYS, DELTA)} | {*NOISE_KEYS, CHANCES.name}
_FULL_RATE_CLIENTS, _FULL_RATE_ITEMS = 500, 1000


@dataclass(frozen=True)
class Config:
    """A method, and a checked value for every key that applies to it."""

    method: type[Method]
    values: dict[str, Any]
    keys: dict[str, Key]  # the declaration of each
    fixed: dict[str, Any]  # the values of the keys that the round reads but the method refuses
    objects: dict[str, Any]  # what the labels among the values stand for
    probes: tuple[Probe, ...] = ()
    model: nn.Module | None = None  # if the method has a choice of model
    scaled: dict[str, Scaled] = field(default_factory=dict, compare=False)  # the values that `sized` may change
    given: frozenset[str] = field(default=frozenset(), compare=False)  # the keys that the user changed

    def __getitem__(self, key: str) -> Any:
        return self.values[key] if key in self.values else self.fixed[key]

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """With other values, which are not checked."""
        return replace(self, values=self.values | dict(changes))

    def sized(self, data: Dataset | None) -> "Config":
        """With the preset's `Scaled` rates lowered for small data. `synthetic` has the size of its keys.

        The fewer the items or the clients, the more of the mean loss lies on one row, and the shorter a stable step.
        """
        if data is None or "data.clients" in data.config:
            clients, items = self["data.clients"], self["data.items"]
        else:
            clients, items = data.users, data.items
        share = min(1, clients / _FULL_RATE_CLIENTS, items / _FULL_RATE_ITEMS)
        values = {key: x / share if x.against else x * share for key, x in self.scaled.items()}
        return self.replace({key: float(f"{x:.3g}") for key, x in values.items()})

    @property
    def idle_rates(self) -> dict[str, str]:
        """The learning rates that nothing reads, each with the key of the optimiser that has its own."""
        rates = {f"{side}.lr": f"{side}.optimizer" for side in ("client", "server")}
        return {rate: key for rate, key in rates.items() if key in self.objects and not callable(self.objects[key])}

    @property
    def gives_last_round(self) -> bool:
        """Whether validation may not choose the round: there is none, or it lies outside the run's budget."""
        return self["data.split"] == "none" or "privacy.epsilon_total" in self.values

    @property
    def selection(self) -> str:
        return selection(self.values)

    @property
    def extra_metrics(self) -> list[Metric]:
        asked = as_list(self.objects.get(METRICS.name) or self[METRICS.name])
        asked = (
            [*EXTRA_METRICS, *asked] if "all" in asked else [*asked, *(["mrr"] if "mrr" in self["eval.select"] else [])]
        )
        return [x if callable(x) else EXTRA_METRICS[x] for x in dict.fromkeys(asked) if x not in ("none", "all")]

    def noise(self, clients: int | None = None) -> float:
        """The noise's scale. A budget for the run is shared among the rounds of the most-chosen of `clients`."""
        rounds = self["rounds"]
        if clients and self["participation"] < 1 and "privacy.epsilon_total" in self.values:
            rounds = int(most_rounds(jax.random.key(self["seed"]), self["participation"], clients, rounds))
        return noise_scale(self.values, rounds)

    @property
    def parts(self) -> Parts:
        rule = self.method.aggregator or self.objects.get(RULE.name) or RULES[RULE(self.fixed | self.values)]
        attack = self.objects.get(ATTACK.name) or ATTACKS.get(ATTACK(self.values))
        return Parts(chain(self.objects.get(TRANSFORMS.name, ())), rule, attack)

    def settings(self, clients: int | None = None) -> dict[str, Any]:
        """The keys that the round reads, with the noise as a scale and each schedule at its first value."""
        settings = self._noiseless()
        return (
            settings
            if not self.method.uploads or self.against_noise()
            else settings | {NOISE.name: self.noise(clients)}
        )

    def _noiseless(self) -> dict[str, Any]:
        values = self.fixed | self.values | self.objects
        settings = {
            key: x for key, x in values.items() if key not in _OUTSIDE_THE_ROUND and not key.startswith("data.")
        }
        settings |= {key: float(self.keys[key].default) for key in self.automatic()}
        schedules = tuple((key, x) for key, x in self.objects.items() if self.keys[key].traced)
        settings |= {key: float(schedule(0)) for key, schedule in schedules}
        return (
            settings
            | {"parts": self.parts, "schedules": schedules, "round": 0, "clients": 0, "items": 0}
            | ({"model": self.model} if self.model else {})
        )

    def automatic(self) -> list[str]:
        """The keys whose values a run chooses on validation."""
        return [name for name, key in self.keys.items() if key.auto and self.values.get(name) == "auto"]

    def against_noise(self) -> str | None:
        """Why this run can have no noise, if it cannot."""
        layout = Layout(self.method(self._noiseless()))
        return next(filter(None, (part.against_noise() for part in (layout.aggregator, *layout.transforms))), None)

    def privacy(self, noise: float, most_rounds: int, stopped_early: bool = False) -> dict[str, Any]:
        """The `privacy` object of a result."""
        layout = self.layout()
        void = breach(layout, self.values, self.automatic(), stopped_early)
        outside = public_facts(layout, self.values, chooses_round=not self.gives_last_round)
        return account(self.values if layout.messages else {}, noise, most_rounds, self.method.federated, void, outside)

    def traced(self) -> list[str]:
        """The settings that can change without compiling, unless they are off."""
        settings = self.settings()
        return [
            name
            for name in self.may_vary()
            if name in settings and not (self.keys[name].off_at_zero and settings[name] == 0)
        ]

    def may_vary(self) -> list[str]:
        compiled = {*self.objects, *(["participation"] if self.parts.aggregator.keeps_uploads else [])}
        return [name for name, key in self.keys.items() if key.traced and name not in compiled]

    def layout(self) -> Layout:
        return Layout(self.method(self.settings()))

    def kept_tables(self, clients: int) -> int:
        """Enough past server tables that, but for one chance in a million, every local copy has its own."""
        if self.values.get("eval.table") != "local":
            return 0
        share = max(round(self["participation"] * clients), 1) / clients
        return 1 if share == 1 else min(self["rounds"], math.ceil(math.log(1e-6 / clients) / math.log1p(-share)))

    def chances(self, data: Dataset) -> np.ndarray | None:
        return self.objects[CHANCES.name].of(data) if CHANCES.name in self.objects else None

    def data_identity(self, data: Dataset) -> str:
        return data.identity(with_order=bool(self.values.get("client.half_life")))

    def own_parts(self) -> list[type]:
        return [
            x
            for x in (*self.parts.transforms, self.parts.aggregator, self.parts.attack)
            if x and not x.__module__.startswith("fedjax_rec.")
        ]

    def identity(self, fingerprint: str | None = None) -> Identity:
        own = None if self.method in METHODS.values() else self.method
        described = code.describe(own, self.model, self.probes, self.own_parts(), self.objects)
        return Identity(self.values, described, fingerprint)

    def to_toml(self) -> str:
        return as_toml(unflatten_dict(self.values, sep="."))


def selection(values: Mapping[str, Any]) -> str:
    """The validation metric that picks the best round."""
    return f"{values['eval.select']}@{as_list(values['eval.k'])[0]}"


def as_toml(keys: Mapping[str, Any]) -> str:
    """TOML cannot hold a file name that is not UTF-8, so its stray bytes become U+FFFD."""
    return tomli_w.dumps(keys).encode(errors="surrogateescape").decode(errors="replace")
