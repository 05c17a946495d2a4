"""Let one run at a time write to a dataset. A run that was killed holds nothing for long."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hta_replay.archive.location import LOCK, Location
from hta_replay.errors import InputError

_RENEW_SECONDS = 3.0
_LEASE_SECONDS = 30.0


@contextmanager
def locked(location: Location) -> Iterator[Callable[[], None]]:
    """Gives a check to call before each change, which raises if the lock has been lost."""
    with _file_lock(location) if location.is_local else _lease(location) as check:
        yield check


def _busy(location: Location) -> InputError:
    return InputError(
        f"{location.label}: another run of `batch` is writing there. "
        "Wait for it, or choose another output."
    )


@contextmanager
def _file_lock(location: Location) -> Iterator[Callable[[], None]]:
    """The file stays: with it gone, two runs could each lock a file of that name."""
    import fcntl

    location.make_folder("")
    with Path(location.path(LOCK)).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(location) from None
        yield lambda: None


@contextmanager
def _lease(location: Location) -> Iterator[Callable[[], None]]:
    """The highest number in `_lock/` holds it. Of two runs that create one number, one fails."""
    earlier = sorted(location.sizes(LOCK))
    if earlier and _is_alive(location, f"{LOCK}/{earlier[-1]}"):
        raise _busy(location)
    number = f"{int(earlier[-1]) + 1 if earlier else 0:09}"
    name, owner = f"{LOCK}/{number}", uuid.uuid4().hex

    def lease() -> bytes:
        about = {"owner": owner, "machine": _machine(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(about).encode()

    def check() -> None:
        is_last = max(location.sizes(LOCK), default="") == number
        if not is_last or owner.encode() not in (location.read(name) or b""):
            raise _busy(location)

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with suppress(Exception):  # the next change to the dataset reports a lasting fault
                check()
                location.write(name, lease())

    location.make_folder(LOCK)
    try:
        location.fs.pipe_file(location.path(name), lease(), mode="create")
    except FileExistsError:
        raise _busy(location) from None
    ended = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        ended.set()
        renewer.join(_LEASE_SECONDS)
        with suppress(Exception):  # a lease that stays runs out
            check()
            for own in *earlier, number:
                location.remove(f"{LOCK}/{own}")


def _is_alive(location: Location, name: str) -> bool:
    """Goes by whether the lease changes, since two machines' clocks need not agree."""
    first = location.read(name)
    with suppress(ValueError, LookupError, TypeError, PermissionError):
        holder = json.loads(first or b"")
        if holder["machine"] == _machine():
            try:
                os.kill(holder["pid"], 0)
            except ProcessLookupError:
                return False
    deadline = time.monotonic() + _LEASE_SECONDS
    while first is not None and time.monotonic() < deadline:
        time.sleep(_RENEW_SECONDS / 6)
        if (now := location.read(name)) != first:
            return now is not None
    return False


def _machine() -> str:
    """Containers can share a host's name and not its process ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
