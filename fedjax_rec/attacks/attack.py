"""What an attack's author writes, and the fake clients that carry it out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import tree

from fedjax_rec.aggregators.order import share_of
from fedjax_rec.data import Dataset, mix
from fedjax_rec.engine import (
    Client,
    ClientData,
    Method,
    Outcome,
    Parameters,
    Params,
    Part,
    Plan,
    Population,
    Samples,
    Settings,
    in_cohort,
    only,
    stepped_names,
)
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, KeyValues

TARGET = {"attack.target": Key("", "the id of the item to promote; by default one of the least popular")}
_COPIED = 4  # the hash that picks whose history a fake client copies


class Attack(Part):
    """What fake clients upload. Name it, or pass the class, in the key `attack.name`.

    A fake client sees what any client does: `self.server.shared`, and the keys. Its upload passes only the
    transforms that are `enforced`, and its own `parameters` have no rows. It keeps the guarantee if it has a
    `width`, and reads no honest client's data.

    Examples:
        >>> class Idle(fr.attacks.Attack):
        ...     def forge(self, method, params, state, client):
        ...         params, upload = method.update(params, client)
        ...         return params, jax.tree.map(jnp.zeros_like, upload), state
    """

    keys = {
        "attack.share": Key(0.05, "fake clients, as a share of the honest ones", most=10, off_at_zero=True),
        "attack.scale": Key(1.0, "what a fake client multiplies its upload by"),
    }
    entry = "attack.state"
    state_prefix = "attack: "
    # 0 gives each fake client a copy of a random honest client's history. A targeted attack names so many rows.
    width: ClassVar[int] = 0

    def first_round(self) -> int:
        """The first round, from 0, in which it uploads anything. A run that ends before is refused."""
        return 0

    def rows(self, target: Array, state: Params) -> Array:
        """The `[width]` distinct items whose rows it uploads, the target first. Padding is the catalogue's size."""
        return target[None]

    def forge(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        """One fake client's new parameters, its upload, and its new state."""
        raise NotImplementedError


class FakeClients(Population):
    """The population that an attack adds. It hands the hooks of a part on to the attack."""

    name = "fake clients"
    entry = Attack.entry
    state_prefix = Attack.state_prefix
    measured = False

    def __init__(self, attack: type[Attack], config: Settings) -> None:
        super().__init__(config)
        self.attack = attack(config)
        self.width = attack.width

    def check(self) -> None:
        self.attack.check()

    def begin(self) -> None:
        self.attack.begin()

    def parameters(self, messages: Parameters) -> Parameters:
        return self.attack.parameters(messages)

    def init(self) -> Any:
        return self.attack.init()

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        return self.attack.emit(outcome, state)

    def update(self, sums: Any) -> Any:
        return self.attack.update(sums)

    def metrics(self, sums: Any) -> Params:
        return self.attack.metrics(sums)

    def runs(self, parts: Sequence[Any]) -> list[Any]:
        return [part for part in parts if part is self or part.enforced]

    def count(self) -> Array:
        """The number of fake clients. A plain number stays one under `jit`."""
        with jax.ensure_compile_time_eval():
            return share_of(jnp.asarray(self.config["attack.share"], jnp.float32), self.config["clients"])

    def first_round(self) -> int:
        return self.attack.first_round() if self.config["attack.share"] > 0 else 0

    def present(self, numbers: Array) -> Array:
        return (numbers >= 0) & (numbers < self.config["clients"] + self.count())

    def enrol(self, data: Dataset) -> np.ndarray:
        return (mix(data.seed, _COPIED, np.arange(int(self.count()))) % np.uint64(data.users)).astype(np.int64)

    def holdings(self, given: ClientData, data: Dataset) -> ClientData:
        """Under a targeted attack, a fake client's history is the target alone."""
        if not self.width:
            return given
        size = np.minimum(given.size, 1)
        target = np.full(size.sum(), attack_target(data, self.config), np.int32)
        events = jax.tree.map(lambda x: np.zeros(len(target), x.dtype), given.events)
        return replace(given, size=size, items=replace(given.items, blocks=target), events=events)

    def chosen(self, numbers: Array) -> Array:
        size = jnp.round(self.config["participation"] * self.count())
        drawn = in_cohort(self.server.stream("fake clients"), numbers - self.server.clients, size, self.count())
        return drawn & self.present(numbers)

    def samples(self, data: ClientData, state: Params) -> Samples:
        """The rows that the attack names. The one sample is the target."""
        items = self.server.items
        ids = jnp.where(data.size > 0, self.attack.rows(data.items[0], state), items).astype(jnp.int32)
        row = jnp.zeros(1, jnp.int32)
        return Samples(ids=ids, row=row, counts=1.0 * (ids < items), positives=data.size, total=data.size)

    def train(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        return self.attack.forge(method, params, state, client)


@cache  # so that equal plans stay equal
def fake_clients(attack: type[Attack]) -> Callable[[Settings], Population]:
    return partial(FakeClients, attack)


def fakes_in(plan: Plan) -> FakeClients | None:
    """None if the run has no attack, or its share is 0, which asks for the exposure alone."""
    return next((x for x in plan.populations if isinstance(x, FakeClients) and x.config["attack.share"] > 0), None)


def attack_target(data: Dataset, config: KeyValues) -> int:
    target = config["attack.target"]
    if not target:
        return int(np.bincount(data.train.items, minlength=data.items).argmin())
    if target not in data.item_ids:
        raise InputError(f"attack.target={target!r} is no item of the data.")
    return int((data.item_ids == target).argmax())


class Targeted(Attack):
    """An attack on the item `attack.target`, whose row is the first of its `width` rows. A subclass writes
    `changes`.

    Examples:
        >>> class Copy(fr.attacks.Targeted):
        ...     def changes(self, method, params, state, client):
        ...         return {"Q": self.server.shared["Q"][:1] - params["Q"]}, state
        >>> fr.run("fedmf", data, {"attack.name": Copy}, rounds=2).test["er@10"]
    """

    width = 1
    keeps_guarantee = True

    def parameters(self, messages: Parameters) -> Parameters:
        if "Q" not in messages:
            raise InputError(f"{self.name} forges changes to the item table Q, which this method does not upload.")
        return {}

    def changes(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params]:
        """The changes to some of the shared parameters that it uploads, before `attack.scale`; and its new state."""
        raise NotImplementedError

    def forge(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        changes, state = self.changes(method, params, state, client)
        nothing = {
            name: jnp.zeros((len(client.ids), *x.shape[1:])) if name in self.server.tables else tree.zeros_like(x)
            for name, x in self.server.messages.items()
        }
        return params, nothing | tree.scale(self.config["attack.scale"], changes), state

    def query_length(self, params: Params) -> int:
        """The length of p. A method that makes p from the history has none stored, and scores Q against it."""
        return len(params.get("p", params["Q"][0]))

    def promotion(self, method: Method, params: Params, users: Array, weights: Array) -> Params:
        """What an honest client would upload for the target with label 1, summed over these `[users, dim]` vectors."""

        def loss(shared: Params) -> Array:
            return weights @ jax.vmap(lambda p: jax.nn.softplus(-method.score(params | shared | {"p": p})[0]))(users)

        gradient = jax.grad(loss)(only(stepped_names(method), params))
        rates = method.upload_rates()
        return {name: tree.scale(-1.0 * rates[name], x) for name, x in gradient.items()}
