"""The allocator's `[memory]` events. They are instants, and so no rows of the events' frame."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from hta_replay.arrays import Ints
from hta_replay.trace.schema import DECODE_ERRORS, NO_ARGS, Event
from hta_replay.trace.values import SATURATED_NS, to_nanoseconds

EVENT_NAME = "[memory]"
# The column for each argument. One that an event lacks is -1, or for the change 0.
ARGUMENTS = {
    "Device Type": "device_type",
    "Device Id": "device_id",
    "Bytes": "change_bytes",
    "Total Allocated": "allocated_bytes",
    "Total Reserved": "reserved_bytes",
}
_NEAR_NS = 60 * 10**9

_Size = Annotated[int, msgspec.Meta(gt=-SATURATED_NS, lt=SATURATED_NS)]
_decode_sizes = msgspec.json.Decoder(list[_Size]).decode

Samples = dict[str, Ints]


class MemoryLog:
    def __init__(self) -> None:
        self._columns = {name: array("q") for name in ("time_ns", "rank", *ARGUMENTS.values())}

    def add(self, events: Sequence[Event], fields: Mapping[str, str]) -> None:
        """`fields` says under which attribute each of `ARGUMENTS` was decoded."""
        self._columns["time_ns"].frombytes(to_nanoseconds([e.ts for e in events]).tobytes())
        args = [event.args or NO_ARGS for event in events]
        self._add("rank", [-1 if a.rank is None else a.rank for a in args])
        for argument, column in ARGUMENTS.items():
            self._add(column, [getattr(a, fields[argument], None) for a in args])

    def _add(self, column: str, values: list[Any]) -> None:
        try:
            self._columns[column].fromlist(_decode_sizes(msgspec.json.encode(values)))
        except DECODE_ERRORS:
            missing = 0 if column == "change_bytes" else -1
            self._columns[column].fromlist([_signed(value, missing) for value in values])

    def finish(self) -> Samples:
        return {name: np.asarray(values) for name, values in self._columns.items()}


def _signed(value: Any, missing: int) -> int:
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=_Size, strict=False)
    except DECODE_ERRORS:
        return missing


def near_events(samples: Samples, start_ns: Ints, dur_ns: Ints) -> Samples:
    """In order of time, without those whose times are far from all sound events."""
    times = samples["time_ns"]
    if not len(times) or not len(start_ns):
        return {name: values[:0] for name, values in samples.items()}
    first, last = int(start_ns.min()), int((start_ns + dur_ns).max())
    kept = np.flatnonzero((times > first - _NEAR_NS) & (times < last + _NEAR_NS))
    kept = kept[np.argsort(times[kept], kind="stable")]
    return {name: values[kept] for name, values in samples.items()}
