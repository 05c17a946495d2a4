"""What HTA's frames have and the loader leaves out, from a second pass over each file.

That is each event's place in `traceEvents`, which HTA labels rows with, and a few arguments.
"""

import warnings
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, compress
from math import nan
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hta_replay.arrays import Ints
from hta_replay.errors import InputError, TraceWarning
from hta_replay.trace.columns import ColumnBuilder
from hta_replay.trace.files import open_trace
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process
from hta_replay.trace.parsers import batched
from hta_replay.trace.schema import ABSENT, Event, EventDecoder
from hta_replay.trace.stored import TraceFile
from hta_replay.trace.values import to_float, to_nanoseconds

Details = dict[str, NDArray[Any]]
UNPLACED = 2**31  # the first position of events that were not found in their file


class _Args(msgspec.Struct, gc=False, frozen=True):
    """Each becomes a column. Numbers are NaN where there is none, and lists are JSON text."""

    stream_argument: Any = msgspec.field(name="stream", default=nan)
    memory_bw_gbps: Any = msgspec.field(name="memory bandwidth (GB/s)", default=nan)
    external_id: Any = msgspec.field(name="External id", default=nan)
    python_id: Any = msgspec.field(name="Python id", default=nan)
    python_parent_id: Any = msgspec.field(name="Python parent id", default=nan)
    input_strides: msgspec.Raw = msgspec.field(name="Input Strides", default=ABSENT)
    out_split_size: msgspec.Raw = msgspec.field(name="Out split size", default=ABSENT)


class _Event(Event):
    args: _Args | None = None  # type: ignore[assignment]


class _EventWithOddTimes(_Event):
    ts: msgspec.Raw = ABSENT  # type: ignore[assignment]
    dur: msgspec.Raw = ABSENT  # type: ignore[assignment]


_NO_ARGS = _Args()
_NUMBERS, _LISTS = _Args.__struct_fields__[:5], _Args.__struct_fields__[5:]
_DECODE = msgspec.json.Decoder(list[_Event]).decode
_DECODE_ODD_TIMES = msgspec.json.Decoder(list[_EventWithOddTimes]).decode
_TIMES_PER_CONVERSION = 8192


def read_details(
    trace: Trace, stored: Mapping[str, TraceFile]
) -> tuple[Details, dict[str, dict[str, Any]]]:
    """`position` and the columns above, by row of the events; and each file's top-level keys."""
    by_file: dict[str, list[ProcessEvents]] = {}
    for events in events_by_process(trace):
        by_file.setdefault(events.process.file, []).append(events)
    count = len(trace.events)
    details: Details = {"position": np.zeros(count, dtype=np.int64)}
    details |= {column: np.full(count, np.nan) for column in _NUMBERS}
    details |= {column: np.full(count, "", dtype=object) for column in _LISTS}
    top_level_keys = {}
    for file, processes in by_file.items():
        rows = np.concatenate([np.arange(e.rows.start, e.rows.stop) for e in processes])
        found, top_level_keys[file] = _read(stored.get(file, Path(file)))
        place = _match(processes, found)
        for column, values in details.items():
            values[rows[place >= 0]] = found[column][place[place >= 0]]
        if len(unmatched := rows[place < 0]):
            details["position"][unmatched] = UNPLACED + np.arange(len(unmatched))
            warnings.warn(
                f'{file}: {len(unmatched):,} events are no complete events ("ph": "X") of a '
                "profiler's JSON file. They have no recorded bandwidth, and no mark in overlays.",
                TraceWarning,
                stacklevel=2,
            )
    return details, top_level_keys


class _DetailsDecoder(EventDecoder):
    def decode(self, array: bytes) -> list[Any]:
        try:
            return _DECODE(array)
        except (msgspec.ValidationError, UnicodeDecodeError):
            return _DECODE_ODD_TIMES(array)


class _DetailsBuilder(ColumnBuilder):
    """Takes the loader's place behind its parser, and so sees the same events."""

    def __init__(self) -> None:
        super().__init__(_DetailsDecoder())
        self._is_interval = bytearray()
        self._times: list[Any] = []  # starts and durations in turn
        self._times_ns: list[Ints] = []
        self._numbers = {column: array("d") for column in _NUMBERS}
        self._lists: dict[str, list[str]] = {column: [] for column in _LISTS}
        self._text = cache(lambda raw: raw.decode(errors="replace"))  # so equal ones are one object

    def add(self, batch: list[Any], sources: Sequence[bytes]) -> None:
        is_interval = [event.ph == "X" for event in batch]
        self._is_interval.extend(is_interval)
        events = list(compress(batch, is_interval))
        self._times += chain.from_iterable(map(attrgetter("ts", "dur"), events))
        if len(self._times) >= _TIMES_PER_CONVERSION:
            self._times_ns.append(to_nanoseconds(self._times))
            self._times.clear()
        args = [event.args or _NO_ARGS for event in events]
        for column, numbers in self._numbers.items():
            values = list(map(attrgetter(column), args))
            try:
                numbers.fromlist(values)
            except (TypeError, OverflowError):
                numbers.fromlist(list(map(to_float, values)))
        for column, lists in self._lists.items():
            raws = map(attrgetter(column), args)
            lists += ["" if raw is ABSENT else self._text(bytes(raw)) for raw in raws]

    def details(self) -> Details:
        times = np.concatenate([*self._times_ns, to_nanoseconds(self._times)])
        return {
            "position": np.flatnonzero(self._is_interval),
            "start_ns": times[::2],
            "dur_ns": times[1::2],
            **{column: np.asarray(values) for column, values in self._numbers.items()},
            **{column: np.array(texts, dtype=object) for column, texts in self._lists.items()},
        }


def _read(file: TraceFile | Path) -> tuple[Details, dict[str, Any]]:
    builder = _DetailsBuilder()
    with suppress(InputError), open_trace(file, None) as reader:  # a saved trace, say
        batched.parse(reader, builder)
    return builder.details(), builder.metadata


def _match(processes: list[ProcessEvents], found: Details) -> Ints:
    """Each loaded event's index in `found`, or -1. Those of equal times are in the file's order."""
    start = np.concatenate([e.start - e.process.metadata.base_time_ns for e in processes])
    duration = np.concatenate([e.duration for e in processes])
    order = np.argsort(found["start_ns"], kind="stable")
    if (
        np.array_equal(found["start_ns"][order], start)
        and (found["dur_ns"][order] == duration).all()
    ):
        return order
    in_file = _keys(found["start_ns"], found["dur_ns"]).reset_index(names="place")
    place = _keys(start, duration).merge(in_file, how="left")["place"]
    return place.fillna(-1).to_numpy(np.int64)


def _keys(start_ns: Ints, dur_ns: Ints) -> pd.DataFrame:
    times = pd.DataFrame({"start": start_ns, "dur": dur_ns})
    return times.assign(turn=times.groupby(["start", "dur"], sort=False).cumcount())
