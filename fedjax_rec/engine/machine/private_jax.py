"""All that uses a private name of JAX's. Nothing is imported until it is needed, and one device can run without it.

CPU devices can deadlock XLA's threads in two ways, which `guard_cpu_devices` prevents:

1. JAX hands a batch of matrices for LAPACK to the threads and waits. With as many such calls at once as there are
   cores, they all wait, even on one device.
   So in a simulator's programs a batched call is lowered as a loop of single calls. Other programs stay as they are.
2. Once some 30 calls are queued for several devices, the threads all wait for room in the queue. So we wait after each
   call. That costs nothing, as the devices have every core, whereas twice the threads would add 15% to a round.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import mlir

# The first operand of each of these is `[*batch, rows, columns]`, and any other has the same batch axes.
_LAPACK = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product"),
    *("lu", "ormqr", "schur", "svd", "triangular_solve", "tridiagonal"),
}


@cache
def guard_cpu_devices(axis: str, several: bool) -> str | None:
    """Make one CPU device or `several` safe for programs on this mesh axis. If JAX does not allow it, the reason."""
    try:
        _loop_over_batches(axis)
        if several:
            _wait_after_calls()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        return str(error).partition(" (")[0]
    return None


def wait_for(array: Any) -> None:
    """It does nothing unless this is a real array on several CPU devices."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and not array.is_deleted():
        devices: set[Any] = array.sharding.device_set
        if len(devices) > 1 and next(iter(devices)).platform == "cpu":
            array.block_until_ready()


@cache
def _loop_over_batches(axis: str) -> None:
    from jax._src.interpreters.mlir import _platform_specific_lowerings

    def lower(primitive: Any, usual: Callable[..., Any], context: Any, *operands: Any, **options: Any) -> Any:
        matrices = context.avals_in[0]
        if matrices.ndim <= 2 or axis not in matrices.sharding.mesh.manual_axes:
            return usual(context, *operands, **options)

        def looped(*arrays: jax.Array) -> Any:
            return jax.lax.map(lambda one: primitive.bind(*one, **options), arrays)

        return mlir.lower_fun(looped, multiple_results=primitive.multiple_results)(context, *operands)

    for primitive, entry in list(_platform_specific_lowerings["cpu"].items()):
        if primitive.name in _LAPACK:
            mlir.register_lowering(primitive, partial(lower, primitive, entry.rule), platform="cpu")


def _wait_after_calls() -> None:
    """JAX has one hook after a compiled call. Its flags `debug_nans` and `debug_infs` own it, and so reset it."""
    from jax._src import api, config
    from jax._src.lib import jax_jit

    check_for_nans = api._nan_check_posthook
    flags = config.debug_nans, config.debug_infs

    def wait(function: Any, arguments: Any, options: Any, result: Any) -> None:
        wait_for(next(iter(jax.tree.leaves(result)), None))  # all results of a call are ready together

    def set_hook(_: Any, for_all_threads: bool = False) -> None:
        hook = check_for_nans if any(flag.value for flag in flags) else wait
        if hasattr(api, "_post_hook_state"):
            api._post_hook_state.set_local(hook)
            if for_all_threads:
                api._post_hook_state.set_global(hook)
        else:  # JAX 0.7
            jax_jit.thread_local_state().post_hook = hook  # type: ignore[attr-defined]
            if for_all_threads:
                jax_jit.global_state().post_hook = hook  # type: ignore[attr-defined]

    for flag in flags:
        flag._add_hooks(partial(set_hook, for_all_threads=True), set_hook)  # which calls the first at once


@cache
def discard_damaged_programs() -> None:
    """JAX never writes over an entry of its cache, so one that it cannot read would stay, and warn, for ever."""
    with suppress(ImportError, AttributeError):
        from jax._src import compilation_cache

        read = compilation_cache.get_executable_and_time

        def read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
            try:
                return read(cache_key, *arguments, **options)
            except Exception:
                with suppress(OSError):
                    Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
                return None, None

        compilation_cache.get_executable_and_time = read_or_discard


def hosts_store() -> Any:
    """The key-value store that several hosts share before any device exists, or None."""
    with suppress(ImportError, AttributeError):
        from jax._src.distributed import global_state

        return global_state.client
    return None
