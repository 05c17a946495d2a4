"""Read a trace file's bytes, compressed or not, and whole or not."""

import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from xopen import xopen

from hta_replay.errors import InputError
from hta_replay.trace.limits import check_size
from hta_replay.trace.stored import TraceFile, UnreachableError, cause_of, open_stored

BLOCK_BYTES = 1 << 16  # small enough for a block and its events to stay in the CPU's cache

# How gzip and zstd report bytes after the end of their data. bzip2 and xz pass over them.
_TRAILING_BYTES = ("Not a gzipped file", "Unknown frame descriptor")


class TraceReader:
    """A file's decompressed bytes. Compressed data that stops short reads as the file's end."""

    def __init__(
        self,
        stored: io.BufferedReader,
        after_read: Callable[[], None] = lambda: None,
        is_trace: bool = True,
    ) -> None:
        self._is_trace = is_trace  # an archive is held to no trace's limits
        self._stored = stored
        self._after_read = after_read
        self._position = 0
        # xopen's gzip is the faster, but loses the last block before a fault. Python's loses none,
        # so it takes over at a fault, and reads pipes, which can't be rewound, from the start.
        is_gzip = stored.peek(2).startswith(b"\x1f\x8b")
        self._may_lose_bytes = is_gzip and stored.seekable()
        piped_gzip = is_gzip and not stored.seekable()
        self._plain = gzip.GzipFile(fileobj=stored) if piped_gzip else _decompressed(stored)

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0 and (part := self._next_part(min(size, BLOCK_BYTES))):
            parts.append(part)
            size -= len(part)
            self._position += len(part)
            if self._is_trace:
                check_size(self._position, self._stored.tell() if self._stored.seekable() else None)
        self._after_read()
        return b"".join(parts)

    def _next_part(self, size: int) -> bytes:
        try:
            return self._read_once(size)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # every compression library has a class of its own
            if not isinstance(error, EOFError) and not any(
                t in str(error) for t in _TRAILING_BYTES
            ):
                raise InputError(
                    f"can't be read past byte {self._position:,} ({error}). Copy the file again."
                ) from error
            if not self._position:
                raise InputError(
                    "is cut off before its first compressed block ends. Copy the file again."
                ) from error
            self._plain = io.BytesIO()
            return b""

    def _read_once(self, size: int) -> bytes:
        try:
            return self._plain.read1(size)  # `read` would lose what it has gathered at a fault
        except Exception:
            if not self._may_lose_bytes:
                raise
        self._may_lose_bytes = False
        self._stored.seek(0)
        self._plain = gzip.GzipFile(fileobj=self._stored)
        self._plain.seek(self._position)
        return self._plain.read1(size)


def _decompressed(stored: io.BufferedReader) -> io.BufferedIOBase:
    plain = xopen(stored, "rb", threads=0)
    # The buffer that xopen puts around zstd would lose the last block before a fault too.
    buffered = plain is not stored and isinstance(plain, io.BufferedReader)
    return cast(io.BufferedIOBase, cast(io.BufferedReader, plain).detach() if buffered else plain)


@contextmanager
def open_trace(
    file: TraceFile | Path, on_position: Callable[[int], None] | None
) -> Iterator[TraceReader]:
    """`on_position` hears how many of the stored bytes have been read."""
    with open_stored(TraceFile(file) if isinstance(file, Path) else file) as stored:
        report = on_position if stored.seekable() else None
        try:
            yield TraceReader(stored, lambda: report(stored.tell()) if report else None)
        except OSError as error:
            raise UnreachableError(f"can't be read ({cause_of(error)}).") from error
