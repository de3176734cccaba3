"""Hand jobs to a pool. A worker is sent the task once, and stays with jobs that share a compilation."""

import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from pickle import PicklingError
from typing import Any, NamedTuple

import cloudpickle

from fedjax_rec.errors import InputError
from fedjax_rec.runs.training.listeners import report
from fedjax_rec.storage import log

from .pools import Pool
from .remote import signature, work

_TRIES = 2
_LOOK_S = 2  # between looks for new workers


class Job(NamedTuple):
    name: str
    group: Any  # the jobs of one group share a compilation
    content: Any


class Dispatcher:
    """`task` is a function of a job's content. It holds the data, and may keep what it has compiled."""

    def __init__(self, pool: Pool, task: Callable[[Any], Any]) -> None:
        self.pool = pool
        self._task = _pickled(task)
        self._token = uuid.uuid4().hex
        self._last_group: dict[int, Any] = {}  # by place

    def results(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        """Each job with its result, as it ends. The result is None for a job that has killed its worker twice."""
        waiting: dict[Any, deque[Job]] = {}
        for job in jobs:
            waiting.setdefault(job.group, deque()).append(job)
        running: dict[Future[Any], tuple[int, Job]] = {}
        deaths: Counter[int] = Counter()
        try:
            while waiting or running:
                for place in sorted(set(range(self._places())) - {place for place, _ in running.values()}):
                    if waiting:
                        job = self._next(waiting, place)
                        running[self._submit(place, job, task=None)] = place, job
                for future in wait(running, _LOOK_S, FIRST_COMPLETED).done:
                    place, job = running.pop(future)
                    if death := _death(future):
                        self.pool.mend(place, death)
                        deaths[id(job)] += 1
                        again = deaths[id(job)] < _TRIES
                        log.warning(
                            "A worker died in %s. %s", job.name, "It runs again." if again else "It is left out."
                        )
                        if not again:
                            yield job, None
                            continue
                    if death or future.result() is None:
                        running[self._submit(place, job, self._task)] = place, job
                        continue
                    result, rows = future.result()
                    report(rows)
                    yield job, result
        finally:
            for future in running:
                future.cancel()

    def _places(self) -> int:
        """With no worker yet, one job waits for the first."""
        if not (places := self.pool.places()) and not self._last_group:
            log.warning("The cluster has no worker yet. Waiting for one.")
        return max(places, 1)

    def _next(self, waiting: dict[Any, deque[Job]], place: int) -> Job:
        """Of this place's last group; or else of one that nobody has compiled; or else of the longest."""
        group = self._last_group.get(place)
        if group not in waiting:
            fresh = (x for x in waiting if x not in self._last_group.values())
            group = next(fresh, None) or max(waiting, key=lambda x: len(waiting[x]))
        self._last_group[place] = group
        job = waiting[group].popleft()
        if not waiting[group]:
            del waiting[group]
        return job

    def _submit(self, place: int, job: Job, task: bytes | None) -> Future[Any]:
        try:
            return self.pool.executor(place).submit(work, signature(), self._token, _pickled(job.content), task)
        except BrokenExecutor as error:  # its worker died between two jobs
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed


def _death(future: Future[Any]) -> BaseException | None:
    """Why the job's worker is gone, if it is."""
    error = CancelledError() if future.cancelled() else future.exception()
    gone = isinstance(error, BrokenExecutor | CancelledError) or type(error).__name__ == "KilledWorker"
    return error if gone else None


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (PicklingError, TypeError) as error:
        raise InputError(f"Your code holds something that cannot be sent to a worker: {error}.") from error
