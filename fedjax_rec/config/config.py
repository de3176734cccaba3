"""A run's complete configuration."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import tomli_w
from flax.traverse_util import unflatten_dict

from fedjax_rec.aggregators import Mean
from fedjax_rec.attacks.attack import fake_clients
from fedjax_rec.cohorts import Poisson, Uniform
from fedjax_rec.data import DATA_KEYS, Dataset, check_silo_count
from fedjax_rec.data.sources.synthetic import history_lengths
from fedjax_rec.engine import (
    Makers,
    Method,
    Params,
    Plan,
    Population,
    Probe,
    Simulator,
    State,
    Task,
    is_ours,
    only,
    rounds_drawn,
    without,
)
from fedjax_rec.engine.plans.plan import SILOS, USERS
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import RATING_METRICS, direction
from fedjax_rec.evaluation.ranking import EXTRA_METRICS, Metric
from fedjax_rec.key import Keys, KeyValues, Layer, Scaled, Sizes, as_list
from fedjax_rec.methods import METHODS
from fedjax_rec.methods.rated_als import RatedALS
from fedjax_rec.models import Dot
from fedjax_rec.noise.accounting import NOISE_KEYS, has_noise, mechanism_of, noise_scale, signal
from fedjax_rec.noise.interface import Mechanism
from fedjax_rec.noise.mechanisms import CentralGaussian
from fedjax_rec.storage import Identity, code

from .keys import RUN_KEYS
from .objects import OPTIMIZER_KEYS
from .owners import Parts, chosen_parts

Facts = tuple[tuple[str, Any], ...]

_OUTSIDE_THE_ROUND = {*RUN_KEYS, *DATA_KEYS, *NOISE_KEYS, "privacy.delta", "privacy.accountant", "network.chances"}


@dataclass(frozen=True)
class Start:
    """A stored run keeps all of this but the parameters, which its checkpoints have replaced."""

    note: str  # what was taken, from what
    privacy: dict[str, Any]  # of the earlier run, with that of its own start
    trained_on: Dataset  # its training part has all the pairs that the parameters have seen
    # Gives the run's first state, from a function that makes one around some shared parameters.
    parameters: Callable[[Simulator, Callable[[Params], State]], State] | None = None


@dataclass(frozen=True)
class Config:
    """A method, and a checked value for every key that applies to it. It knows no data until it is bound."""

    method: type[Method]
    task: type[Task]
    preset: Layer  # as the method has it
    values: Layer
    keys: Keys  # the declaration of each
    fixed: Layer  # the values of the keys that the round reads, but that do not apply
    objects: Layer  # what the labels among the values stand for
    probes: tuple[Probe, ...]
    model: nn.Module | None  # if the method has a choice of model
    given: frozenset[str] = field(compare=False)  # the keys that the user changed
    scaled: dict[str, Scaled] = field(default_factory=dict, compare=False)  # the values that `sized` may change
    start: Start | None = field(default=None, compare=False)  # what the key `init` stands for
    _plans: dict[tuple[int, int, Facts, str], Plan] = field(default_factory=dict, compare=False, init=False)

    def __getitem__(self, key: str) -> Any:
        return self.values[key] if key in self.values else self.fixed[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}  # a worker makes its own

    def replace(self, changes: KeyValues) -> "Config":
        """With other values, which are not checked."""
        return replace(self, values=self.values | dict(changes))

    def on_other_data(self, data: Dataset) -> "Config":
        """For a run that follows this one. It has the `data.*` keys of `data`, and noise that is not this run's."""
        fresh = {"privacy.noise_from": "data"} if "privacy.noise_from" in self.values else {}
        return replace(self, values=without(["privacy.redrawn"], self.values) | dict(data.config) | fresh)

    def sized(self, data: Dataset | None) -> "Config":
        """With the values that the preset takes from the data. `synthetic` has the size of its keys.

        Under noise no value may depend on anyone's history, so the generator's lengths stand in for the real ones.
        """
        if not data or "data.items" in data.config:
            clients, items = self._sizes(None)
            sizes = Sizes(clients, items, history_lengths(clients, items, self["data.seed"]))
        elif has_noise(self.values):
            sizes = Sizes(data.users, data.items, history_lengths(data.users, data.items, 0).clip(1))
        else:
            sizes = Sizes(data.users, data.items, data.train.sizes[~data.forgotten])
        sizes = sizes._replace(silos=self._silos(data))
        if has_noise(self.values) and self.scaled:
            sizes = sizes._replace(signal=signal(self.privacy_keys, sizes.clients, bool(self.sampling)) / sizes.items)
        values = {key: float(f"{x.at(sizes):.3g}") for key, x in self.scaled.items()}
        scaled = self.replace({key: self.keys[key].check(key, x) for key, x in values.items()})
        return scaled.lowered(sizes.clients, sizes.items)

    def lowered(self, users: int, items: int) -> "Config":
        """With no rank above the data's size."""
        above = [key for key in self.within_data() if self[key] > min(users, items)]
        return self.replace(dict.fromkeys(above, min(users, items))) if above else self

    def within_data(self) -> list[str]:
        return [name for name, key in only(self.values, self.keys).items() if key.within_data]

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
    def validation_chooses(self) -> bool:
        """Whether raw validation items choose the round of this run, or may have in the run that it follows."""
        return not self.gives_last_round or self.start is not None or "data.retrained" in self.values

    @property
    def selection(self) -> str:
        return selection(self.values)

    def merit(self, validation: KeyValues) -> float:
        """The metric that picks the best round, with the sign that makes more better."""
        return direction(self.selection) * validation[self.selection]

    @property
    def extra_metrics(self) -> list[Metric]:
        asked = as_list(self.objects.get("eval.metrics") or self["eval.metrics"])
        if "all" in asked:
            asked = [*EXTRA_METRICS, *asked]
        if "mrr" in self["eval.select"]:
            asked.append("mrr")
        return [x if callable(x) else EXTRA_METRICS[x] for x in dict.fromkeys(asked) if x not in ("none", "all")]

    @property
    def parts(self) -> Parts:
        return chosen_parts(self.method, self.values | self.objects, networked="attack.name" in self.keys)

    @property
    def sampling(self) -> float | None:
        """The chance of taking part, if that amplifies ε: the server must learn nothing but the noisy sum."""
        parts = self.parts
        amplifies = parts.cohort is Poisson and parts.aggregator is Mean and parts.mechanism is CentralGaussian
        return self["participation"] if amplifies else None

    @property
    def privacy_keys(self) -> Layer:
        """The values, with a user's mechanism in place of its label."""
        return self.values | only(["privacy.mechanism"], self.objects)

    @property
    def mechanism(self) -> Mechanism:
        return mechanism_of(self.privacy_keys)

    def rng(self) -> jax.Array:
        """The source of the run's random numbers. With `init` it is another, or the start's noise would recur."""
        rng = jax.random.key(self["seed"])
        return jax.random.fold_in(rng, zlib.crc32(self["init"].encode())) if "init" in self.values else rng

    def automatic(self) -> list[str]:
        """The keys whose values a run chooses on validation."""
        return [name for name, key in self.keys.items() if key.auto and self.values.get(name) == "auto"]

    def program(self) -> Any:
        """What two configurations must share, beside the data, to share one compiled round."""
        settings = self._settings() | dict.fromkeys(self._may_vary())
        if has_noise(self.values) and self.parts.transforms:
            bare = self._plan(1, 1, self._facts(None))
            settings |= {"own_noise": True} if _reason(bare, "against_pooling") else {}
        return self.method, self.task, self.parts, self.model, self.probes, self._schedules(), tuple(settings.items())

    def bind(self, data: Dataset | None) -> Plan:
        """The run on that data, or on `synthetic` of the size of its keys. Each size's plan is made once."""
        users, items = self._sizes(data)
        silos = self._silos(data)
        check_silo_count(silos, users)
        sizes = silos or users, items, self._facts(data), SILOS if silos else USERS
        if sizes not in self._plans:
            self._plans[sizes] = self._with_noise(self._plan(*sizes))
        return self._plans[sizes]

    def _silos(self, data: Dataset | None) -> int:
        """How many. A centralised reference pools them all."""
        if not self.method.federated:
            return 0
        if data is None:
            return self.values.get("data.silos", 0)
        return 0 if data.silo_ids is None else len(data.silo_ids)

    def _facts(self, data: Dataset | None) -> Facts:
        """What a method may know of the data beside its sizes. Before `synthetic` is made, they are stand-ins."""
        facts: Layer = {"holds_out_items": self["data.split"] == "new-items", "amplified": bool(self.sampling)}
        for role in ("item", "user"):
            encoded = getattr(data, f"encoded_{role}s", None)
            named = self.values.get(f"data.{role}_features", "none") != "none"
            facts[f"{role}_features"] = len(encoded.names) if encoded else int(named and not data)
        if self["data.feedback"] == "ratings":
            facts["lowest_rating"], facts["highest_rating"] = data.rating_range if data else (1.0, 5.0)
        return tuple(facts.items())

    def _sizes(self, data: Dataset | None) -> tuple[int, int]:
        return (data.users, data.items) if data else (self["data.clients"], self["data.items"])

    def _plan(self, clients: int, items: int, facts: Facts, clients_are: str = USERS) -> Plan:
        settings = self._settings() | dict(facts)
        traced = [name for name in self._may_vary() if settings[name] != 0 or not self.keys[name].off_at_zero]
        parts = self.parts
        added = [fake_clients(parts.attack)] if parts.attack else []  # type: ignore[arg-type]
        return Plan(
            makers=Makers(
                method=self.method,
                task=self.task,
                transforms=parts.transforms,
                aggregator=parts.aggregator,
                populations=(Population, *added),
                cohort=parts.cohort,
                sampler=parts.sampler,
            ),
            model=self.model or Dot(),
            clients=clients,
            items=items,
            compiled=tuple(sorted(without(traced, settings).items())),
            schedules=self._schedules(),
            old_tables=self._old_tables(clients),
            probed=bool(self.probes),
            numbers=only(traced, settings),
            clients_are=clients_are,
        )

    def _with_noise(self, plan: Plan) -> Plan:
        """With the noise's scale as a traced number. A run whose parts cannot pool noise has one only if it is above 0.

        A budget for the whole run is shared among the rounds of the most-chosen client, unless those are secret.
        """
        if not plan.makers.transforms:
            return plan
        rounds = self["rounds"]
        if self["participation"] < 1 and "privacy.epsilon_total" in self.values and not self.sampling:
            rounds = max(int(rounds_drawn(plan, self.rng(), rounds).max()), 1)
        noise = noise_scale(self.privacy_keys, rounds, self.sampling)
        refusal = _reason(plan, "against_noise")
        unpooled = _reason(plan, "against_pooling")
        if not noise and (refusal or unpooled):
            return plan
        if refusal:
            [name] = only(NOISE_KEYS, self.values)
            raise InputError(
                f"{refusal}, so it cannot go with noise. Set privacy.noise=0, in place of {name}={self[name]:g}."
            )
        if unpooled and not self.mechanism.local:
            raise InputError(
                f"{unpooled}, so it cannot go with noise on the sum. Choose local noise, such as gaussian."
            )
        numbers = {**plan.numbers, **self.mechanism.chosen(), "privacy.noise": noise}
        return replace(plan, numbers=numbers, own_noise=bool(unpooled))

    def _settings(self) -> Layer:
        """The keys that the round reads. An "auto" key has its default, and a schedule its first value."""
        values = self.fixed | self.privacy_keys | only(OPTIMIZER_KEYS, self.objects)
        settings = without(_OUTSIDE_THE_ROUND, values)
        settings |= {name: float(self.keys[name].default) for name in self.automatic()}
        return settings | {name: float(schedule(0)) for name, schedule in self._schedules()}

    def _schedules(self) -> tuple[tuple[str, Any], ...]:
        return tuple((name, x) for name, x in self.objects.items() if self.keys[name].traced)

    def _may_vary(self) -> list[str]:
        """The keys that can change without compiling, unless they are off."""
        compiled = {*_OUTSIDE_THE_ROUND, *self.objects}
        if self.parts.aggregator.keeps_uploads:
            compiled.add("participation")
        return [name for name, key in only(self.values, self.keys).items() if key.traced and name not in compiled]

    def _old_tables(self, clients: int) -> int:
        """Enough past server tables that, but for one chance in a million, every local copy has its own."""
        if self.values.get("eval.table") != "local":
            return 0
        cohort = self.parts.cohort
        if cohort not in (Uniform, Poisson) or self.objects.keys() & {"network.chances", "participation"}:
            return self["rounds"]  # a client may be away for any time
        share = self["participation"]
        if cohort is Uniform:
            share = max(round(share * clients), 1) / clients
        away = 1 if share == 1 else math.ceil(math.log(1e-6 / clients) / math.log1p(-share))
        return min(self["rounds"], away + self["network.delay"])

    def chances(self, data: Dataset) -> np.ndarray | None:
        """None if everyone who is chosen takes part."""
        data = self.bind(data).clients_of(data)
        if chances := self.objects.get("network.chances"):
            return chances.of(data)
        return 1.0 * ~data.forgotten if data.forgotten.any() else None

    def data_identity(self, data: Dataset) -> str:
        """The fingerprint of what this run reads of the data."""
        reads = {"ratings", "silo_of", *self.bind(data).reads}
        if "sequence.window" in self.values or self.values.get("client.half_life"):
            reads.add("order")
        return data.identity(reads)

    def own_parts(self) -> list[type]:
        return [part for part in self.parts.classes() if not is_ours(part)]

    def identity(self, data: Dataset | None = None) -> Identity:
        own = None if self.method in (*METHODS.values(), RatedALS) else self.method
        described = code.describe(own, self.model, self.probes, self.own_parts(), self.objects)
        return Identity(self.values, described, self.data_identity(data) if data else None)

    def to_toml(self) -> str:
        return as_toml(unflatten_dict(self.values, sep="."))


def _reason(plan: Plan, hook: str) -> str | None:
    """The first reason that a part on the uploads' way gives in this hook."""
    return next(filter(None, (getattr(part, hook)() for part in (plan.aggregator, *plan.transforms))), None)


def selection(values: KeyValues) -> str:
    """The validation metric that picks the best round."""
    name = values["eval.select"]
    return name if name in RATING_METRICS else f"{name}@{as_list(values['eval.k'])[0]}"


def as_toml(keys: KeyValues) -> str:
    """TOML cannot hold a file name that is not UTF-8, so its stray bytes become U+FFFD."""
    return tomli_w.dumps(keys).encode(errors="surrogateescape").decode(errors="replace")
