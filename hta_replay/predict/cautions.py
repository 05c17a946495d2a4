"""Warnings about a prediction that may not answer the question asked."""

from collections.abc import Iterator, Sequence

import numpy as np

from hta_replay.collectives.match import Collectives
from hta_replay.predict.what_if import WhatIf
from hta_replay.trace.links import call_with, device_work, step_marks
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process

_NOTABLE_SHARE_OF_STEPS = 0.05


def cautions(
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


def _steps_miss_the_change(measured: ProcessEvents, predicted: ProcessEvents) -> bool:
    steps = step_marks(measured)
    if not len(steps) or not len(device_work(measured)):
        return False
    length = measured.duration[steps].sum()
    return bool(
        abs(_backlog_ns(predicted) - _backlog_ns(measured)) > _NOTABLE_SHARE_OF_STEPS * length
    )


def _backlog_ns(events: ProcessEvents) -> int:
    """How far the device is behind at the end of the steps.

    The last step is left out if there are others: stopping the profiler waits for the device.
    """
    work, steps = device_work(events), step_marks(events)
    step_end = events.end(steps[: max(1, len(steps) - 1)]).max()
    launch = call_with(events, events.correlation[work])
    issued = work[(launch >= 0) & (events.start[launch] < step_end)]
    return int(np.max(events.end(issued), initial=step_end) - step_end)
