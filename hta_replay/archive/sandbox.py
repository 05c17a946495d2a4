"""Run a task in a child process that may crash, hang or run out of memory, and say which it did.

A thread of the local pool or of a Dask worker calls this, and outlives whatever the task does.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

from hta_replay.archive.schema import Cause
from hta_replay.errors import InputError

_LOOK_SECONDS = 0.2
_START_SECONDS = 300
_START_TRIES = 3


class Order(NamedTuple):
    task: bytes  # pickled
    patience_s: float  # for each sign of progress
    memory_bytes: float | None
    version: str


class Broke(NamedTuple):
    cause: Cause
    error: str
    item: int | None = None  # the one that was being worked on


class Sandboxes:
    """Children that are kept from task to task: one for each thread that calls `run` at once."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._all: set[_Child] = set()
        self._closed = False

    def run(self, order: Order) -> bytes | Broke:
        child = self._ready_child()
        if child.version != order.version:
            self._end(child)
            raise InputError(
                f"A worker has hta-replay {child.version}, and this machine {order.version}. "
                "Install one version everywhere."
            )
        outcome = child.run(order)
        self._end(child) if isinstance(outcome, Broke) else self._idle.append(child)
        return outcome

    def close(self) -> None:
        """Any `run` that is under way ends soon after."""
        self._closed = True
        for child in list(self._all):
            child.process.kill()
        while self._idle:
            self._end(self._idle.pop())

    def _ready_child(self) -> "_Child":
        with suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                self._end(child)
            return child
        for _ in range(_START_TRIES):
            if self._closed:
                break
            self._all.add(child := _Child())
            if not self._closed and child.await_start():
                return child
            self._end(child)
        raise InputError("A worker process can't be started. Its own messages say why.")

    def _end(self, child: "_Child") -> None:
        self._all.discard(child)
        child.end()


class _Child:
    def __init__(self) -> None:
        self._pipe, far_end = Pipe()
        self.version = ""
        threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hta_replay.archive.worker", str(far_end.fileno())],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.PIPE,  # whose end tells the child that its parent is gone
                stdout=subprocess.DEVNULL,
                env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the driver
            )

    def await_start(self) -> bool:
        with suppress(EOFError, OSError):
            self.version = self._pipe.recv() if self._pipe.poll(_START_SECONDS) else ""
        return bool(self.version)

    def run(self, order: Order) -> bytes | Broke:
        item, deadline = None, time.monotonic() + order.patience_s
        try:
            self._pipe.send_bytes(order.task)
            while not order.memory_bytes or self._memory_bytes() <= order.memory_bytes:
                if self._pipe.poll(_LOOK_SECONDS):
                    if isinstance(message := self._pipe.recv(), bytes):
                        return message
                    if isinstance(message, Broke):
                        return message._replace(item=item)
                    item, deadline = message, time.monotonic() + order.patience_s
                elif time.monotonic() > deadline:
                    error = f"made no progress for {order.patience_s:g} s (--timeout)."
                    return Broke("timeout", error, item)
        except (EOFError, OSError):
            return self._why_dead()._replace(item=item)
        error = f"needs more than {order.memory_bytes / 1e9:g} GB of memory (--memory-gb)."
        return Broke("out_of_memory", error, item)

    def end(self) -> None:
        self.process.kill()
        self._pipe.close()
        if self.process.stdin:
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # a read from a dead mount can outlast a kill
            self.process.wait(5)

    def _memory_bytes(self) -> int:
        try:
            pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        except OSError:
            return 0
        return pages * os.sysconf("SC_PAGE_SIZE")

    def _why_dead(self) -> Broke:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        if code == -signal.SIGKILL:
            return Broke("out_of_memory", "its worker was killed, as happens when memory runs out.")
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Broke("crash", f"its worker crashed ({how}).")


_ON_THIS_WORKER = Sandboxes()


def run_on_dask_worker(order: Order) -> bytes | Broke:
    return _ON_THIS_WORKER.run(order)
