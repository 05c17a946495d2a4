"""`replay`: a trace and a what-if in, the predicted trace out."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hta_replay.arrays import Ints
from hta_replay.collectives.match import Collectives, match_collectives, matching_notices
from hta_replay.engine.run import run_plan
from hta_replay.errors import TraceWarning
from hta_replay.graph.build import build_graph
from hta_replay.graph.model import Graph
from hta_replay.predict import assumptions, cautions
from hta_replay.predict.host_time import scaled_threads
from hta_replay.predict.planning import build_plan
from hta_replay.predict.timeline import move_events
from hta_replay.predict.traffic import Traffic, place_traffic
from hta_replay.predict.what_if import WhatIf, read_what_if
from hta_replay.trace.model import Trace, with_times


class Replayed(NamedTuple):
    trace: Trace
    flows: int


def replay(
    trace: Trace, *, bandwidth: float = 1, scale: Mapping[str, float] | None = None
) -> Trace:
    """The timeline that the job would have had with these changes. Every analysis works on it.

    `bandwidth` multiplies the speed of every link. `scale` maps regular expressions to factors on
    the duration of the kernels and operators in whose name they are found; the prefix `kernel:` or
    `op:` restricts one to either. Of a collective, only the transfer is scaled.

    The result's `assumptions` say what the prediction rests on. Each warning that the replay adds
    is also issued as a `TraceWarning`.
    """
    what_if = read_what_if(bandwidth, scale or {})
    predicted = replay_runs(trace, match_collectives(trace), what_if).trace
    for notice in predicted.warnings[len(trace.warnings) :]:
        warnings.warn(notice, TraceWarning, stacklevel=2)
    return predicted


def replay_runs(trace: Trace, runs: Sequence[Collectives], what_if: WhatIf) -> Replayed:
    start, duration = (trace.events[c].to_numpy(copy=True) for c in ("start_ns", "dur_ns"))
    stated = [*trace.assumptions, *assumptions.about_durations(trace, what_if)]
    notices = [*trace.warnings, *matching_notices(runs)]
    flows = 0
    for number, run in enumerate(runs):
        graph, traffic = build_graph(run), place_traffic(run)
        _replay_run(run, graph, traffic, what_if, start, duration)
        flows += len(traffic.flows)
        label = f"Run {number}: " if len(runs) > 1 else ""
        stated += [label + text for text in assumptions.about_run(run, graph, traffic, what_if)]
        notices += [label + text for text in cautions.about_unexplained(graph, what_if)]
    predicted = with_times(trace, start, duration)
    notices += cautions.about_question(trace, predicted, runs, what_if)
    once = tuple(dict.fromkeys(notices))
    return Replayed(replace(predicted, warnings=once, assumptions=tuple(stated)), flows)


def _replay_run(
    run: Collectives, graph: Graph, traffic: Traffic, what_if: WhatIf, start: Ints, duration: Ints
) -> None:
    """Write the run's new times into the whole trace's `start` and `duration`."""
    processes = list(zip(run.processes, graph.processes, strict=True))
    threads = [scaled_threads(events, tasks, what_if) for events, tasks in processes]
    plan = build_plan(run, graph, traffic, [work for own in threads for work in own], what_if)
    links = traffic.fabric.bits_per_s * what_if.bandwidth
    schedule = run_plan(plan, replace(traffic.fabric, bits_per_s=links))

    start_shift = schedule.start_ns[: len(graph.start_ns)] - graph.start_ns
    end_shift = schedule.end_ns[: len(graph.start_ns)] - graph.start_ns - graph.duration_ns
    for (events, tasks), own in zip(processes, threads, strict=True):
        new_times = start[events.rows], duration[events.rows]
        move_events(events, tasks, own, (start_shift, end_shift), *new_times)
