"""Sizes and compiler flags for each kind of device. Those for a CPU are measured, and the others reasoned."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import jax
import jaxlib

from .host import usable_cores

Value = TypeVar("Value")
_platform: ContextVar[str | None] = ContextVar("platform", default=None)


class Budgets(NamedTuple):
    chunk_rows: int  # rows of the working sets in one vmap
    tile_chunks: int  # a vmap of tiles takes so many times as many rows
    class_price: float  # what compiling one more size class costs, in steps on a row
    chunk_price: float  # what visiting a chunk costs whatever its size, in steps on a row
    scores_at_once: int  # in evaluation
    block: tuple[int, int]  # the clients and the items of one block of dot products
    rows_a_call: int  # small rounds share a call until they have this many rows
    rows_together: int  # a sweep vmaps its runs until they have this many rows
    light_work: float  # a program that computes fewer numbers than this costs more to optimise than to run
    items_solved: int  # the items whose least squares the server solves at once
    feature_entries: int  # of the sparse features, in one step of a product
    list_columns: int  # of the clients' lists of items, gathered at once in evaluation
    unrolled_steps: int  # up to so many local steps on the whole batch need no loop
    narrow_rows: int  # a table whose rows are shorter than this is transposed even for so few steps


# A chunk stays in one core's cache.
_CPU = Budgets(
    chunk_rows=8192,
    tile_chunks=2,
    class_price=7e8,
    chunk_price=2000,
    scores_at_once=2**19,
    block=(128, 256),
    rows_a_call=2**18,
    rows_together=0,
    light_work=2**25,
    items_solved=256,
    feature_entries=2**12,
    list_columns=16,
    unrolled_steps=2,
    narrow_rows=8,
)
# A chunk fills the device.
_ACCELERATOR = Budgets(
    chunk_rows=2**22,
    tile_chunks=1,
    class_price=0,
    chunk_price=1e7,
    scores_at_once=2**24,
    block=(2048, 8192),
    rows_a_call=2**26,
    rows_together=2**23,
    light_work=0,
    items_solved=2**13,
    feature_entries=2**20,
    list_columns=128,
    unrolled_steps=5,
    narrow_rows=8,
)

# Up to this length, an accelerator compares with a whole list in one kernel sooner than it bisects in twenty.
COMPARE_UP_TO = 1024
UNROLL_UP_TO = 48  # and up to this one, a CPU does so in one unrolled loop
# XLA uses half of an AVX-512 core's width unless asked, and Adam's roots and divisions then take twice as long.
_FULL_WIDTH = {"xla_cpu_prefer_vector_width": 512}
# XLA would unroll the loop over a row's few numbers, and then fill its vectors across rows, four times as slowly.
_ROLLED_LOOPS = "xla_cpu_disable_loop_unrolling"  # It can be set only for the whole process.
_PATIENCE_S = 2**30  # how long a CPU device waits for a slower one. By default XLA aborts the process after a minute.
RETRYING_VERSIONS = ("0.10.2", "0.11.0")  # of jaxlib. See jax-ml/jax issue 38806
ATOMIC_ADDS = "-nvptx-allow-ftz-atomics"  # mends those versions, and is fatal to earlier ones
_CUDA_PLUGINS = ("jax_cuda12_plugin", "jax_cuda13_plugin")


def set_flags() -> None:
    """Add our flags to `XLA_FLAGS`, which XLA reads once, at its start. The user's own keep their values."""
    flags: dict[str, Any] = dict(_FULL_WIDTH)
    given = os.environ.get("XLA_FLAGS", "")
    if jax.__version_info__ >= (0, 8):  # an unknown flag is fatal
        flags |= {
            f"xla_cpu_collective_call_{what}_timeout_seconds": _PATIENCE_S for what in ("terminate", "warn_stuck")
        }
    extras = [_ROLLED_LOOPS]
    if sums_retry() and any(map(find_spec, _CUDA_PLUGINS)):
        extras.append(ATOMIC_ADDS)
    flags["xla_backend_extra_options"] = ",".join(extras)
    if not given.strip() or given.lstrip().startswith("-"):  # or else it names a file of flags
        os.environ["XLA_FLAGS"] = " ".join([*(f"--{k}={x}" for k, x in flags.items() if k not in given), given]).strip()


def sums_retry() -> bool:
    """Whether an NVIDIA GPU would add to a row by compare-and-swap, which is very slow if many clients have it."""
    return jaxlib.__version__ in RETRYING_VERSIONS and ATOMIC_ADDS not in os.environ.get("XLA_FLAGS", "")


def budgets() -> Budgets:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def on_cpu() -> bool:
    """Whether the program that is being traced is for a CPU. It chooses between forms that have the same value."""
    return (_platform.get() or jax.default_backend()) == "cpu"


@contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """A context in which programs take the forms and the precision that suit this platform."""
    before = _platform.set(platform)
    try:
        with exact_products(platform):
            yield
    finally:
        _platform.reset(before)


def exact_products(platform: str | None = None) -> AbstractContextManager[None]:
    """A context in which products have float32's full precision on that platform, or else on the one in use.

    By default a GPU or a TPU rounds the factors to a few digits, which reorders top-10 lists. A CPU is exact by
    default, and asking it for precision sends small batched products to kernels that are many times slower.
    """
    return nullcontext() if (platform or jax.default_backend()) == "cpu" else jax.default_matmul_precision("highest")


def compiler_options(light: bool = False) -> dict[str, Any]:
    """For the device in use. A `light` program is not optimised."""
    if jax.default_backend() != "cpu":
        return {}
    if not light:
        return _FULL_WIDTH
    older_emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return _FULL_WIDTH | {"xla_backend_optimization_level": 0} | older_emitters


def round_options(devices: int) -> dict[str, Any]:
    """For a round on so many of this host's devices. With one on each core, cutting up a kernel only costs time."""
    busy = jax.default_backend() == "cpu" and devices >= usable_cores()
    return compiler_options() | ({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if busy else {})


def repeatable_options() -> dict[str, Any]:
    """Sums in one order, whatever the process's flags.

    A GPU adds to a row from many threads unless told not to. On a CPU, the order follows how a loop is cut into
    vectors, so these have room for one number.
    """
    by_backend: dict[str, dict[str, Any]] = {
        "cpu": {"xla_cpu_prefer_vector_width": 32},
        "gpu": {"xla_gpu_deterministic_ops": True},
    }
    return by_backend.get(jax.default_backend(), {})


def jit_with(options: Callable[[], dict[str, Any]], **arguments: Any) -> Callable[..., Any]:
    """`jax.jit` as a decorator, with exact products. The options are chosen once the device is known."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = cache(lambda: jax.jit(function, compiler_options=options(), **arguments))

        @wraps(function)
        def call(*args: Any) -> Any:
            with exact_products():
                return jitted()(*args)

        return call

    return decorate


def jit_by_work(function: Callable[..., Any], numbers: float, static: tuple[str, ...] = ()) -> jax.stages.Wrapped:
    """`jax.jit` for a function that computes so many numbers in all its calls. Light work is not optimised."""
    return _jit(function, numbers < budgets().light_work, static)


@cache
def _jit(function: Callable[..., Any], light: bool, static: tuple[str, ...]) -> Any:
    return jax.jit(function, static_argnames=static, compiler_options=compiler_options(light))


def compile_ahead(function: jax.stages.Wrapped, *arguments: Any) -> None:
    """Trace now, and compile on another core while Python goes on. The arguments may be shapes.

    A later call with like arguments finds the program or waits for it, and raises any error of the compiler's.
    """
    in_background(function.lower(*arguments).compile)


def in_background(compile: Callable[[], Value]) -> Future[Value]:
    # `jax.log_compiles` holds in one thread alone.
    logged = jax.log_compiles(jax.config.values["jax_log_compiles"])(compile)
    pool = ThreadPoolExecutor(1)
    compiling = pool.submit(logged)
    pool.shutdown(wait=False)
    return compiling
