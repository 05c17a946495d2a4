"""Replace several files of a dataset as one step, which the next run completes or forgets."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from hta_replay.archive.location import LOCK, STAGING, Location
from hta_replay.archive.lock import locked
from hta_replay.archive.schema import FORMAT_NAME, FORMAT_VERSION, JOURNAL_FILE, MARKER_FILE
from hta_replay.errors import InputError


class Journal:
    def __init__(self, location: Location, check_lock: Callable[[], None]) -> None:
        self.location = location
        self._check_lock = check_lock

    def replace(self, files: Iterable[tuple[str, bytes | memoryview]]) -> None:
        """Readers see them arrive in this order. A full disk leaves all as it was."""
        with self.location.faults():
            self._check_lock()
            names = []
            for name, content in files:
                self.location.write(_staged(name), content)
                names.append(name)
            if names:
                self._check_lock()
                self.put(JOURNAL_FILE, json.dumps(names))
                self._complete(names)

    def put(self, name: str, text: str) -> None:
        self.location.write(_staged(name), text.encode())
        self.location.move(_staged(name), name)

    def recover(self) -> None:
        self._check_lock()
        if (listed := self.location.read(JOURNAL_FILE)) is not None:
            staged = {f"{STAGING}/{name}" for name in self.location.sizes(STAGING)}
            self._complete(name for name in json.loads(listed) if _staged(name) in staged)
        for name in self.location.sizes(STAGING):
            self.location.remove(f"{STAGING}/{name}")

    def _complete(self, names: Iterable[str]) -> None:
        for name in names:
            self.location.move(_staged(name), name)
        self.location.remove(JOURNAL_FILE)


def _staged(name: str) -> str:
    return f"{STAGING}/{name.replace('/', '.')}.new"  # which no glob for Parquet files finds


@contextmanager
def open_for_writing(out: str | os.PathLike[str]) -> Iterator[Journal]:
    """Makes the dataset if there is none."""
    location = Location(out)
    with ExitStack() as stack:
        with location.faults():
            _check_usable(location)
            journal = Journal(location, stack.enter_context(locked(location)))
            journal.recover()
            if not location.has_dataset():
                marker = {"format": FORMAT_NAME, "version": FORMAT_VERSION}
                journal.put(MARKER_FILE, json.dumps(marker) + "\n")
        try:
            yield journal
        finally:
            with suppress(Exception):  # the next run would do it
                journal.recover()
                location.fs.rmdir(location.path(STAGING)) if location.is_local else None


def _check_usable(location: Location) -> None:
    if location.fs.isfile(location.root):
        raise InputError(f"{location.label}: is a file. The dataset needs a folder of its own.")
    others = set(location.sizes("")) - {LOCK, STAGING, "lost+found"}
    others = {name for name in others if not name.startswith(".")}
    if not location.has_dataset() and others:
        raise InputError(
            f"{location.label}: holds other files, such as {min(others)}. "
            "The dataset needs a new or empty folder."
        )
