"""Warnings about a prediction that may not answer the question asked."""

from collections.abc import Iterator, Sequence

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.predict.job import Job
from hta_replay.predict.network.prices import SCOPE_NAMES
from hta_replay.predict.network.unpriced import unpriced_share
from hta_replay.predict.scenario import Scenario
from hta_replay.predict.what_if import Scaling, WhatIf
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import call_with, device_work, pick, step_marks
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process

_NOTABLE_SHARE = 0.05
_LIKELY_EFFICIENCY = (0.4, 1.25)


def about_question(
    measured: Trace, predicted: Trace, jobs: Sequence[Job], what_if: WhatIf
) -> Iterator[str]:
    for scaling in what_if.scalings:
        yield from _about_pattern(measured, scaling)
    if all(job.run.table.empty for job in jobs) and (
        what_if.changes_bandwidth or what_if.uses_model
    ):
        yield "The trace has no collectives, so the network changes nothing."
    if len(jobs) > 1:
        yield f"The step time is the median over {len(jobs)} runs. Load one run to get its own."
    pairs = zip(events_by_process(measured), events_by_process(predicted), strict=True)
    if not what_if.changes_nothing and any(_steps_miss_the_change(*pair) for pair in pairs):
        yield (
            "The host does not wait for the device in each step, so the step time, which is the "
            "host's, misses part of the change. Go by the device span, or record with a "
            "synchronize() at the end of each step."
        )


def about_run(scenario: Scenario, what_if: WhatIf) -> Iterator[str]:
    job = scenario.job
    if not job.calibration.guessed:
        yield from job.calibration.fabric.notices
    if what_if.fabric:
        yield from scenario.target.fabric.notices
    if not what_if.changes_nothing:
        yield from _about_unexplained(job)
    if scenario.target.prices is not job.calibration.prices:
        yield from _about_fit(job)
    if what_if.uses_model and (share := unpriced_share(job.run, job.calibration)) > _NOTABLE_SHARE:
        yield f"{share:.0%} of the transfer time is in collectives that the model can't price."


def _about_pattern(trace: Trace, scaling: Scaling) -> Iterator[str]:
    processes = events_by_process(trace)
    kinds = np.concatenate([events.kind[scaling.rows(events)] for events in processes])
    on_devices = any(len(device_work(events)) for events in processes)
    if not len(kinds):
        yield f"'{scaling.text}' is found in no kernel or operator, so it changes nothing."
    elif on_devices and len(scaling.kinds) > 1 and (kinds == Kind.OPERATOR).all():
        yield (
            f"'{scaling.text}' is found only in host operators, so the kernels that they launch "
            "keep their time. For those, use a part of a kernel's name, as `analyze` lists them."
        )


def _about_fit(job: Job) -> Iterator[str]:
    calibration, (least, most) = job.calibration, _LIKELY_EFFICIENCY
    for scope, stretch in zip(SCOPE_NAMES, calibration.stretch.tolist(), strict=True):
        if calibration.guessed and stretch > 0 and not least < 1 / stretch < most:
            yield (
                f"Transfers over {scope} links ran at {1 / stretch:.0%} of what the guessed "
                f"fabric, {calibration.fabric.name}, would give, and the prediction keeps that "
                "share. If the job ran on another, name it with --recorded-on."
            )


def _about_unexplained(job: Job) -> Iterator[str]:
    graph = job.graph
    length = (graph.start_ns + graph.duration_ns).max(initial=1) * len(graph.processes)
    share = graph.unexplained_ns.sum() / length
    if share > 2 * _NOTABLE_SHARE:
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
