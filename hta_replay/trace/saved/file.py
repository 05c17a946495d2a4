"""Write and read the file. Its rows are the events, and the rest is in its metadata."""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from pyarrow import parquet

from hta_replay.errors import InputError
from hta_replay.trace.model import Trace
from hta_replay.trace.saved import details
from hta_replay.trace.saved.frames import to_frame, to_table
from hta_replay.trace.saved.names import check_name
from hta_replay.whole_file import whole_file

FORMAT_VERSION = 1

_VERSION_KEY = b"hta_replay.trace.format_version"
_DETAILS_KEY = b"hta_replay.trace.details"
_CHECKSUM_KEY = b"hta_replay.trace.checksum"
_BLANK_CHECKSUM = b"crc32:--------"

# Starts are in order, and of a duration or a correlation only the low bytes vary.
_ENCODINGS = {
    "start_ns": "DELTA_BINARY_PACKED",
    "dur_ns": "BYTE_STREAM_SPLIT",
    "correlation": "PLAIN",
}
_ROWS_IN_A_GROUP = 1 << 26  # each group repeats the names
_LONGEST_METADATA = 2**31 - 1


def write_saved(trace: Trace, path: str | os.PathLike[str]) -> int:
    """Returns the number of bytes written."""
    check_name(path)
    stored = _encode(trace)
    with whole_file(Path(os.path.expanduser(path))) as draft:  # noqa: PTH111
        return draft.write_bytes(stored)


def _encode(trace: Trace) -> bytearray:
    try:
        table, layout = to_table(trace.events)
    except pa.ArrowException as error:
        raise InputError(
            f"A column that was added to the events can't be saved ({error}). Drop or convert it."
        ) from error
    sink = pa.BufferOutputStream()
    with parquet.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        compression_level=9,
        use_dictionary=[name for name in table.column_names if name not in _ENCODINGS],
        column_encoding=_ENCODINGS,
        write_statistics=False,
        store_schema=False,
    ) as writer:
        writer.write_table(table, row_group_size=_ROWS_IN_A_GROUP)
        writer.add_key_value_metadata(
            {
                _VERSION_KEY: str(FORMAT_VERSION),
                _DETAILS_KEY: details.pack(trace, layout),
                _CHECKSUM_KEY: _BLANK_CHECKSUM,
            }
        )
    stored = bytearray(sink.getvalue())
    place = stored.rindex(_BLANK_CHECKSUM)
    stored[place : place + len(_BLANK_CHECKSUM)] = _checksum(memoryview(stored), place)
    return stored


def _checksum(stored: memoryview, place: int) -> bytes:
    """Of every byte but the checksum's own, which begins at `place`."""
    rest = stored[place + len(_BLANK_CHECKSUM) :]
    return b"crc32:%08x" % zlib.crc32(rest, zlib.crc32(stored[:place]))


def read_footer(file: BinaryIO) -> parquet.FileMetaData:
    try:
        return parquet.ParquetFile(file, thrift_string_size_limit=_LONGEST_METADATA).metadata
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            "is not a whole Parquet file: it is cut off, damaged or of another kind. "
            "Copy or save it again."
        ) from error


def is_saved_trace(footer: parquet.FileMetaData) -> bool:
    return bool({_VERSION_KEY, _DETAILS_KEY} & (footer.metadata or {}).keys())


def read_saved(file: BinaryIO, footer: parquet.FileMetaData) -> Trace:
    keys = footer.metadata
    version = keys.get(_VERSION_KEY, b"")
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise InputError(
            f"is a saved trace of format {int(version)}, and this hta-replay reads up to "
            f"{FORMAT_VERSION}. Upgrade hta-replay."
        )
    file.seek(0)
    stored, checksum = file.read(), keys.get(_CHECKSUM_KEY, _BLANK_CHECKSUM)
    if checksum != _checksum(memoryview(stored), stored.rfind(checksum)):
        raise InputError(
            "is a saved trace that was damaged, or rewritten by another program: its checksum is "
            "wrong. Copy or save it again."
        )
    header, frames = details.unpack(keys[_DETAILS_KEY])
    coded = list(header.events.categories)
    events = parquet.ParquetFile(pa.BufferReader(stored), metadata=footer, read_dictionary=coded)
    table = events.read(use_threads=False)
    return details.trace_of(to_frame(table, header.events), header, frames)
