"""The default parser: blocks of events, each decoded in one call.

A block is cut at its last likely event boundary and decoded as an array. Success proves the cut.
A block that fails holds damage or the array's end, and is read event by event.
"""

from hta_replay.errors import InputError
from hta_replay.trace.columns import ColumnBuilder
from hta_replay.trace.files import BLOCK_BYTES, TraceReader
from hta_replay.trace.parsers.envelope import MAX_HEAD_BYTES, read_head, read_tail
from hta_replay.trace.parsers.salvage import salvage_events
from hta_replay.trace.schema import DECODE_ERRORS

MAX_EVENT_BYTES = 64 << 20


def parse(reader: TraceReader, builder: ColumnBuilder, block_bytes: int = BLOCK_BYTES) -> None:
    head = read_head(reader, builder, block_bytes)
    pending, offset = head.rest, head.offset
    while True:
        more = reader.read(max(block_bytes, len(pending)))
        pending += more
        used = _add_whole_events(pending, builder) if more else 0
        if not used:
            used, closed = salvage_events(pending, offset, builder, at_end_of_file=not more)
            if closed:
                tail = pending[used:] + reader.read(MAX_HEAD_BYTES)
                read_tail(tail, offset + used, head, builder)
            if closed or not more:
                return
        pending = pending[used:]
        offset += used
        if len(pending) > MAX_EVENT_BYTES:
            raise InputError(
                f"the event at byte {offset:,} does not end within {MAX_EVENT_BYTES >> 20} MB. "
                "The file is damaged there, or is no trace."
            )


def _add_whole_events(block: bytes, builder: ColumnBuilder) -> int:
    """Decode up to the last `}, {`. Returns the bytes used, 0 if that did not work."""
    brace = len(block)
    while (brace := block.rfind(b"{", 0, brace)) > 0:
        before = block[max(0, brace - 80) : brace].rstrip()
        if before.endswith(b",") and before[:-1].rstrip().endswith(b"}"):
            events = memoryview(block)[: block.rfind(b",", 0, brace)]
            array = b"".join((b"[", events, b"]"))
            try:
                batch = builder.decoder.decode(array)
            except DECODE_ERRORS:
                return 0
            builder.add(batch, [array])
            return brace
    return 0
