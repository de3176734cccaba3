"""A run's complete configuration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import tomli_w
from flax.traverse_util import unflatten_dict

from fedjax_rec.aggregators import RULE, RULES
from fedjax_rec.attacks import ATTACK, ATTACKS
from fedjax_rec.config.keys import RUN_KEYS
from fedjax_rec.config.objects import METRICS, TRANSFORMS
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.cohort import most_rounds
from fedjax_rec.engine.batching.layout import Layout
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.interface.protocols import Parts, vouched_for
from fedjax_rec.engine.network import CHANCES
from fedjax_rec.engine.probes.probe import Probe
from fedjax_rec.evaluation.ranking import EXTRA_METRICS, Metric
from fedjax_rec.key import Key, as_list
from fedjax_rec.methods import METHODS
from fedjax_rec.privacy.accounting import DELTA, NOISE, NOISE_KEYS, account, noise_scale
from fedjax_rec.storage import code
from fedjax_rec.storage.identity import Identity
from fedjax_rec.uploads import chain

_OUTSIDE_THE_ROUND = {key.name for key in (*RUN_KEYS, DELTA)} | {*NOISE_KEYS, CHANCES.name}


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

    def __getitem__(self, key: str) -> Any:
        return self.values[key] if key in self.values else self.fixed[key]

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """With other values, which are not checked."""
        return replace(self, values=self.values | dict(changes))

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

    def privacy(self, noise: float, most_rounds: int) -> dict[str, Any]:
        """The `privacy` object of a result."""
        layout = self.layout()
        void = next((part.name for part in layout.transforms if not vouched_for(part)), None)
        return account(self.values if layout.messages else {}, noise, most_rounds, self.method.federated, void)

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
        return Identity(self.values, code.describe(own, self.model, self.probes, self.own_parts()), fingerprint)

    def to_toml(self) -> str:
        return as_toml(unflatten_dict(self.values, sep="."))


def selection(values: Mapping[str, Any]) -> str:
    """The validation metric that picks the best round."""
    return f"{values['eval.select']}@{as_list(values['eval.k'])[0]}"


def as_toml(keys: Mapping[str, Any]) -> str:
    """TOML cannot hold a file name that is not UTF-8, so its stray bytes become U+FFFD."""
    return tomli_w.dumps(keys).encode(errors="surrogateescape").decode(errors="replace")
