"""Where each rank's time went: compute, exposed communication, memory and idle."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.trace.intervals import covered
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import device_work
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process

_US_PER_HOUR = 3600e6


def breakdown(trace: Trace) -> pd.DataFrame:
    """A row for each rank, over the whole trace, in microseconds.

    `compute_us + exposed_comm_us + memory_us + idle_us = span_us`. `overlap_pct` is the share of
    `comm_us` that compute hides. A rank without device events gets the same figures for its host
    operators and Gloo calls, and `basis` says "host" instead of "device".
    """
    return pd.DataFrame([_breakdown_of(events) for events in events_by_process(trace)])


def gpu_hours(trace: Trace) -> float:
    """The time from each rank's first device event to the end of its last, summed.

    After a replay at another world size, over all ranks of that job.
    """
    spans_ns = (
        _span_ns(events, device_work(events)) * events.process.stands_for
        for events in events_by_process(trace)
    )
    return sum(spans_ns) / 1000 / _US_PER_HOUR


def _breakdown_of(events: ProcessEvents) -> dict[str, object]:
    work = device_work(events)
    device_events = len(work)
    if device_events:
        compute_rows = events.of_kind(Kind.COMPUTE, Kind.FUSED)
        comm_rows = events.of_kind(Kind.COMMUNICATION, Kind.FUSED)
    else:
        work = events.of_kind(Kind.OPERATOR, Kind.HOST_COMMUNICATION)
        compute_rows = events.of_kind(Kind.OPERATOR)
        comm_rows = events.of_kind(Kind.HOST_COMMUNICATION)
    span = _span_ns(events, work)
    busy, compute, comm, either = (
        covered(events.start[rows], events.end(rows))
        for rows in (work, compute_rows, comm_rows, np.append(compute_rows, comm_rows))
    )
    exposed = either - compute
    return {
        "run": events.process.run,
        "rank": events.process.rank,
        "basis": "device" if device_events else "host",
        "device_events": device_events,
        "span_us": span / 1000,
        "busy_us": busy / 1000,
        "idle_us": (span - busy) / 1000,
        "compute_us": compute / 1000,
        "comm_us": comm / 1000,
        "exposed_comm_us": exposed / 1000,
        "memory_us": (busy - either) / 1000,
        "overlap_pct": 100 * (comm - exposed) / comm if comm else 0.0,
    }


def _span_ns(events: ProcessEvents, rows: Ints) -> int:
    return int(events.end(rows).max() - events.start[rows].min()) if len(rows) else 0
