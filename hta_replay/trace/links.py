"""Links between the events of one process: a kernel's launch call, and the operator around it."""

import re

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.trace.kinds import LAST_DEVICE_WORK, LAST_ON_DEVICE, Kind
from hta_replay.trace.model import ProcessEvents

STEP_NAME = re.compile(r"^\s*ProfilerStep *# *(\d{1,18})\s*$")
_FOUND_STEP = re.compile(r"^Step#(\d{1,18}) \((optimizer|inference|one pass|pattern)\)$")


def device_work(events: ProcessEvents) -> Ints:
    """The rows of kernels, copies and memsets."""
    return np.flatnonzero(events.kind <= int(LAST_DEVICE_WORK))  # an enum would widen it


def step_marks(events: ProcessEvents) -> Ints:
    """The rows whose start and duration are the host's steps, in order.

    They are `ProfilerStep` annotations, or else the rows that `load` added for the steps it found.
    """
    found = found_steps(events)
    return found if len(found) else events.named(STEP_NAME.match, Kind.ANNOTATION)


def found_steps(events: ProcessEvents) -> Ints:
    """The rows that stand for steps and for no event of the file. Their kind is `OTHER`."""
    return events.named(_FOUND_STEP.match, Kind.OTHER)


def step_source(events: ProcessEvents) -> str | None:
    """One of "ProfilerStep", "optimizer", "inference", "one pass" and "pattern"."""
    for name in events.names[events.name[step_marks(events)[:1]]]:
        return found[2] if (found := _FOUND_STEP.match(name)) else "ProfilerStep"
    return None


def step_numbers(events: ProcessEvents) -> Ints:
    """The number of each of `step_marks`."""
    names = events.name_texts[events.name[step_marks(events)]]
    return np.array([int(name.partition("#")[2].split()[0]) for name in names], dtype=np.int64)


def step_of(events: ProcessEvents, rows: Ints) -> Ints:
    """The number of the step in which each row began, or on the device was launched. -1 for none.

    Device work without a recorded launch is in no step, unless no launch at all was recorded.
    """
    asked = np.array(rows, dtype=np.int64)
    on_device = np.flatnonzero(events.kind[asked] <= LAST_ON_DEVICE)
    if len(on_device) and (events.kind == int(Kind.API_CALL)).any():
        asked[on_device] = call_with(events, events.correlation[asked[on_device]])
    return np.where(asked >= 0, step_at(events, events.start[asked]), -1)


def step_at(events: ProcessEvents, times_ns: Ints) -> Ints:
    """The number of the step that the host is in at each moment, or -1."""
    marks = step_marks(events)
    place = np.searchsorted(events.start[marks], times_ns, side="right") - 1
    inside = times_ns <= pick(events.end(marks), place)
    return np.where(inside, pick(step_numbers(events), place), -1)


def call_with(events: ProcessEvents, correlation: Ints) -> Ints:
    """The row of the API call that has each correlation id, or -1."""
    calls = events.of_kind(Kind.API_CALL)
    calls = calls[np.argsort(events.correlation[calls], kind="stable")]
    found = pick(calls, np.searchsorted(events.correlation[calls], correlation))
    return np.where((correlation > 0) & (events.correlation[found] == correlation), found, -1)


def pick(values: Ints, positions: Ints) -> Ints:
    """`values[positions]`, with -1 for positions out of range."""
    inside = (positions >= 0) & (positions < len(values))
    return np.append(values, -1)[np.where(inside, positions, -1)]


def last_in_group(groups: Ints, times: Ints, asked_groups: Ints, asked_times: Ints) -> Ints:
    """For each one asked, the index of its group's latest item at or before its time, or -1."""
    count = len(groups)
    # The sort is stable, so an item comes before a question of the same time.
    all_groups = np.concatenate((groups, asked_groups))
    order = np.lexsort((np.concatenate((times, asked_times)), all_groups))
    is_item = order < count
    latest_place = np.maximum.accumulate(np.where(is_item, np.arange(len(order)), -1))
    found = np.empty(len(asked_groups), dtype=np.int64)
    found[order[~is_item] - count] = pick(order, latest_place[~is_item])
    return np.where(all_groups[found] == asked_groups, found, -1)


def first_in_group(groups: Ints, times: Ints, asked_groups: Ints, asked_times: Ints) -> Ints:
    """For each one asked, the index of its group's earliest item at or after its time, or -1."""
    found = last_in_group(groups[::-1], -times[::-1], asked_groups, -asked_times)
    return np.where(found >= 0, len(groups) - 1 - found, -1)


def enclosing(events: ProcessEvents, candidates: Ints, rows: Ints) -> Ints:
    """For each of `rows` (-1 is allowed), the candidate open on its thread at its start, or -1.

    The candidates must not nest in each other.
    """
    latest = last_in_group(
        events.thread(candidates), events.start[candidates], events.thread(rows), events.start[rows]
    )
    found = pick(candidates, latest)
    return np.where((rows >= 0) & (events.end(found) >= events.start[rows]), found, -1)


def outermost(events: ProcessEvents, rows: Ints) -> Ints:
    """Those of `rows` that begin in no other of them on their thread, in order of start."""
    rows = rows[np.lexsort((-events.duration[rows], events.start[rows], events.thread(rows)))]
    thread = events.thread(rows)
    reach = pd.Series(events.end(rows)).groupby(thread).cummax().to_numpy()
    is_outer = np.ones(len(rows), dtype=bool)
    is_outer[1:] = (thread[1:] != thread[:-1]) | (events.start[rows[1:]] >= reach[:-1])
    return np.sort(rows[is_outer])
