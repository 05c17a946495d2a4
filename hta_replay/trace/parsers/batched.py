"""The default parser: blocks of events, each decoded in one call.

A block is cut at its last likely event boundary and decoded as an array. Success proves the cut.
A block that fails holds damage or the array's end, and is read event by event.
"""

from hta_replay.trace.columns import ColumnBuilder
from hta_replay.trace.files import BLOCK_BYTES, TraceReader
from hta_replay.trace.limits import EVENT_BYTES
from hta_replay.trace.parsers.envelope import read_head, read_tail
from hta_replay.trace.parsers.salvage import salvage_events
from hta_replay.trace.schema import DECODE_ERRORS

_BRACES_TO_TRY = 1000


def parse(reader: TraceReader, builder: ColumnBuilder, block_bytes: int = BLOCK_BYTES) -> None:
    head = read_head(reader, builder, block_bytes)
    pending, offset = head.rest, head.offset
    most, last_event_at = EVENT_BYTES.most, offset
    while True:
        more = reader.read(max(block_bytes, min(len(pending), most + 1 - len(pending))))
        pending += more
        used = _add_whole_events(pending, builder) if more else 0
        if not used:
            used, closed = salvage_events(pending, offset, builder, at_end_of_file=not more)
            if closed:
                read_tail(reader, pending[used:], offset + used, head, builder)
            if closed or not more:
                return
        if pending.rfind(b"}", 0, used) >= 0:  # endless white space is held to the limit too
            last_event_at = offset + used
        pending = pending[used:]
        offset += used
        if (size := offset + len(pending) - last_event_at) > most:
            EVENT_BYTES.check(size, f"the event at byte {last_event_at:,} is damaged, or")


def _add_whole_events(block: bytes, builder: ColumnBuilder) -> int:
    """Decode up to the last `}, {`. Returns the bytes used, 0 if that did not work."""
    brace = len(block)
    for _ in range(_BRACES_TO_TRY):
        if (brace := block.rfind(b"{", 0, brace)) <= 0:
            break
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
