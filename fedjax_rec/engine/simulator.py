"""The simulator: a pytree whose leaves are the clients' data, with a pure `init` and `round`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import KeyValues, as_list

from .arrays import MEMBERS, Params, Ragged, is_ragged, without
from .batching.enrolment import enrol
from .batching.placement import Placement
from .batching.roster import Roster, SizeClass
from .interface import Probe
from .machine.cache import make_room_for_programs
from .machine.devices import BY_CLIENT, EVERYWHERE, make_mesh, place, platform_of
from .machine.hardware import jit_by_work, tracing_for
from .plans.given import SILO_OF, given_of, salt_of
from .plans.plan import USERS, Plan
from .rounds.inspection import Inspection, inspect, start_of
from .rounds.local_copies import COPY
from .rounds.round import Played, run_round
from .rounds.start import initial_state
from .rounds.state import STATE_SPEC, State, seed_of
from .scores.held_out import HeldOut, held_out_metrics
from .scores.in_silos import by_user, of_silos
from .scores.scorer import Scorer

Hyper = dict[str, Array]


@struct.dataclass
class Simulator:
    """What `fr.build` returns: a pytree whose leaves are the clients' data, with pure methods.

    Attributes:
        hyper: the value of each traced key, as a scalar.
        clients: the number of the data's users, or of its silos.
        items: the catalogue's size.

    Examples:
        >>> state = sim.init(jax.random.key(0))
        >>> state, metrics = sim.round(state, {"client.lr": 0.5})
        >>> sim.scores(state, [0, 1]).shape, sim.private(state)["p"].shape
    """

    hyper: Hyper
    rosters: tuple[Roster, ...]  # the data's users first
    fingerprint: Array  # of the data. As a leaf, it lets other data of the same shape share a compilation
    given: Params  # the features and which items are new, if the plan reads them; and the noise's salt
    plan: Plan = struct.field(pytree_node=False)
    probes: tuple[Probe, ...] = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        plan: Plan,
        data: Dataset,
        bounds: Sequence[int],
        probes: tuple[Probe, ...] = (),
        chances: np.ndarray | None = None,
        members: np.ndarray | None = None,
        trained_on: Dataset | None = None,
        peers: Sequence[Dataset] = (),
    ) -> Self:
        """Place the clients on the devices, and schedule them in size classes that end at `bounds`.

        With `members` it holds those users alone, who keep their numbers. `trained_on` is the data that the server's
        parameters came from, if that is not `data`. It has room for the users of any of its `peers`, and so
        shares a compilation with theirs.
        """
        mesh = make_mesh(plan.config["devices"])
        make_room_for_programs()
        given = given_of(plan.reads, data, trained_on) | salt_of(plan.config, data)
        if plan.clients_are != USERS:
            given[SILO_OF] = np.zeros(data.users, np.int32) if data.silo_of is None else data.silo_of
        return cls(
            hyper={name: _scalar(x, mesh) for name, x in plan.numbers.items()},
            rosters=enrol(data, plan, mesh, bounds, chances, members, trained_on, peers),
            fingerprint=place(_words(data.fingerprint), mesh, EVERYWHERE),
            given=jax.tree.map(lambda x: place(x, mesh, EVERYWHERE), given),
            plan=plan,
            probes=probes,
            mesh=mesh,
        )

    @property
    def clients(self) -> int:
        return self.plan.config["clients"]

    @property
    def items(self) -> int:
        return self.plan.items

    def check_data(self, data: Dataset) -> None:
        """Raise `InputError` unless this simulator was built from that split."""
        if not np.array_equal(self.fingerprint, _words(data.fingerprint)):
            raise InputError(f"{self} was not built from {data}, but from another split.")

    @property
    def classes(self) -> list[SizeClass]:
        return [group for roster in self.rosters for group in roster.classes]

    @property
    def placements(self) -> list[Placement]:
        silo_of = self.given.get(SILO_OF)
        return [Placement.of(roster, self.mesh, None if roster.population else silo_of) for roster in self.rosters]

    def without_probes(self) -> Self:
        return replace(self, probes=(), plan=replace(self.plan, probed=False))

    @property
    def rows(self) -> int:
        """The rows of all clients' working sets, padding included: a measure of a full round's work."""
        groups = [group for roster in self.rosters for group in roster.groups]
        pairs = sum(group.room * group.longest for group in groups) if self.plan.on_silos else 0
        return self.mesh.size * (
            sum(group.room * group.width for group in groups) + pairs * (1 + self.plan.task.negatives)
        )

    def init(self, key: Array, hyper: KeyValues | None = None, shared: Params | None = None) -> State:
        """The state before the first round. All later randomness follows from `key`.

        `shared` may give some of the server's parameters, in place of their random start.
        """
        return _init(self, key, self.placed(hyper or {}), shared or {})

    def round(self, state: State, hyper: KeyValues) -> tuple[State, Params]:
        """One round: the new state, and means over the cohort. Keys missing from `hyper` keep their values."""
        return _round(self, state, self.placed(hyper), observed=False)[:2]

    def observe(self, state: State, hyper: KeyValues) -> tuple[State, Params, Params]:
        """As `round`, and also each probe's `[clients]` values by name, in the order of the users' numbers. It is pure.

        A client that was not in the cohort has NaN.
        """
        return _round(self, state, self.placed(hyper), observed=True)

    def inspect(self, state: State, user: int, hyper: KeyValues | None = None) -> Inspection:
        """The next update of the client with this number, as the round would compute it if the client were chosen.

        It runs eagerly and with no padding, so `print`, `breakpoint()` and `jax.debug_nans` work in a method's code.
        """
        if not isinstance(user, Integral) or not 0 <= user < self.clients:
            raise InputError(
                f"No user has the number {user!r}. They run from 0 to {self.clients - 1:,}, as places in data.user_ids."
            )
        placed = self.placed(hyper or {})
        with jax.debug_nans(False), jax.debug_infs(False):  # other clients and padding are no part of this one's update
            starts, population = jax.device_get(jit_by_work(_starts, 0)(self, state, placed, jnp.int32(user)))
        server, numbers, given = jax.device_get((state.with_clients(), placed, self.given))
        plan = self.plan.at(*jax.tree.map(jnp.asarray, (numbers, server.round, given)))
        return inspect(plan, server, starts, population, int(user))

    def private(self, state: State, names: Sequence[str] | None = None) -> Params:
        """The private parameters as NumPy arrays `[users, ...]`. `history` rows are `[users, longest, ...]`.

        With silos, every one but p has a row for each silo.
        """
        placement = self.placements[0]
        private = state.clients.private
        found = placement.to_host({name: private[name] for name in names or without(COPY, private)})
        longest = self.rosters[0].classes[-1].history_rows

        def plain(x: Ragged) -> np.ndarray:
            return x.blocks if x.of == MEMBERS else placement.padded(x, longest)

        return {name: plain(x) if is_ragged(x) else x for name, x in found.items()}

    def placed(self, hyper: KeyValues) -> Hyper:
        """`self.hyper` with these numbers in place of its own, in the one form that compiles once."""
        placed = dict(self.hyper)
        for name, value in hyper.items():
            if name in dict(self.plan.compiled):
                raise InputError(f"{name} is compiled into this simulator. Build another, with {name}={value}.")
            if name not in placed:
                raise InputError(f"{name!r} is not a traced number of this simulator. {nearest(name, placed)}")
            if not isinstance(value, Array):
                self._check_room(name, value)
            if isinstance(value, jax.core.Tracer):
                value = value.astype(jnp.float32)
            elif getattr(getattr(value, "sharding", None), "mesh", None) != self.mesh:
                value = _scalar(value, self.mesh)
            placed[name] = value
        return placed

    def _check_room(self, name: str, value: float) -> None:
        """A traced key may lower the size of an added population, but not raise it."""
        for index in range(1, len(self.plan.populations)):
            added = self.plan.at({**self.plan.numbers, name: value}).populations[index]
            room = sum(roster.enrolled for roster in self.rosters if roster.population == index)
            if added.count() > room:
                raise InputError(
                    f"This simulator has room for {room} {added.name}. Build another, with {name}={value}."
                )

    def scores(self, state: State, users: ArrayLike) -> Array:
        """The `[users, items]` scores of these users, by their numbers in the data set. It is pure.

        A number that is no user's gets NaN.
        """
        return _scores(self, state, jnp.atleast_1d(jnp.asarray(users, jnp.int32)))

    def evaluate(
        self, state: State, data: Dataset | HeldOut, part: str = "validation", k: int | Sequence[int] = 10
    ) -> Params:
        """The metrics of `fr.evaluate` as JAX scalars. It is pure, and so works inside `jit`, `scan` and `vmap`.

        A data set is compiled in as a constant. For a large one, pass `fr.HeldOut.of(data, part)` as an argument.
        """
        if isinstance(data, Dataset) and not isinstance(self.fingerprint, jax.core.Tracer):
            self.check_data(data)
        ranked = self.plan.config["eval.items"]
        held_out = HeldOut.of(data, part, ranked) if isinstance(data, Dataset) else data
        if (held_out.pool is None) != (ranked == "all"):
            raise InputError(f"This simulator has eval.items={ranked}. Pass fr.HeldOut.of(data, part, {ranked!r}).")
        if held_out.part == "test" and self.plan.config["eval.context"] == "validation":
            raise InputError(
                "Under eval.context=validation the test's clients have other histories, which a pure function cannot "
                "give them. Use fr.evaluate for the test, or set eval.context=train."
            )
        return _evaluate(self, state, held_out, tuple(as_list(k)))

    def on_devices(self, work: Callable[..., Any], specs: Any, out_specs: Any, hyper: Hyper, *arguments: Any) -> Any:
        """`work(plan, rosters, *arguments)` on each device, with its shard of the clients. A state comes first."""

        def shard(rosters: tuple[Roster, ...], hyper: Hyper, given: Params, *arguments: Any) -> Any:
            round = arguments[0].round if isinstance(arguments[0], State) else 0
            with tracing_for(platform_of(self.mesh)):
                return work(self.plan.at(hyper, round, given), rosters, *arguments)

        # Without check_vma, a gradient for a replicated input stays on its device and is not summed over all.
        specs = BY_CLIENT, EVERYWHERE, EVERYWHERE, *specs
        mapped = jax.shard_map(shard, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
        return mapped(self.rosters, hyper, self.given, *arguments)

    def __repr__(self) -> str:
        tiles = self.rosters[0].tile_schedule
        schedule = f"tiles of {tiles[0].positives}" if tiles else f"{len(self.classes)} size classes"
        clients = "silos" if self.plan.on_silos else "clients"
        return (
            f"Simulator({self.plan.method.name}, {self.clients:,} {clients} in {schedule}, "
            f"{self.items:,} items, {self.mesh.size} devices)"
        )


def state_to_come(sim: Simulator) -> State:
    """The shapes of a state and their places on the devices, for compiling before there is one."""

    def placed(spec: jax.P, part: Any) -> Any:
        sharding = jax.NamedSharding(sim.mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part)

    rng = jax.eval_shape(jax.random.key, 0)
    return jax.tree.map(placed, STATE_SPEC, jax.eval_shape(Simulator.init, sim, rng, sim.hyper))


def _scalar(value: Any, mesh: Mesh) -> Array:
    with jax.ensure_compile_time_eval():
        return place(np.asarray(value, np.float32), mesh, EVERYWHERE)


def _words(fingerprint: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(fingerprint), np.uint32)


@jax.jit
def _init(sim: Simulator, rng: Array, hyper: Hyper, shared: Params) -> State:
    start = partial(initial_state, probes=sim.probes)
    return sim.on_devices(start, [EVERYWHERE, EVERYWHERE], STATE_SPEC, hyper, seed_of(rng), shared)


@partial(jax.jit, static_argnames="observed")
def _round(sim: Simulator, state: State, hyper: Hyper, observed: bool) -> tuple[State, Params, Params]:
    played = play(sim, state, hyper)
    return played.state, played.metrics, played.by_user if observed else {}


def play(sim: Simulator, state: State, hyper: Hyper) -> Played:
    """`run_round` on every device."""
    specs: Any = STATE_SPEC, EVERYWHERE, EVERYWHERE, EVERYWHERE
    return sim.on_devices(partial(run_round, probes=sim.probes), [STATE_SPEC], Played(*specs), hyper, state)


@jax.jit
def silo_parameters(sim: Simulator, state: State) -> Params:
    """`[silos, ...]`: what each silo's users are scored with, beside the broadcast and their own p."""
    return sim.on_devices(
        lambda plan, rosters, x: of_silos(plan, rosters[0], x), [STATE_SPEC], EVERYWHERE, sim.hyper, state
    )


def _starts(sim: Simulator, state: State, hyper: Hyper, user: Array) -> Any:
    return sim.on_devices(start_of, [STATE_SPEC, EVERYWHERE], EVERYWHERE, hyper, state, user)


@jax.jit
def _scores(sim: Simulator, state: State, users: Array) -> Array:
    def scores(plan: Plan, rosters: tuple[Roster, ...], state: State, users: Array) -> Array:
        return Scorer(*by_user(plan, rosters[0], state)).of_numbers(users)

    return sim.on_devices(scores, [STATE_SPEC, EVERYWHERE], EVERYWHERE, sim.hyper, state, users)


@partial(jax.jit, static_argnames="k")
def _evaluate(sim: Simulator, state: State, held_out: HeldOut, k: tuple[int, ...]) -> Params:
    def metrics(plan: Plan, rosters: tuple[Roster, ...], state: State, held_out: HeldOut) -> Params:
        return held_out_metrics(Scorer(*by_user(plan, rosters[0], state), held_out.pool), held_out, k)

    return sim.on_devices(metrics, [STATE_SPEC, EVERYWHERE], EVERYWHERE, sim.hyper, state, held_out)
