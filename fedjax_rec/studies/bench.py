"""Time a few rounds of the default method at several sizes, on this machine's device."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from fedjax_rec.engine import BY_CLIENT, host_memory, peak_memory
from fedjax_rec.runs.planning import TooLarge, make_simulator
from fedjax_rec.runs.planning.prepare import prepare
from fedjax_rec.runs.training.programs import compile_rounds, first_state, stretches

ITEMS = 10_000
_LEAST_ROUNDS = 3
LEAST_SECONDS = 1.0
STREAMED_BYTES = 2**29  # beyond any cache


def bandwidth(mesh: Mesh) -> float:
    """The bytes a second that the devices read and write together, when they add 1 to a large array in place."""
    length = int(min(STREAMED_BYTES, host_memory() / 8)) // 4 // mesh.size * mesh.size
    x = jax.jit(partial(jnp.zeros, length, jnp.float32), out_shardings=NamedSharding(mesh, BY_CLIENT))()
    add = jax.jit(lambda x: x + 1, donate_argnums=0)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        x = add(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * x.nbytes / min(seconds)


def timed_sizes(sizes: Iterable[int], bytes_a_second: float) -> Iterator[dict[str, Any]]:
    """A row for each number of clients, or the reason why it was skipped. Sizes rise, since a peak never falls."""
    for clients in sorted(set(sizes)):
        row: dict[str, Any] = {"clients": clients, "items": ITEMS}
        try:
            row |= _timed(clients, bytes_a_second)
        except TooLarge as refusal:
            row["skipped"] = f"it needs {refusal.need}"
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            row["skipped"] = "it ran out of memory"
        yield row


def _timed(clients: int, bytes_a_second: float) -> dict[str, float]:
    config, data = prepare([{"data.clients": clients, "data.items": ITEMS}], None)
    sim = make_simulator(config, data)
    start = time.perf_counter()
    get_ready = partial(first_state, sim, jax.random.key(0), sim.hyper)
    advance, state = compile_rounds(sim, sim.hyper, None, False, False, get_ready)
    compile_s = time.perf_counter() - start

    seconds: list[float] = []
    for state, *_, each in stretches(advance, state, 0, math.inf):  # noqa: B007, B020
        seconds.append(each)
        if len(seconds) >= _LEAST_ROUNDS and sum(seconds) >= LEAST_SECONDS:
            break
    round_s = statistics.median(seconds)

    # What no layout can avoid: the state is read and written, and so is a row of the sum for each sample's row.
    samples = len(data.train.items) * (1 + config["client.negatives"])
    needed = 2 * sum(x.nbytes for x in jax.tree.leaves(state)) + 3 * samples * state.shared["Q"][0].nbytes
    peaks = [stats["peak_bytes_in_use"] for device in jax.local_devices() if (stats := device.memory_stats())]
    return {
        "round_s": round_s,
        "clients_per_s": clients / round_s,
        "compile_s": compile_s,
        "peak_memory_gb": max(peaks, default=peak_memory()) / 1e9,
        "bandwidth_share": needed / round_s / bytes_a_second,
    }
