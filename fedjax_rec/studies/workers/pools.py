"""Where the jobs go. A pool has a place for each job that may run at once, and an `Executor` behind each place."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import psutil

from fedjax_rec.engine import host_memory
from fedjax_rec.engine.machine.host import usable_cores
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

from .remote import start

_CONNECT_S = 5
# A worker on this machine computes as the driver would.
_SETTINGS = (
    *("jax_enable_x64", "jax_platforms", "jax_traceback_in_locations_limit"),
    *("jax_enable_compilation_cache", "jax_compilation_cache_dir", "jax_compilation_cache_max_size"),
    "jax_persistent_cache_min_compile_time_secs",
)


class Pool:
    """The user's own executor, which the user also shuts down."""

    def __init__(self, executor: Executor, places: int) -> None:
        self._executor = executor
        self._places = places

    def places(self) -> int:
        return self._places

    def executor(self, place: int) -> Executor:
        return self._executor

    def mend(self, place: int, error: BaseException) -> None:
        """After the worker at this place has died."""
        raise InputError(
            f"The executor has stopped working: {error or type(error).__name__}. With --out, --resume goes on."
        ) from error

    def check_memory(self, each: float, limit: float) -> None:
        """A run needs `each` bytes, and `limit` is the user's `memory.gb` in bytes."""

    def close(self) -> None:
        pass


class Processes(Pool):
    """On this machine. Each process has an executor of its own, since a pool breaks as a whole if one is killed."""

    def __init__(self, count: int) -> None:
        self._places = count
        self._cores = _shares_of_the_cores(count)
        self._cards = _cards(count)
        self._started: dict[int, tuple[ProcessPoolExecutor, Future[int]]] = {}

    def executor(self, place: int) -> Executor:
        from loky.backend import get_context  # its processes are fresh, and do not run the user's script again

        if place not in self._started:
            settings = {name: jax.config.values[name] for name in _SETTINGS}
            pool = ProcessPoolExecutor(
                1, get_context("loky"), start, (self._cores[place], self._cards[place], settings)
            )
            self._started[place] = pool, pool.submit(os.getpid)
        return self._started[place][0]

    def mend(self, place: int, error: BaseException) -> None:
        self._started.pop(place)[0].shutdown()

    def check_memory(self, each: float, limit: float) -> None:
        free = (limit or host_memory()) - psutil.Process().memory_info().rss
        if (fitting := int(free // each)) < self._places:
            cure = f"Set workers to {fitting}" if fitting > 0 else "Leave out workers"
            raise InputError(
                f"{self._places} workers need about {self._places * each / 1e9:,.1f} GB of memory, and "
                f"{max(free, 0) / 1e9:,.1f} GB can be had. {cure}, or give a higher memory.gb."
            )

    def close(self) -> None:
        for pool, process in self._started.values():
            if not process.exception():
                with suppress(psutil.Error):
                    psutil.Process(process.result()).kill()  # it may be in a run that nobody waits for
            pool.shutdown(cancel_futures=True)


def _shares_of_the_cores(count: int) -> list[list[int]]:
    process = psutil.Process()
    cores = (process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(usable_cores()))[: usable_cores()]
    return [share.tolist() for share in np.array_split(np.resize(cores, max(count, len(cores))), count)]


def _cards(count: int) -> list[str | None]:
    """Each worker's GPU."""
    if jax.default_backend() == "cpu":
        return [None] * count
    cards = jax.local_device_count() if jax.default_backend() == "gpu" else 0
    if count > cards:
        raise InputError(f"Each worker needs a GPU of its own, and this machine has {cards}. Lower workers.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [*(visible.split(",") if visible else map(str, range(cards)))]


class Cluster(Pool):
    """A Dask cluster, whose workers may come and go. Dask itself runs a dead worker's job again."""

    def __init__(self, client: Any, places: int, own: bool) -> None:
        super().__init__(client.get_executor(pure=False), places)
        self._client = client
        self._own = own
        for address, found in client.run(version, "fedjax-rec", on_error="return").items():
            if found != version("fedjax-rec"):
                self.close()
                has = f"has fedjax-rec {found}" if isinstance(found, str) else "lacks fedjax-rec"
                raise InputError(f"The worker at {address} {has}, and this process has {version('fedjax-rec')}.")

    def places(self) -> int:
        return self._places or len(self._client.nthreads())

    def mend(self, place: int, error: BaseException) -> None:
        if type(error).__name__ != "KilledWorker":
            super().mend(place, error)

    def close(self) -> None:
        if self._own:
            self._client.close()


def _connected(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('A scheduler needs Dask. Install the extra: pip install "fedjax-rec[dask]".') from None
    try:
        return Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}.") from None


def _pool(workers: int, executor: Any, scheduler: str | None) -> Pool:
    if jax.process_count() > 1:
        raise InputError("Give workers or --hosts, not both: the hosts share each run, and a worker has its own.")
    if scheduler is not None and executor is not None:
        raise InputError("Give an executor or a scheduler, not both.")
    if scheduler is not None:
        return Cluster(_connected(scheduler), workers, own=True)
    if executor is None:
        return Processes(workers)
    if hasattr(executor, "get_executor"):
        return Cluster(executor, workers, own=False)
    if not isinstance(executor, Executor):
        raise InputError(f"executor takes a concurrent.futures.Executor, not a {type(executor).__name__}.")
    return Pool(executor, workers or getattr(executor, "_max_workers", None) or usable_cores())


@contextmanager
def opened_pool(workers: int, executor: Any, scheduler: str | None) -> Iterator[Pool | None]:
    """None if the runs are to stay in this process."""
    workers = Key(0, most=4096).check("workers", workers)
    if not workers and executor is None and scheduler is None:
        yield None
        return
    pool = _pool(workers, executor, scheduler)
    try:
        # The driver only plans, and must leave the memory of a GPU to its worker.
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield pool
    finally:
        pool.close()
