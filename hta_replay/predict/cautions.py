"""Warnings about a prediction that may not answer the question asked."""

from collections.abc import Iterator, Sequence

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.collectives.match import Collectives
from hta_replay.graph.model import Graph
from hta_replay.predict.what_if import WhatIf
from hta_replay.trace.links import call_with, device_work, pick, step_marks
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process

_NOTABLE_SHARE = 0.05


def about_question(
    measured: Trace, predicted: Trace, runs: Sequence[Collectives], what_if: WhatIf
) -> Iterator[str]:
    for scaling in what_if.scalings:
        if not any(len(scaling.rows(events)) for events in events_by_process(measured)):
            yield f"'{scaling.text}' is found in no kernel or operator, so it changes nothing."
    if what_if.bandwidth != 1 and all(run.table.empty for run in runs):
        yield "The trace has no collectives, so the bandwidth changes nothing."
    pairs = zip(events_by_process(measured), events_by_process(predicted), strict=True)
    if not what_if.changes_nothing and any(_steps_miss_the_change(*pair) for pair in pairs):
        yield (
            "The host does not wait for the device in each step, so the step time, which is the "
            "host's, misses part of the change. Go by the device span, or record with a "
            "synchronize() at the end of each step."
        )


def about_unexplained(graph: Graph, what_if: WhatIf) -> Iterator[str]:
    length = (graph.start_ns + graph.duration_ns).max(initial=1) * len(graph.processes)
    share = graph.unexplained_ns.sum() / length
    if share > 2 * _NOTABLE_SHARE and not what_if.changes_nothing:
        yield (
            f"Delays with no cause in the trace make up {min(share, 1):.0%} of its length, and no "
            "change reaches them. Kernels or launches may be missing from the recording."
        )


def _steps_miss_the_change(measured: ProcessEvents, predicted: ProcessEvents) -> bool:
    """Whether the device falls behind the host, or catches up, at another pace than measured."""
    steps = step_marks(measured)
    if not len(steps) or not len(device_work(measured)):
        return False
    change = _backlog_ns(predicted) - _backlog_ns(measured)
    # The last step is left out where others remain: stopping the profiler waits for the device.
    per_step = (change[-2] - change[0]) / (len(steps) - 2) if len(steps) > 2 else change[0]
    return bool(abs(per_step) > _NOTABLE_SHARE * np.median(measured.duration[steps]))


def _backlog_ns(events: ProcessEvents) -> Ints:
    """How long the device works on after each step's end, on what was launched by then."""
    work, step_end = device_work(events), events.end(step_marks(events))
    launch = call_with(events, events.correlation[work])
    work, launch = work[launch >= 0], launch[launch >= 0]
    order = np.argsort(launch)
    reach = np.maximum.accumulate(events.end(work[order]))
    done = pick(reach, np.searchsorted(events.start[launch[order]], step_end) - 1)
    return np.asarray(np.maximum(done - step_end, 0))
