"""Waits between device streams: recorded where the trace has them, else inferred.

An inferred wait must hold in the measured timeline: its work ended before the waiter started.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.graph.lanes import Lanes
from hta_replay.graph.model import Dependencies, EdgeKind, items
from hta_replay.graph.sync_markers import read_markers
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import enclosing, first_in_group, last_in_group, pick, step_marks
from hta_replay.trace.model import ProcessEvents

Pairs = tuple[Ints, Ints]  # the items waited for, and those that wait; -1 in either for none

_WAIT_CALL = re.compile(r"StreamWaitEvent")
_COLLECTIVE_SCOPES = (re.compile(r"c10d::"), re.compile(r"(nccl|xccl|hccl):(?!:)"))
_OPTIMIZER = re.compile(r"Optimizer\.step")

_STAMP_ERROR_NS = 2_000
_LATE_NS = 2_000
_USUAL_WAKE_UP_NS = 50_000
_LATENESS_PER_WAKE_UP = 20
_CAUSES_TO_TRY = 4
_MOST_WAITS_AHEAD = 8


def stream_waits(events: ProcessEvents, lanes: Lanes, order: Dependencies) -> list[Dependencies]:
    """`order` is the order within each stream."""
    if len(np.unique(lanes.lane[lanes.on_device])) < 2:
        return []
    markers = read_markers(events, lanes, "Stream Wait Event")
    waiter = first_in_group(lanes.lane, lanes.issued, markers.own_lane, events.start[markers.call])
    recorded = _between_lanes(lanes, EdgeKind.RECORDED_WAIT, [(markers.awaited, waiter)])
    guesses: list[Pairs] = []
    if not len(recorded.before.at):
        wait_calls = events.named(_WAIT_CALL.search, Kind.API_CALL)
        guesses = _for_inputs(events, lanes, wait_calls) + _for_results(events, lanes, wait_calls)
    inferred = _between_lanes(lanes, EdgeKind.INFERRED_WAIT, guesses)
    late = _for_late_starts(events, lanes, [order, recorded, inferred])
    return [recorded, inferred, _between_lanes(lanes, EdgeKind.INFERRED_WAIT, [late])]


def _between_lanes(lanes: Lanes, kind: EdgeKind, pairs: Sequence[Pairs]) -> Dependencies:
    before, after = np.concatenate([np.empty((2, 0), np.int64), *map(np.stack, pairs)], axis=1)
    keep = (before >= 0) & (after >= 0) & (lanes.lane[before] != lanes.lane[after])
    if kind == EdgeKind.INFERRED_WAIT:
        keep &= _holds(lanes, before, after)
    return Dependencies(kind, items(before[keep]), items(after[keep]))


def _holds(lanes: Lanes, before: Ints, after: Ints) -> Flags:
    in_time = lanes.end[before] <= lanes.start[after] + _STAMP_ERROR_NS
    return np.asarray((before >= 0) & (after >= 0) & in_time)


def _in_order_of_issue(lanes: Lanes, which: Flags) -> Ints:
    chosen = np.flatnonzero(which & lanes.on_device)
    return chosen[np.argsort(lanes.issued[chosen], kind="stable")]


def _main_lane(lanes: Lanes) -> Flags:
    """The items of the stream that runs the most work other than communication."""
    counts = np.bincount(lanes.lane[lanes.on_device & ~lanes.communicates], minlength=1)
    return np.asarray((lanes.lane == counts.argmax()) & counts.any())


def _for_inputs(events: ProcessEvents, lanes: Lanes, wait_calls: Ints) -> list[Pairs]:
    """A collective, and work launched right after a wait call, needs what was launched before."""
    launched = lanes.launch >= 0
    thread = events.thread(lanes.launch)
    inputs = _in_order_of_issue(lanes, launched & ~lanes.communicates)
    item = np.flatnonzero(launched)
    asked = thread[item], lanes.issued[item] - 1
    previous = pick(inputs, last_in_group(thread[inputs], lanes.issued[inputs], *asked))
    wait = pick(
        wait_calls, last_in_group(events.thread(wait_calls), events.start[wait_calls], *asked)
    )
    after_wait = (wait >= 0) & (events.start[wait] > lanes.issued[previous])
    waits = after_wait | lanes.communicates[item]

    # Another thread may have launched the input, as the autograd thread does for the main one.
    main = np.flatnonzero(_main_lane(lanes))
    unserved = item[lanes.communicates[item] & ~_holds(lanes, previous, item)]
    latest_main = pick(main, np.searchsorted(lanes.issued[main], lanes.issued[unserved]) - 1)
    return [(previous[waits], item[waits]), (latest_main, unserved)]


def _for_results(events: ProcessEvents, lanes: Lanes, wait_calls: Ints) -> list[Pairs]:
    """The first work that needs each collective on a side stream, even if it came in time."""
    side = np.flatnonzero(lanes.communicates & (lanes.launch >= 0) & ~_main_lane(lanes))
    users = _in_order_of_issue(lanes, ~lanes.communicates & (lanes.launch >= 0))
    if not len(side) or not len(users):
        return []

    def user_after(times: Ints) -> Ints:
        return pick(users, np.searchsorted(lanes.issued[users], times))

    def user_in_next(marks: Ints) -> Ints:
        mark = pick(marks, np.searchsorted(events.start[marks], lanes.issued[side]))
        return np.where(mark >= 0, user_after(events.start[mark]), -1)

    steps = step_marks(events)
    waits_at = events.start[_waits_of_the_job(events, wait_calls)]
    waits_at = waits_at[user_after(waits_at) >= 0]
    wait, in_step = _wait_for_each(lanes, side, waits_at, user_after(waits_at), events.start[steps])
    optimizer = user_in_next(events.named(_OPTIMIZER.match, Kind.ANNOTATION))
    return [
        (side, pick(user_after(waits_at), wait)),
        (side, np.where(in_step, -1, optimizer)),
        (side, np.where(wait < len(waits_at), -1, user_in_next(steps))),
    ]


def _waits_of_the_job(events: ProcessEvents, wait_calls: Ints) -> Ints:
    """Leave out the calls with which a collective orders its own kernel."""
    for scope in _COLLECTIVE_SCOPES:
        scopes = events.named(scope.match, Kind.OPERATOR, Kind.ANNOTATION)
        wait_calls = wait_calls[enclosing(events, scopes, wait_calls) < 0]
    return wait_calls


def _wait_for_each(
    lanes: Lanes, collectives: Ints, waits_at: Ints, waiter: Ints, steps_at: Ints
) -> tuple[Ints, Flags]:
    """Each collective's wait call (or one past the last), and whether that is in its own step.

    A stream's collectives take the calls in turn, each from the first one that it is in time for.
    """
    issued, end = lanes.issued[collectives], lanes.end[collectives]
    latest_start = np.maximum.accumulate(lanes.start[waiter])
    first = np.maximum(
        np.searchsorted(waits_at, issued, side="right"),
        np.searchsorted(latest_start, end - _STAMP_ERROR_NS),
    )
    step = np.searchsorted(steps_at, issued, side="right")
    last_in_step = np.append(np.searchsorted(waits_at, steps_at), len(waits_at))[step] - 1
    turn = np.arange(len(collectives))
    in_turn = pd.Series(first - turn).groupby([lanes.lane[collectives], step]).cummax() + turn
    latest = np.minimum(first + _MOST_WAITS_AHEAD, last_in_step)
    return np.maximum(first, np.minimum(in_turn.to_numpy(), latest)), first <= last_in_step


def _for_late_starts(events: ProcessEvents, lanes: Lanes, known: Sequence[Dependencies]) -> Pairs:
    """Work that started late, just after earlier work on another stream ended, waited for that."""
    launched = lanes.launch >= 0
    ready = np.where(launched, events.end(lanes.launch), lanes.start.min())
    ready = np.where(launched & (ready > lanes.start), events.start[lanes.launch], ready)
    for dependencies in known:
        np.maximum.at(ready, dependencies.after.at, lanes.end[dependencies.before.at])
    late = np.flatnonzero((lanes.start - ready > _LATE_NS) & lanes.on_device)
    by_end = np.flatnonzero(lanes.on_device)
    by_end = by_end[np.argsort(lanes.end[by_end], kind="stable")]
    latest = np.searchsorted(lanes.end[by_end], lanes.start[late], side="right") - 1
    # A kernel that is free to start may still have to wait for room on the device.
    wake_up = np.maximum(_USUAL_WAKE_UP_NS, (lanes.start - ready)[late] // _LATENESS_PER_WAKE_UP)
    cause = np.full(len(late), -1)
    for back in range(_CAUSES_TO_TRY):
        other = pick(by_end, latest - back)
        fits = (
            (lanes.end[other] > np.maximum(ready[late], lanes.start[late] - wake_up))
            & (lanes.start[other] < lanes.start[late])
            & ((lanes.issued[other] <= lanes.issued[late]) | ~launched[other])
        )
        cause = np.where((cause < 0) & fits, other, cause)
    return cause, late
