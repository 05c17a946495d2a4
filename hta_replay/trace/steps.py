"""Give ranks without `ProfilerStep` a row for each step, so that all else treats them alike."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.errors import InputError
from hta_replay.trace import step_sources
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import found_steps, step_marks, step_source
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process
from hta_replay.trace.step_sources import Found, LonePass

_CATEGORY = "found_step"
_COUNTS = ("stream", "correlation", "bytes")


def with_found_steps(trace: Trace, pattern: re.Pattern[str] | None) -> tuple[Trace, list[str]]:
    """Also what to tell the user. A `pattern` takes the place of all other steps."""
    processes = events_by_process(trace)
    found = [(events, own) for events in processes if (own := _find(events, pattern))]
    notices = list(dict.fromkeys(own.notice for _, own in found if own.notice))
    found = [(events, own) for events, own in found if len(own.anchor)]
    if pattern and len(found) < len(processes):
        stepped = {events.index for events, _ in found}
        lacking = next(events.process for events in processes if events.index not in stepped)
        raise InputError(
            f"{lacking.file}: no annotation, operator or Python frame of rank {lacking.rank} "
            f"matches the step pattern {pattern.pattern!r}. `show annotation-times` lists names."
        )
    return _with_rows(trace, found) if found else trace, notices


def lone_step(events: ProcessEvents) -> LonePass | None:
    """What makes the length of a step that is a recording's only pass."""
    lone = step_sources.lone_pass(events) if step_source(events) == "one pass" else None
    return lone if lone and len(lone.on_host) else None


def refit_lone_step(events: ProcessEvents, start: Ints, duration: Ints) -> None:
    """Such a step also follows the device when the events get these new times."""
    if lone := lone_step(events):
        duration[step_marks(events)] = step_sources.lone_length_ns(lone, start, duration)


def _find(events: ProcessEvents, pattern: re.Pattern[str] | None) -> Found | None:
    if pattern:
        return step_sources.from_pattern(events, pattern)
    if len(step_marks(events)):
        return None
    return step_sources.from_optimizer(events) or step_sources.from_inference(events)


def _with_rows(trace: Trace, found: Sequence[tuple[ProcessEvents, Found]]) -> Trace:
    """Each new row is a copy of its anchor with other values. It replaces steps found earlier."""
    places = [e.rows.start + np.searchsorted(e.start, own.start_ns) for e, own in found]
    anchors = [events.rows.start + own.anchor for events, own in found]
    earlier = np.concatenate([e.rows.start + found_steps(e) for e, _ in found])
    place, count = np.concatenate(places), len(trace.events)
    source = np.insert(np.arange(count), place, np.concatenate(anchors))
    is_new = np.insert(np.zeros(count, dtype=bool), place, True)
    if len(earlier):
        stays = ~np.isin(source, earlier)
        source, is_new = source[stays], is_new[stays]
    start, end = (np.concatenate([getattr(own, f) for _, own in found]) for f in Found._fields[2:4])
    values: dict[Any, Any] = {
        "name": [f"Step#{n} ({own.source})" for _, own in found for n in range(len(own.anchor))],
        "category": [_CATEGORY] * len(place),
        "kind": Kind.OTHER.name.lower(),
        "start_ns": start,
        "dur_ns": end - start,
        **dict.fromkeys(_COUNTS, -1),
        **dict.fromkeys(trace.events.loc[:0, "input_dims":]),
    }
    columns = {}
    for name, column in trace.events.items():
        if name in ("name", "category"):
            column = column.cat.set_categories(
                column.cat.categories.union(pd.Index(values[name]).unique())
            )
        columns[name] = column.array.take(source)
        if name in values:
            columns[name][is_new] = values[name]
    old_rows = np.flatnonzero(~is_new)
    moved = old_rows[np.searchsorted(source[old_rows], trace.sparse_args.index)]
    events = pd.DataFrame(columns, copy=False)
    return replace(trace, events=events, sparse_args=trace.sparse_args.set_axis(moved))
