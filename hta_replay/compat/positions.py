"""Each event's place in its file's `traceEvents`, which HTA labels rows with."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.trace.files import open_trace
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process
from hta_replay.trace.schema import DECODE_ERRORS, Scalar, quote_long_times
from hta_replay.trace.values import to_nanoseconds

_EXACT_FLOAT_US = 2**43


class _Stamp(msgspec.Struct, gc=False):
    ph: Scalar = None
    ts: int | float | str | None = None
    dur: int | float | str | None = None


def read_text(path: str) -> bytes:
    with open_trace(Path(path), None) as reader:
        return reader.read(2**62).removeprefix(b"\xef\xbb\xbf")


def read_positions(trace: Trace) -> tuple[Ints, dict[str, dict[str, Any]]]:
    """By row of the events; and the top-level keys of each file.

    The events of a file that is no valid JSON are numbered in order of time instead.
    """
    by_file: dict[str, list[ProcessEvents]] = {}
    for events in events_by_process(trace):
        by_file.setdefault(events.process.file, []).append(events)
    positions, top_level_keys = np.empty(len(trace.events), dtype=np.int64), {}
    for file, processes in by_file.items():
        rows = np.concatenate([np.arange(e.rows.start, e.rows.stop) for e in processes])
        try:
            top_level_keys[file], stamps = _decode(read_text(file))
            positions[rows] = _match(processes, stamps)
        except (*DECODE_ERRORS, KeyError):
            top_level_keys.setdefault(file, {})
            positions[rows] = np.arange(1, len(rows) + 1)
    return positions, top_level_keys


def _decode(text: bytes) -> tuple[dict[str, Any], list[_Stamp]]:
    if text.lstrip().startswith(b"["):
        keys = {"traceEvents": msgspec.Raw(text)}
    else:
        keys = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    array = keys.pop("traceEvents")
    stamps = msgspec.json.decode(array, type=list[_Stamp])
    if any(type(stamp.ts) is float and stamp.ts >= _EXACT_FLOAT_US for stamp in stamps):
        stamps = msgspec.json.decode(quote_long_times(bytes(array)), type=list[_Stamp])
    return {key: msgspec.json.decode(value) for key, value in keys.items()}, stamps


def _match(processes: list[ProcessEvents], stamps: list[_Stamp]) -> Ints:
    """The loader sorts stably, so events of equal times are still in the file's order."""
    places = np.flatnonzero([stamp.ph == "X" for stamp in stamps])
    stamps = [stamp for stamp in stamps if stamp.ph == "X"]
    in_file = _keys(to_nanoseconds([s.ts for s in stamps]), to_nanoseconds([s.dur for s in stamps]))
    start = np.concatenate([e.start - e.process.metadata.base_time_ns for e in processes])
    loaded = _keys(start, np.concatenate([e.duration for e in processes]))
    found = loaded.merge(in_file.assign(place=places), how="left")["place"]
    if found.hasnans:
        raise KeyError
    return found.to_numpy()


def _keys(start_ns: Ints, dur_ns: Ints) -> pd.DataFrame:
    times = pd.DataFrame({"start": start_ns, "dur": dur_ns})
    return times.assign(turn=times.groupby(["start", "dur"], sort=False).cumcount())
