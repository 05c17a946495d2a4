"""Find the trace files behind files, folders and globs, and read them compressed or not."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from xopen import xopen

from hta_replay.errors import InputError

_SUFFIXES = (".json", ".gz", ".zst", ".bz2", ".xz")
BLOCK_BYTES = 1 << 16  # small enough for a block and its events to stay in the CPU's cache


class TraceFile(NamedTuple):
    path: Path
    named: bool  # asked for by name, as opposed to found in a folder or by a glob


def find_files(sources: Iterable[str | os.PathLike[str]]) -> list[TraceFile]:
    """Each file once, however many of the sources lead to it."""
    found: dict[Path, TraceFile] = {}
    for source in sources:
        try:
            files = _expand(os.fspath(source))
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}") from error
        for file in files:
            found.setdefault(file.path.resolve(), file)
    if not found:
        raise InputError("No trace was given. Name a file, a folder or a glob.")
    return list(found.values())


def _expand(source: str) -> list[TraceFile]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if not source or not path.exists():
        matches = [Path(m) for m in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if not source or not matches:
            raise InputError(f"{source}: no such file or folder, and nothing matches it as a glob.")
    elif path.is_dir():
        matches = [path]
    else:
        return [TraceFile(path, named=True)]
    files = [f for match in matches for f in (_walk(match) if match.is_dir() else [match])]
    if not files:
        raise InputError(f"{source}: holds no trace. Looked for {', '.join(_SUFFIXES)} files.")
    return [TraceFile(file, named=False) for file in files]


def _walk(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


class TraceReader:
    """A file's decompressed bytes. Compressed data that stops short reads as the file's end."""

    def __init__(self, plain: IO[bytes], after_read: Callable[[], None]) -> None:
        # `read` would lose the bytes it had gathered when it meets a cut; `read1` has none.
        self._read_once: Callable[[int], bytes] = plain.read1  # type: ignore[attr-defined]
        self._after_read = after_read
        self._position = 0

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0 and (part := self._next_part(min(size, BLOCK_BYTES))):
            parts.append(part)
            size -= len(part)
            self._position += len(part)
        self._after_read()
        return b"".join(parts)

    def _next_part(self, size: int) -> bytes:
        try:
            return self._read_once(size)
        except EOFError:
            return b""
        except Exception as error:  # every compression library has a class of its own
            raise InputError(
                f"can't be read past byte {self._position:,} ({error}). Copy the file again."
            ) from error


@contextmanager
def open_trace(path: Path, on_position: Callable[[int], None] | None) -> Iterator[TraceReader]:
    """`on_position` hears how many of the stored bytes have been read."""
    try:
        # Opened by descriptor, so that xopen goes by the content and not by the name.
        with (
            path.open("rb") as file,
            open(file.fileno(), "rb", closefd=False) as stored,
            xopen(stored, "rb", threads=0) as plain,
        ):
            report = on_position if stored.seekable() else None
            yield TraceReader(plain, lambda: report(stored.tell()) if report else None)
    except OSError as error:
        raise InputError(f"can't be opened: {error.strerror or error}.") from error
