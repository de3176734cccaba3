"""Clients that learn their private parameters anew from other histories, while the server's stand still.

Going on from the trained ones is no more accurate, and is slower to follow a change of taste.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fedjax_rec.aggregators.mean import Mean
from fedjax_rec.cohorts import Uniform
from fedjax_rec.data import Dataset, with_validation
from fedjax_rec.engine import (
    BY_CLIENT,
    EVERYWHERE,
    Client,
    ClientState,
    Method,
    Params,
    Plan,
    Population,
    Sampler,
    Simulator,
    State,
    Storage,
    add_rows,
    class_bounds,
    compile_ahead,
    jit_by_work,
    leading,
    only,
    place,
    row_bytes,
    shapes_of,
    state_to_come,
    without,
)
from fedjax_rec.engine.arrays import is_ragged, not_finite
from fedjax_rec.engine.batching.roster import Roster
from fedjax_rec.engine.plans.given import OF_SILOS
from fedjax_rec.engine.rounds.local_copies import OldTables
from fedjax_rec.engine.simulator import silo_parameters
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import Ranks

_ROUNDS = 50
_MEMBER_STEPS = 4
_MEMBER_RATE = 0.02
# With the server still, nothing that happens between it and a client matters.
ALONE = {"participation": 1.0, "devices": 0, "network.dropout": 0.0, "network.delay": 0}


def clients_alone(
    plan: Plan, data: Dataset, trained_on: Dataset, bounds: Sequence[int] = (), members: np.ndarray | None = None
) -> Simulator:
    """A simulator of the users of `data`, or of its `members`, for a run of `plan` that was `trained_on` other data."""
    if plan.on_silos:
        plan = _vectors_alone(plan.of_users(data.users))
    makers = plan.makers
    dropped = ["clients", "privacy.noise"] if plan.own_noise else ["clients"]
    alone = replace(
        plan,
        makers=makers._replace(
            aggregator=makers.method.aggregator or Mean, populations=makers.populations[:1], cohort=Uniform
        ),
        clients=data.users,
        items=data.items,
        compiled=tuple((name, ALONE.get(name, x)) for name, x in plan.compiled),
        schedules=tuple((name, x) for name, x in plan.schedules if name not in ALONE),
        old_tables=min(plan.old_tables, 1),
        probed=False,
        numbers={name: ALONE.get(name, x) for name, x in without(dropped, dict(plan.numbers)).items()},
        own_noise=False,
    )
    bounds = bounds or class_bounds(data.train.sizes, alone, rounds=_ROUNDS if _learns(alone) else 1)
    return Simulator.create(alone, data, bounds, members=members, trained_on=trained_on)


def _vectors_alone(plan: Plan) -> Plan:
    compiled = dict(plan.compiled) | {"client.batch_size": 0}
    return replace(plan, makers=plan.makers._replace(populations=(_Member,)), compiled=tuple(compiled.items()))


class _Member(Population):
    """A user of a silo, who learns p while the silo's parameters stand still. A silo's rates suit only its batches."""

    measured = False

    def train(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        decay = self.config.get("private.weight_decay", 0.0)
        optimizer = optax.chain(optax.add_decayed_weights(decay), optax.adam(_MEMBER_RATE))
        local = client.train({"p": params["p"]}, {"p": optimizer}, _MEMBER_STEPS, lambda x: method.score(params | x))
        nothing = optax.tree.zeros_like(shapes_of(Storage(method).messages, len(client.ids)))
        return params | local, nothing, state


def in_their_silos(alone: Simulator, sim: Simulator, state: State) -> Simulator:
    """`alone`, whose users are lent the parameters that their silos have in a run's `state`, if it has silos."""
    return with_silos(alone, jax.device_get(silo_parameters(sim, state))) if sim.plan.on_silos else alone


def with_silos(alone: Simulator, params: Params) -> Simulator:
    placed = jax.tree.map(lambda x: place(np.asarray(x), alone.mesh, EVERYWHERE), params)
    return replace(alone, given=alone.given | {OF_SILOS: placed})


def refitted(
    sim: Simulator, shared: Params, kept: Params, rng: Array, meanwhile: Callable[[], None] = lambda: None
) -> State:
    """The state of `sim`'s clients after they have trained on these `shared` parameters.

    Of what the server's parts have `kept`, they need the state of the sampler of their negatives.
    `meanwhile` is called while their training compiles.
    """
    init = jit_by_work(Simulator.init, 0)
    compile_ahead(init, sim, rng, sim.hyper)
    train = jit_by_work(_train_clients, sim.rows * row_bytes(sim.plan.storage) / 4 * _ROUNDS)
    if learns := _learns(sim.plan, sim.rosters[0].fitted):
        compile_ahead(train, sim, state_to_come(sim))
    meanwhile()
    state = init(sim, rng, sim.hyper)
    sampler = only([Sampler.entry], kept)
    state = replace(state, shared=_overlaid(state.shared, shared), kept=_overlaid(state.kept, sampler))
    return train(sim, state) if learns else state


def _learns(plan: Plan, fitted: Collection[str] = ()) -> bool:
    """Whether a round changes anything of a client's that its scores depend on."""
    storage = plan.storage
    unfitted = [name for name in storage.private if name in storage.own and name not in fitted]
    return bool(storage.trained(shared=False) or unfitted or plan.old_tables)


def _overlaid(own: Params, given: Params) -> Params:
    """`own` with the `given` arrays in it. Those get rows of zeros for the items that only their features name."""

    def placed(x: Array, like: Array) -> Array:
        missing = [(0, more) for more in np.subtract(like.shape, x.shape).clip(0)]
        return jax.device_put(np.pad(x, missing) if x.shape != like.shape else np.asarray(x), like.sharding)

    return jax.tree.map(placed, own | given, own)


def _train_clients(sim: Simulator, state: State) -> State:
    """Rounds of which only the clients' half is kept. A client that would diverge stays as it was."""

    def one(_: int, before: State) -> State:
        after, _metrics = sim.round(before, {})
        specs = [BY_CLIENT, BY_CLIENT]
        clients = sim.on_devices(_if_finite, specs, BY_CLIENT, sim.hyper, after.clients, before.clients)
        return replace(
            before, round=after.round, clients=clients, kept=before.kept | only([OldTables.entry], after.kept)
        )

    return jax.lax.fori_loop(0, _ROUNDS, one, state)


def _if_finite(plan: Plan, rosters: tuple[Roster, ...], new: ClientState, old: ClientState) -> ClientState:
    """The `new` state of each client whose numbers are all finite, and the `old` one of the others."""
    [roster] = rosters

    def slots_of(x: Any) -> Any:
        """The client of each entry of the first axis."""
        slots = jnp.arange(roster.slots)
        if is_ragged(x):
            return replace(x, blocks=roster.spans[x.of].owners(), tail=None if x.tail is None else slots)
        return slots

    owners = jax.tree.map(slots_of, new, is_leaf=is_ragged)
    faults = jnp.zeros(roster.slots, int)
    for slots, x in zip(jax.tree.leaves(owners), jax.tree.leaves(new), strict=True):
        faults = add_rows(faults, slots, jax.vmap(not_finite)(x))
    return jax.tree.map(lambda slots, a, b: jnp.where(leading(faults[slots] == 0, a), a, b), owners, new, old)


class Context:
    """`eval.context=validation`: the clients of a run, who also hold their validation items. The server sees none."""

    def __init__(self, plan: Plan, data: Dataset, training_alone: bool = False) -> None:
        self.data = data if training_alone else with_validation(data)
        self.sim = clients_alone(plan, self.data, data)
        self._last: tuple[Simulator, State, tuple[Simulator, State]] | None = None

    def following(self, sim: Simulator, state: State) -> tuple[Simulator, State]:
        """Those clients, fitted to the server of a run's `state`. The last answer is remembered."""
        if not (self._last and self._last[0] is sim and self._last[1] is state):
            numbers = {name: sim.hyper[name] for name in self.sim.hyper if name not in ALONE}
            ours = in_their_silos(replace(self.sim, hyper=self.sim.placed(numbers)), sim, state)
            rng = jax.random.wrap_key_data(jax.device_get(state.seed), impl="threefry2x32")
            self._last = sim, state, (ours, refitted(ours, state.shared, state.kept, rng))
        return self._last[2]


class EvaluatorInContext(Evaluator):
    """It takes a run's own simulator and state, and ranks for the clients of the `context`."""

    def __init__(self, context: Context, part: EvaluationSet, scorings: float = math.inf) -> None:
        # A ranking of the catalogue leaves out the history by itself, and one of a pool does not.
        also_known = part.also_known - context.data.train if part.pool is None else part.also_known
        super().__init__(context.sim, replace(part, also_known=also_known), scorings)
        self.part = replace(self.part, also_known=part.also_known)
        self.context = context

    def beside(self, part: EvaluationSet) -> Evaluator:
        return EvaluatorInContext(self.context, part, self.scorings)

    def __call__(self, sim: Simulator, state: State) -> Ranks:
        return super().__call__(*self.context.following(sim, state))

    def top(self, sim: Simulator, state: State, k: int) -> tuple[np.ndarray, np.ndarray]:
        return super().top(*self.context.following(sim, state), k)


def evaluator_of_test(sim: Simulator, part: EvaluationSet, scorings: float = math.inf) -> Evaluator:
    """For the test, in the simulator's `eval.context`."""
    if sim.plan.config["eval.context"] == "train":
        return Evaluator(sim, part, scorings)
    return EvaluatorInContext(Context(sim.plan, part.data), part, scorings)
