"""What HTA leaves out on purpose: the last step, and device events without a recorded launch."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.compat.sources import only
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import STEP_NAME, call_with
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process


def step_rows(events: ProcessEvents) -> Ints:
    """The host's `ProfilerStep` annotations and their mirrors on the device."""
    return events.named(STEP_NAME.match, Kind.ANNOTATION, Kind.DEVICE_ANNOTATION)


def trimmed(trace: Trace, include_last_step: bool) -> Trace:
    processes = events_by_process(trace)
    step_names = np.concatenate([events.name[step_rows(events)] for events in processes])
    if len(np.unique(step_names)) < 2:
        return _without_streamless_copies(trace)
    is_mtia = (trace.events["category"] == "mtia_ccp_events").any()
    kept = [_within_steps(e) if is_mtia else _launched(e, include_last_step) for e in processes]
    return only(trace, np.concatenate(kept))


def _launched(events: ProcessEvents, include_last_step: bool) -> Flags:
    steps = step_rows(events)
    keep = np.ones(len(events.start), dtype=bool)
    if len(steps) and not include_last_step:
        keep = events.start < events.start[steps[-1]]
    return _following_launches(events, keep)


def _within_steps(events: ProcessEvents) -> Flags:
    steps = step_rows(events)
    if not len(steps):
        return np.ones(len(events.start), dtype=bool)
    inside = (events.start >= events.start[steps[0]]) & (events.start <= events.end(steps).max())
    return _following_launches(events, inside)


def _following_launches(events: ProcessEvents, keep: Flags) -> Flags:
    on_device = np.flatnonzero((events.kind <= Kind.DEVICE_SYNC) & (events.correlation >= 0))
    launch = call_with(events, events.correlation[on_device])
    keep[on_device] = (launch >= 0) & keep[launch]
    return keep


def _without_streamless_copies(trace: Trace) -> Trace:
    """MTIA's copies that name no stream are no device work to HTA, unless it trims to steps."""
    events = trace.events
    streamless = (events["category"] == "mtia_ccp_events") & events["stream_argument"].isna()
    if not streamless.any():
        return trace
    kind = np.where(streamless, Kind.OTHER, events["kind"].cat.codes)
    kinds = pd.Categorical.from_codes(kind, events["kind"].cat.categories)
    stream = events["stream"].mask(streamless, -1)
    return replace(trace, events=events.assign(kind=kinds, stream=stream))
