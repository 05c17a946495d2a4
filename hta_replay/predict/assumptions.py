"""What a replay rests on, in words, with counts."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from hta_replay.collectives.match import Collectives
from hta_replay.fabric.presets import ETHERNET
from hta_replay.graph.model import EdgeKind, Graph
from hta_replay.predict.traffic import LATENCY_BOUND_BYTES, Traffic
from hta_replay.predict.what_if import WhatIf
from hta_replay.trace.kinds import Kind
from hta_replay.trace.model import Trace, events_by_process
from hta_replay.trace.notices import count_of


def about_durations(trace: Trace, what_if: WhatIf) -> Iterator[str]:
    for scaling in what_if.scalings:
        kinds = np.concatenate([e.kind[scaling.rows(e)] for e in events_by_process(trace)])
        operators = _count(kinds == Kind.OPERATOR)
        gloo = _count(kinds == Kind.HOST_COMMUNICATION)
        counts = {
            "kernel": len(kinds) - operators - gloo,
            "host operator": operators,
            "Gloo call": gloo,
        }
        if found := " and ".join(count_of(count, noun) for noun, count in counts.items() if count):
            yield f"'{scaling.text}' is found in {found}: the time is {scaling.factor:g}x."
    others = "Other kernels" if what_if.scalings else "Kernels"
    yield f"{others} and host work take their measured time, whatever runs beside them."


def about_run(run: Collectives, graph: Graph, traffic: Traffic, what_if: WhatIf) -> Iterator[str]:
    yield from _about_collectives(run, traffic)
    yield from _about_bandwidth(run, traffic, what_if)
    yield from _about_graph(graph)


def _about_graph(graph: Graph) -> Iterator[str]:
    if inferred := _count(graph.kind == EdgeKind.INFERRED_WAIT):
        yield (
            f"{count_of(inferred, 'wait')} between streams: inferred from the order of calls and "
            "from timing (enable_cuda_sync_events=True in the profiler records them)."
        )
    if graph.dropped_edges:
        yield f"{count_of(graph.dropped_edges, 'inferred wait')}: dropped for closing a cycle."
    if len(graph.unexplained_ns):
        yield (
            f"{count_of(len(graph.unexplained_ns), 'delay')} with no cause in the trace, "
            f"{graph.unexplained_ns.sum() / 1e6:,.1f} ms in all: the length is kept."
        )


def _about_collectives(run: Collectives, traffic: Traffic) -> Iterator[str]:
    if run.table.empty:
        return
    if len(run.processes) < run.world_size:
        yield (
            f"{len(run.processes)} of {run.world_size:,} ranks were loaded. The others are taken "
            "to behave like them, and time spent waiting for those counts as transfer."
        )
    yield f"Each collective takes its measured transfer time. {_about_fabric(traffic)}"
    if traffic.raised_links:
        yield (
            f"{count_of(traffic.raised_links, 'link')} of the preset: raised to the highest rate "
            "that the trace shows."
        )
    if assumed := sum(run.table["group"].map(lambda group: run.groups[group].assumed)):
        yield f"{count_of(assumed, 'collective')} without a group: taken to span all ranks."
    if shifted := [abs(offset) for offset in run.clock_offsets_ns.values() if offset]:
        yield (
            f"The clocks of {count_of(len(shifted), 'rank')} were aligned from the collectives' "
            f"ends, by up to {max(shifted) / 1e6:,.3f} ms."
        )


def _about_fabric(traffic: Traffic) -> str:
    preset, flows = traffic.preset, count_of(len(traffic.flows), "flow")
    if traffic.flows.empty:
        return "None has a size and a group to make flows from, so no link is shared."
    if preset == ETHERNET:
        return f"Their {flows} cross one switch, on links as fast as the trace shows at its peak."
    return (
        f"Their {flows} cross the {preset.name} preset, guessed from the device's name, "
        f"with {count_of(preset.gpus_per_host, 'GPU')} a host."
    )


def _about_bandwidth(run: Collectives, traffic: Traffic, what_if: WhatIf) -> Iterator[str]:
    if what_if.bandwidth == 1 or run.table.empty:
        return
    yield (
        f"Every link has {what_if.bandwidth:g}x its bandwidth, and transfer time follows it in "
        "full, which makes the effect an upper bound."
    )
    size = run.table["size_bytes"]
    if small := _count(size < LATENCY_BOUND_BYTES):
        yield (
            f"{count_of(small, 'collective')} under {LATENCY_BOUND_BYTES >> 10} KiB: "
            "bound by latency, so the time is kept."
        )
    if unsized := _count(size.isna() & traffic.follows_bandwidth):
        yield (
            f"{count_of(unsized, 'collective')} without a size: taken to be bound by bandwidth "
            "(record_shapes=True in the profiler records sizes, except inside CUDA graphs)."
        )
    if fused := _count(run.table["kind"] == Kind.FUSED):
        yield f"{count_of(fused, 'collective')} fused with compute: the time is kept."


def _count(which: ArrayLike) -> int:
    return int(np.count_nonzero(which))
