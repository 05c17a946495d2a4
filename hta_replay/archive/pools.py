"""Where tasks run: on this machine, or on a Dask cluster."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Protocol

from hta_replay.archive.sandbox import Broke, Order, Sandboxes, run_on_dask_worker
from hta_replay.errors import InputError
from hta_replay.trace.stored import cause_of

_CONNECT_SECONDS = 10
_RECOUNT_SECONDS = 2
# Members of a compressed tar travel in their tasks, and Dask's advice against that can't be taken.
_NO_SIZE_WARNING = {"distributed.admin.large-graph-warning-threshold": "1 TB"}

Pending = Future[bytes | Broke]


class Pool(Protocol):
    def submit(self, order: Order) -> Pending: ...

    def outcome(self, future: Pending) -> bytes | Broke:
        """Of one that is done. Never waits."""

    def slots(self) -> int:
        """How many tasks can run at once, now."""

    def close(self) -> None: ...


@contextmanager
def open_pool(workers: int | None, scheduler: str | None) -> Iterator[Pool]:
    pool: Pool = _Cluster(scheduler) if scheduler else _Local(workers)
    try:
        yield pool
    finally:
        pool.close()


class _Local:
    def __init__(self, workers: int | None) -> None:
        from loky import cpu_count  # which heeds a container's quota

        self._workers: int = workers or cpu_count()
        self._threads = ThreadPoolExecutor(self._workers)
        self._sandboxes = Sandboxes()

    def submit(self, order: Order) -> Pending:
        return self._threads.submit(self._sandboxes.run, order)

    def outcome(self, future: Pending) -> bytes | Broke:
        return future.result()

    def slots(self) -> int:
        return self._workers

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sandboxes.close()
        self._threads.shutdown()
        self._sandboxes.close()  # those that were just done


class _Cluster:
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise InputError("A scheduler needs `pip install distributed`.") from error
        self._address, self._slots, self._recount_at = address, 0, 0.0
        try:
            self._client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{address}: no Dask scheduler answers there ({cause_of(error)}). "
                "Give the address that `dask scheduler` prints."
            ) from error

    def submit(self, order: Order) -> Pending:
        """Dask calls a task done while its result is still on a worker, which may die with it.

        Fetching then waits until the task has run again, so it is done in the background.
        """
        import dask

        with self._connected(), dask.config.set(_NO_SIZE_WARNING):
            on_worker = self._client.submit(run_on_dask_worker, order, pure=False)
            fetch = self._client.gather(on_worker, asynchronous=True)
            return asyncio.run_coroutine_threadsafe(fetch, self._client.loop.asyncio_loop)

    def outcome(self, future: Pending) -> bytes | Broke:
        from distributed import KilledWorker

        try:
            with self._connected():
                return future.result()
        except KilledWorker:
            return Broke("crash", "several Dask workers died while they ran it.")

    def slots(self) -> int:
        if time.monotonic() > self._recount_at:
            with self._connected():
                self._slots = sum(self._client.nthreads().values())
            self._recount_at = time.monotonic() + _RECOUNT_SECONDS
        return self._slots

    def close(self) -> None:
        with suppress(OSError):
            self._client.close(timeout=_CONNECT_SECONDS)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except (InputError, KilledWorker):
            raise
        except (Exception, CancelledError) as error:
            raise InputError(
                f"{self._address}: the cluster failed ({cause_of(error)}). Check that it is up and "
                "that its workers have hta-replay, then rerun: finished work is kept."
            ) from error
