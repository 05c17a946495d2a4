"""CPU time and peak memory of the fluid model on a million flows, in several shapes.

    python -m benchmarks.fluid_scale [SHAPE ...]

Each shape runs in a process of its own, with the engine already compiled. The time is that of
`run_plan`: routing, the run and its results, without reading or writing files.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import measure, print_table
from hta_replay.arrays import Ints
from hta_replay.engine.conf import SEND_LATENCY_NS, NetworkConf
from hta_replay.engine.plan import Edges, Flows, Plan
from hta_replay.engine.run import run_plan
from hta_replay.fabric.resolve import open_fabric

MIB = 1 << 20
NIC_BYTES_PER_NS = 50
NO_EDGES = Edges(*np.zeros((3, 0), dtype=np.int64))


def plan_of(
    source: Ints, destination: Ints, size: Ints | int, start_ns: Ints | int = 0, edges=NO_EDGES
) -> Plan:
    zeros = np.zeros(len(source), dtype=np.int64)
    task, size_bytes = np.arange(len(source)), zeros + size * 1.0
    flows = Flows(task, source, destination, size_bytes, zeros + SEND_LATENCY_NS, zeros + np.inf)
    return Plan(zeros, zeros + start_ns, edges, flows)


def random_sizes(count: int) -> Ints:
    """From 4 KiB to 16 MiB, evenly on a log scale."""
    return (2 ** np.random.default_rng(1).uniform(12, 24, count)).astype(np.int64)


def rings(gpus: int, flows: int = 10**6, shuffled: bool = False) -> Plan:
    """A step waits for what the rank before sent in the step before. Shuffled rings collide."""
    ring = np.random.default_rng(0).permutation(gpus) if shuffled else np.arange(gpus)
    step, place = np.divmod(np.arange(flows), gpus)
    later = np.flatnonzero(step)
    before = (step[later] - 1) * gpus + (place[later] - 1) % gpus
    edges = Edges(before, later, np.zeros_like(later))
    return plan_of(ring[place], ring[(place + 1) % gpus], MIB, edges=edges)


def random_pairs(gpus: int, flows: int = 10**6, load: float = 0.7) -> Plan:
    """Starts at random, so as to offer `load` of the NICs' rate."""
    random, size = np.random.default_rng(0), random_sizes(flows)
    source = random.integers(gpus, size=flows)
    destination = (source + random.integers(1, gpus, flows)) % gpus
    span_ns = size.sum() / (gpus * NIC_BYTES_PER_NS * load)
    return plan_of(source, destination, size, np.sort(random.integers(span_ns, size=flows)))


def incast(gpus: int, flows: int = 10**6, bursts: int = 1000) -> Plan:
    """In each burst all other GPUs send to one. A burst starts every millisecond."""
    burst, place = np.divmod(np.arange(flows), flows // bursts)
    destination = burst % gpus
    source = (destination + 1 + place % (gpus - 1)) % gpus
    return plan_of(source, destination, random_sizes(flows), burst * 10**6)


def all_to_all(gpus: int, uneven: bool = False) -> Plan:
    source, destination = np.nonzero(~np.eye(gpus, dtype=bool))
    return plan_of(source, destination, random_sizes(len(source)) if uneven else MIB)


FULL, THIN = "spectrum-x:gpus=1024", "spectrum-x:gpus=1024,spines=16"
SHAPES: dict[str, tuple[str, Callable[[int], Plan]]] = {
    "ring": (FULL, rings),
    "ring-shuffled": (FULL, partial(rings, shuffled=True)),
    "random-30%": (FULL, partial(random_pairs, load=0.3)),
    "random-70%": (FULL, random_pairs),
    "random-90%": (FULL, partial(random_pairs, load=0.9)),
    "random-150%": (FULL, partial(random_pairs, load=1.5)),
    "random-70%-quarter": (FULL, partial(random_pairs, flows=250_000)),
    "random-70%-16k": ("fat-tree:gpus=16384", random_pairs),
    "incast": (FULL, incast),
    "incast-at-once": (FULL, partial(incast, bursts=1)),
    "all-to-all-quarter": ("spectrum-x:gpus=512", all_to_all),
    "all-to-all": (FULL, all_to_all),
    "all-to-all-uneven": (FULL, partial(all_to_all, uneven=True)),
    "all-to-all-4:1": (THIN, all_to_all),
    "all-to-all-4:1-uneven": (THIN, partial(all_to_all, uneven=True)),
}


def run_here(shape: str) -> None:
    spec, build = SHAPES[shape]
    fabric = open_fabric(spec)
    run_plan(all_to_all(2), fabric, NetworkConf())  # loads the compiled engine
    plan = build(len(fabric.gpu_nodes))
    began = time.process_time()
    schedule = run_plan(plan, fabric, NetworkConf())
    print(len(plan.flows.task), time.process_time() - began, schedule.slack)


def row(shape: str) -> list[str]:
    run = measure([sys.executable, "-m", "benchmarks.fluid_scale", "--here", shape])
    flows, cpu_s, slack = map(float, run.stdout.split())
    figures = f"{flows:,.0f}", f"{cpu_s:.1f} s", f"{run.peak_mb:.0f} MB"
    return [shape, f"`{SHAPES[shape][0]}`", *figures, f"{100 * slack:g}%" if slack else "none"]


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--here"]:
        return run_here(arguments[1])
    if unknown := set(arguments) - set(SHAPES):
        raise SystemExit(f"No such shape: {', '.join(unknown)}. There are {', '.join(SHAPES)}.")
    row("all-to-all-quarter")  # fills numba's cache
    header = ["shape", "fabric", "flows", "CPU time", "peak memory", "slack"]
    print_table(header, map(row, arguments or SHAPES))


if __name__ == "__main__":
    main(sys.argv[1:])
