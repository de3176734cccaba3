"""The simulator: a pytree whose leaves are the clients' data, with a pure `init` and `round`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from jax.typing import ArrayLike

from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.arrays.blocks import for_each
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.batching.size_classes import SizeClass, batch_clients, class_bounds, honest
from fedjax_rec.engine.interface.client import HALF_LIFE
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.interface.probe import Probe
from fedjax_rec.engine.machine.devices import BY_CLIENT, DEVICES, EVERYWHERE, make_mesh, on_several_cpus, place
from fedjax_rec.engine.machine.lapack import loop_over_batches
from fedjax_rec.engine.machine.pacing import pace_compiled_calls
from fedjax_rec.engine.network import DELAY, SHARE, fake_clients
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.engine.rounds.clients import ClientUpdate, Metrics
from fedjax_rec.engine.rounds.round import run_round
from fedjax_rec.engine.rounds.state import INITIAL, STATE_SPEC, State, initial_clients, key_words
from fedjax_rec.engine.scores.held_out import HeldOut, held_out_metrics
from fedjax_rec.engine.scores.scorer import Scorer
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import as_list

Hyper = dict[str, Array]

loop_over_batches()


@struct.dataclass
class Simulator:
    """What `fr.build` returns: a pytree whose leaves are the clients' data, with pure methods.

    Attributes:
        hyper: the value of each traced key, as a scalar.
        clients: the number of honest clients.
        items: the catalogue's size.

    Examples:
        >>> state = sim.init(jax.random.key(0))
        >>> state, metrics = sim.round(state, {"client.lr": 0.5})
        >>> sim.scores(state, [0, 1]).shape, sim.private(state)["p"].shape
    """

    hyper: Hyper
    classes: tuple[SizeClass, ...]
    _fingerprint: Array  # of the data. As a leaf, it lets other data of the same shape share a compilation
    method: type[Method] = struct.field(pytree_node=False)
    probes: tuple[Probe, ...] = struct.field(pytree_node=False)
    structure: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False)  # the settings that compile
    clients: int = struct.field(pytree_node=False)
    items: int = struct.field(pytree_node=False)
    kept_tables: int = struct.field(pytree_node=False)  # for local copies; 0 if none is scored
    mesh: Mesh = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        method: type[Method],
        data: Dataset,
        settings: Mapping[str, Any],
        traced: Sequence[str],
        kept_tables: int,
        probes: tuple[Probe, ...],
        bounds: Sequence[int] | None = None,
        rounds: float = np.inf,
        chances: np.ndarray | None = None,
        members: np.ndarray | None = None,
        trained_on: Dataset | None = None,
    ) -> Self:
        """Batch the clients and place them on the devices. The `traced` among `settings` become `hyper`.

        `bounds` are those of an earlier simulator, whose state this one is to take. Without them,
        the size classes are chosen for about so many `rounds`. With `members` it holds those users alone, who keep
        their numbers. `trained_on` is the data that the server's parameters came from, if that is not `data`.
        """
        mesh, layout = (
            make_mesh(DEVICES(settings)),
            Layout(method({**settings, "clients": data.users, "items": data.items})),
        )
        layout.aggregator.check()
        structure = tuple(sorted(item for item in settings.items() if item[0] not in traced))
        hyper = {key: place(np.asarray(settings[key], np.float32), mesh, EVERYWHERE) for key in traced}
        fitted = _fitted(method(dict(structure)), data, trained_on)
        bounds = bounds or class_bounds(data.train.sizes, data.items, layout, rounds=rounds)
        classes = batch_clients(data, layout, mesh, fitted, bounds, chances, members)
        fingerprint = place(_words(data.fingerprint), mesh, EVERYWHERE)
        return cls(hyper, classes, fingerprint, method, probes, structure, data.users, data.items, kept_tables, mesh)

    def check_data(self, data: Dataset) -> None:
        """Raise `InputError` unless this simulator was built from that split."""
        if not np.array_equal(self._fingerprint, _words(data.fingerprint)):
            raise InputError(f"{self} was not built from {data}, but from another split.")

    @property
    def _bounds(self) -> list[int]:
        """The longest history of each size class."""
        return [group.history.shape[1] for group in honest(self.classes)]

    @property
    def rows(self) -> int:
        """The rows of all clients' working sets, padding included: a measure of a full round's work."""
        return sum(len(group.users) * group.width for group in self.classes)

    def init(self, key: Array, hyper: Mapping[str, Any] | None = None) -> State:
        """The state before the first round. All later randomness follows from `key`."""
        return _init(self, key, self.placed(hyper or {}))

    def round(self, state: State, hyper: Mapping[str, Any]) -> tuple[State, Metrics]:
        """One round: the new state, and means over the cohort. Keys missing from `hyper` keep their values."""
        return _round(self._paced(), state, self.placed(hyper))

    def private(self, state: State, names: Sequence[str] | None = None) -> Params:
        """The private parameters as NumPy arrays `[users, ...]`. `history` rows are `[users, longest, ...]`."""
        users = np.concatenate([process_allgather(group.users, tiled=True) for group in honest(self.classes)])
        order = np.argsort(users)[-self.clients :]

        def joined(*parts: Array) -> np.ndarray:
            arrays = [process_allgather(part, tiled=True) for part in parts]
            longest = arrays[-1].shape[1:]
            pads = [[(0, 0), *((0, b - a) for a, b in zip(x.shape[1:], longest, strict=True))] for x in arrays]
            return np.concatenate(list(map(np.pad, arrays, pads)))[order]

        owns = state.clients[: len(honest(self.classes))]
        return jax.tree.map(joined, *({name: own.private[name] for name in names or own.private} for own in owns))

    def placed(self, hyper: Mapping[str, Any]) -> Hyper:
        """`self.hyper` with these numbers in place of its own, in the one form that compiles once."""
        placed = dict(self.hyper)
        for key, value in hyper.items():
            if key in dict(self.structure):
                raise InputError(f"{key} is compiled into this simulator. Build another, with {key}={value}.")
            if key not in placed:
                raise InputError(f"{key!r} is not a traced number of this simulator. {nearest(key, placed)}")
            if key == SHARE.name and not isinstance(value, jax.Array):
                room = sum(group.fakes for group in self.classes)
                if fake_clients(value, self.clients) > room:
                    raise InputError(
                        f"This simulator has room for {room} fake clients. Build another, with {key}={value}."
                    )
            if isinstance(value, jax.core.Tracer):
                value = value.astype(jnp.float32)
            elif getattr(getattr(value, "sharding", None), "mesh", None) != self.mesh:
                with jax.ensure_compile_time_eval():
                    value = place(np.asarray(value, np.float32), self.mesh, EVERYWHERE)
            placed[key] = value
        return placed

    def configured(self, hyper: Hyper, round: Array | int = 0) -> Method:
        """The method, with the structure, these numbers, and each schedule's value in that `round` as its `config`."""
        structure = dict(self.structure)
        scheduled = {key: jnp.asarray(schedule(round), float) for key, schedule in structure["schedules"]}
        return self.method(
            structure | hyper | scheduled | {"round": round, "clients": self.clients, "items": self.items}
        )

    def scores(self, state: State, users: ArrayLike) -> Array:
        """The `[users, items]` scores of these users, by their numbers in the data set. It is pure.

        A number that is no user's gets NaN.
        """
        return _scores(self._paced(), state, jnp.atleast_1d(jnp.asarray(users, jnp.int32)))

    def evaluate(
        self, state: State, data: Dataset | HeldOut, part: str = "validation", k: int | Sequence[int] = 10
    ) -> Metrics:
        """The metrics of `fr.evaluate` as JAX scalars. It is pure, and so works inside `jit`, `scan` and `vmap`.

        A data set is compiled in as a constant. For a large one, pass `fr.HeldOut.of(data, part)` as an argument.
        """
        if isinstance(data, Dataset) and not isinstance(self._fingerprint, jax.core.Tracer):
            self.check_data(data)
        held_out = HeldOut.of(data, part) if isinstance(data, Dataset) else data
        return _evaluate(self._paced(), state, held_out, tuple(as_list(k)))

    def _paced(self) -> Self:
        if on_several_cpus(self.mesh):
            pace_compiled_calls()
        return self

    def _on_devices(self, work: Callable[..., Any], specs: Any, out_specs: Any, hyper: Hyper, *arguments: Any) -> Any:
        """`work(method, classes, *arguments)` on each device, with its shard of the clients. A state comes first."""

        def shard(classes: tuple[SizeClass, ...], hyper: Hyper, *arguments: Any) -> Any:
            round = arguments[0].round if isinstance(arguments[0], State) else 0
            # By default a GPU or a TPU rounds a product's factors to a few digits, which reorders top-10 lists.
            with jax.default_matmul_precision("highest"):
                return work(self.configured(hyper, round), classes, *arguments)

        # Without check_vma, a gradient for a replicated input stays on its device and is not summed over all.
        specs = BY_CLIENT, EVERYWHERE, *specs
        mapped = jax.shard_map(shard, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
        return mapped(self.classes, hyper, *arguments)

    def __repr__(self) -> str:
        return (
            f"Simulator({self.method.name}, {self.clients:,} clients in {len(self.classes)} size classes, "
            f"{self.items:,} items, {self.mesh.size} devices)"
        )


def _fitted(method: Method, data: Dataset, trained_on: Dataset | None) -> Params:
    if type(method).fit is Method.fit:
        return {}
    if trained_on is None:
        return method.fit(_weighted(data, method.config))
    return method.refit(_weighted(trained_on, method.config), _weighted(data, method.config))


def _weighted(data: Dataset, structure: Mapping[str, Any]) -> Any:
    matrix = data.train.matrix(data.items)
    if half_life := HALF_LIFE(structure):
        matrix.data = np.maximum(0.5 ** (data.ages() / half_life), 1e-30)  # so that no entry becomes a 0
    return matrix


def _words(fingerprint: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(fingerprint), np.uint32)


@jax.jit
def _init(sim: Simulator, key: Array, hyper: Hyper) -> State:
    def initial(method: Method, classes: tuple[SizeClass, ...], key_data: Array) -> State:
        layout, stream = Layout(method), Stream(*key_data).fold(INITIAL)
        shared = {name: kind.draw(stream, sim.items) for name, kind in layout.shared.items()}
        private = {name: kind.initial(stream, sim.items, classes) for name, kind in layout.private.items()}
        copied = shared if sim.kept_tables or sim.probes else None
        past = for_each(DELAY(method.config), shared) if DELAY(method.config) else {}
        kept = {name: x for transform in layout.transforms for name, x in transform.server_state().items()}
        shared = shared | {n: for_each(sim.clients, kind.draw(stream, sim.items)) for n, kind in layout.records.items()}
        tables = {n: jnp.zeros((sim.kept_tables, *shared[n].shape)) for n in layout.tables if sim.kept_tables}
        memory = tuple(probe.server_memory(sim.items) for probe in sim.probes)
        state = State(
            jnp.zeros((), jnp.int32), key_data, shared, method.server_state(shared), tables, memory, (), past, kept
        )
        clients = []
        for i, group in enumerate(classes):
            width = (
                group.width
                if copied is None
                else ClientUpdate.of(method, (), sim.clients, sim.items, state).width(group)
            )
            own = {name: x[i] for name, x in private.items()}
            if group.fake:
                own |= {name: x.initial(stream, sim.items, [group])[0] for name, x in layout.attack_state.items()}  # type: ignore[attr-defined]
            clients.append(initial_clients(layout, sim.probes, group, width, own, None if group.fake else copied))
        return replace(state, clients=tuple(clients))

    return sim._on_devices(initial, [EVERYWHERE], STATE_SPEC, hyper, key_words(key))


@jax.jit
def _round(sim: Simulator, state: State, hyper: Hyper) -> tuple[State, Metrics]:
    work = partial(run_round, probes=sim.probes, clients=sim.clients, items=sim.items)
    return sim._on_devices(work, [STATE_SPEC], (STATE_SPEC, EVERYWHERE), hyper, state)


@jax.jit
def _scores(sim: Simulator, state: State, users: Array) -> Array:
    def scores(method: Method, classes: tuple[SizeClass, ...], state: State, users: Array) -> Array:
        return Scorer(method, sim.clients, sim.items, state).of_users(classes, users)

    return sim._on_devices(scores, [STATE_SPEC, EVERYWHERE], EVERYWHERE, sim.hyper, state, users)


@partial(jax.jit, static_argnames="k")
def _evaluate(sim: Simulator, state: State, held_out: HeldOut, k: tuple[int, ...]) -> Metrics:
    def metrics(method: Method, classes: tuple[SizeClass, ...], state: State, held_out: HeldOut) -> Metrics:
        return held_out_metrics(Scorer(method, sim.clients, sim.items, state), classes, held_out, k)

    return sim._on_devices(metrics, [STATE_SPEC, EVERYWHERE], EVERYWHERE, sim.hyper, state, held_out)
