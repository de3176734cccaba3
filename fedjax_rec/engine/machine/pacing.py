"""Wait for each call on several CPU devices, since XLA deadlocks them once some 30 calls are queued.

Its threads then all wait for room in the queue, and none is left to empty it. Twice the threads would also prevent
that, but make a round at least 15% longer. Waiting costs nothing, as the devices already have every core.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax._src import api, config
from jax._src.lib import jax_jit


def wait_for(array: Any) -> None:
    """It does nothing unless this is a real array on several CPU devices."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and not array.is_deleted():
        devices: set[Any] = array.sharding.device_set
        if len(devices) > 1 and next(iter(devices)).platform == "cpu":
            array.block_until_ready()


@cache
def pace_compiled_calls() -> None:
    """From now on, wait after every compiled call, a user's own too.

    JAX has one hook for that. It belongs to `jax_debug_nans` and `jax_debug_infs`, which wait as well, and which
    clear it whenever they are turned off. So ours is put back each time.
    """
    for flag in (config.debug_nans, config.debug_infs):
        flag._add_hooks(_set_for_all_threads, _set_for_this_thread)  # which calls the first at once


def _set_for_all_threads(_: Any) -> None:
    if hasattr(api, "_post_hook_state"):
        api._post_hook_state.set_global(_hook())
    else:  # JAX 0.7
        jax_jit.global_state().post_hook = _hook()  # type: ignore[attr-defined]
    _set_for_this_thread(None)


def _set_for_this_thread(_: Any) -> None:
    if hasattr(api, "_post_hook_state"):
        api._post_hook_state.set_local(_hook())
    else:
        jax_jit.thread_local_state().post_hook = _hook()  # type: ignore[attr-defined]


def _hook() -> Callable[..., None]:
    return api._nan_check_posthook if config.debug_nans.value or config.debug_infs.value else _after_call


def _after_call(function: Any, arguments: Any, options: Any, result: Any) -> None:
    wait_for(next(iter(jax.tree.leaves(result)), None))  # all results of a call are ready together
