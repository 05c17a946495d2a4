"""How much launched work was waiting to start on each stream."""

import numpy as np
import pandas as pd

from hta_replay.analysis.sweeps import intersections, levels
from hta_replay.analysis.tables import Columns, Groups, by_rank, names_of, take
from hta_replay.analysis.work import host_windows, launched, need_launches, origin_ns, streams_of
from hta_replay.arrays import Ints
from hta_replay.trace.links import device_work, step_at
from hta_replay.trace.model import ProcessEvents, Trace

_FULL = 1024  # CUDA holds launches back from here on


def queue_length(trace: Trace, *, by_step: bool = False, detail: bool = False) -> pd.DataFrame:
    """A row for each stream, weighted by time from its first launch to its last start.

    Work is in the queue from the start of its launch call to its own start; without a recorded
    launch it is left out. `full_us` is the time at 1,024 or more. A step is the host's.
    With `detail`, the `length` after each change.
    """
    need_launches(trace, by_step)

    def columns_of(events: ProcessEvents) -> Columns:
        where, times, length = _changes(events)
        if not detail:
            return _totals(events, where, times, length, by_step)
        step = {"step": step_at(events, times)} if by_step else {}
        start_us = (times - origin_ns(trace, events)) / 1000
        return step | where | {"start_us": start_us, "length": length}

    return by_rank(trace, columns_of, device=names_of(trace, "pid"))


def _changes(events: ProcessEvents) -> tuple[Columns, Ints, Ints]:
    work = launched(events, device_work(events))
    streams = streams_of(events, work.row)
    # A device's clock can run behind its host's, so that work seems to start before its launch.
    asked = np.minimum(events.start[work.launch], work.start)
    stream, times, length = levels(streams.of_item, asked, work.start)
    return take(streams.keys, stream), times, length


def _totals(
    events: ProcessEvents, where: Columns, times: Ints, length: Ints, by_step: bool
) -> Columns:
    goes_on = (np.diff(where["device"]) == 0) & (np.diff(where["stream"]) == 0)
    until = np.append(np.where(goes_on, times[1:], times[:-1]), times[-1:])
    windows = host_windows(events, by_step)
    change, window = intersections(times, until, windows.start, windows.end)
    held = np.minimum(until[change], windows.end[window])
    held -= np.maximum(times[change], windows.start[window])
    change, window, held = change[held > 0], window[held > 0], held[held > 0]
    groups, length = Groups(**take(windows.keys, window), **take(where, change)), length[change]
    span = groups.sum(held)
    return groups.keys | {
        "span_us": span / 1000,
        "mean_length": groups.sum(held * length.astype(float)) / span,
        "max_length": groups.max(length),
        "empty_pct": 100 * groups.sum(held * (length == 0)) / span,
        "full_us": groups.sum(held * (length >= _FULL)) / 1000,
    }
