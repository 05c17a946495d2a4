"""CPU time of each analysis on a loaded trace, beside Meta's HTA, and at ten times the size.

Each of our rows starts from a trace without caches. Analyses that run together share its matched
collectives, so they take less than their sum.
"""

import argparse
import gzip
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.against_hta import hta_python
from benchmarks.harness import ROOT, measure, print_table, shared
from benchmarks.large_trace import tile

# Our function and HTA's call. Ours take every rank; some of HTA's can take only one.
ANALYSES = {
    "breakdown": "get_temporal_breakdown(visualize=False)",
    "kernel_breakdown": "get_gpu_kernel_breakdown(visualize=False)",
    "overlap": "get_comm_comp_overlap(visualize=False)",
    "idle_time": "get_idle_time_breakdown(ranks, visualize=False)",
    "launch_stats": "get_cuda_kernel_launch_stats(ranks, visualize=False)",
    "queue_length": "get_queue_length_summary(ranks)",
    "memory_bandwidth": "get_memory_bw_summary(ranks)",
    "annotation_times": "get_gpu_user_annotation_breakdown(False, visualize=False)",
    "iteration_times": "get_profiler_steps()",
    "stragglers": "get_potential_stragglers()",
    "critical_path": "critical_path_analysis(ranks[0], '', None)",
    "kernel_sequences": "get_frequent_cuda_kernel_sequences(operator, out)",
    "operator_times": "get_aten_op_kernels_and_delay()",
    "counters": "get_cupti_counter_data_with_operators(ranks)",
}
# HTA builds a graph for each of these, which takes long enough to hide the others in a sum.
HEAVY = ("critical_path", "kernel_sequences", "operator_times", "counters")
GROWTH = 10


class Case(NamedTuple):
    period_us: int  # from one copy of the trace to the next
    operator: str = "autograd::engine"  # whose kernel sequences are asked for
    analyses: Sequence[str] = tuple(name for name in ANALYSES if name != "counters")


CASES = {
    "dlrm_v100_8rank": Case(100_000),
    "hta/two_ranks_sampled": Case(2_000_000),
    "tracelens/xdit_sd35": Case(10_000_000, "aten::conv2d"),
    "hta/cupti_counters": Case(100_000_000, analyses=["counters"]),
}
LOAD_OURS = """import dataclasses, hta_replay as hr
trace = hr.load(folder)
def run(names):
    fresh = dataclasses.replace(trace)  # a copy has no caches
    for name in names.split():
        getattr(hr, name)(fresh, **({"operator": operator} if name == "kernel_sequences" else {}))
"""
LOAD_HTA = """from hta.trace_analysis import TraceAnalysis
t = TraceAnalysis(trace_dir=folder, include_last_profiler_step=True)
ranks = sorted(t.t.traces)
def run(call):
    eval("t." + call)
"""
# The best of five, or of those that fit in 3 s where nothing is compiled. None if it raises.
TIME = """import json, sys, time
folder, operator, out, *calls = sys.argv[1:]
{load}
def best(call):
    times = []
    while len(times) < 5 and ({always} or sum(times) < 3):
        began = time.process_time()
        try:
            run(call)
        except Exception:
            break
        times.append(time.process_time() - began)
    return min(times, default=None)
print(json.dumps([best(call) for call in calls]))"""
Times = list[float | None]


def write_case(name: str, folder: Path, least_mb: float, growth: int = 1) -> float:
    """Each rank repeated, `growth` times as often as `least_mb` needs. Returns the MB."""
    sources = sorted(shared(f"traces/{name}").glob("*.gz"))
    sizes = [len(gzip.decompress(source.read_bytes())) / 1e6 for source in sources]
    copies = growth * math.ceil(least_mb / sum(sizes))
    for number, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        tile(source, folder / f"rank{number}.json", size * (copies - 0.5), CASES[name].period_us)
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def timed(python: object, folder: Path, case: Case, calls: Sequence[str], ours: bool) -> Times:
    script = TIME.format(load=LOAD_OURS if ours else LOAD_HTA, always=ours)
    with tempfile.TemporaryDirectory() as out:
        printed = measure([python, "-c", script, folder, case.operator, out, *calls]).stdout
    times: Times = json.loads(printed.splitlines()[-1])
    return times


def compared(hta: dict[str, float | None]) -> dict[str, tuple[str, float | None]]:
    """By the title of each row: our analyses, to run in a row on one trace, and HTA's time."""
    rows = {f"`{name}`": (name, seconds) for name, seconds in hta.items()}
    answered = {name: seconds for name, seconds in hta.items() if seconds}
    light = {name: seconds for name, seconds in answered.items() if name not in HEAVY}
    for title, each in ("all that HTA answers", answered), ("those without a graph in HTA", light):
        if len(each) > 1:
            rows[title] = " ".join(each), sum(each.values())
    return rows


def row(name: str, hta: float | None, ours: float | None, grown: float | None) -> list[str]:
    def shown(seconds: float | None) -> str:
        return "raises" if seconds is None else f"{1000 * seconds:,.1f} ms"

    faster = f"**{hta / ours:,.1f}x**" if hta and ours else ""
    growth = f"{shown(grown)} ({grown / ours:.1f}x)" if grown and ours else shown(grown)
    return [name, shown(hta), shown(ours), faster, growth]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hta-env", type=Path, default=ROOT / ".venv-hta", help="made if absent")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--mb", type=float, default=50, help="the least size of a trace")
    options = parser.parse_args()
    peer = hta_python(options.hta_env)
    for name in options.case or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, case = Path(scratch), CASES[name]
            size = write_case(name, folder, options.mb)
            theirs = timed(peer, folder, case, [ANALYSES[a] for a in case.analyses], ours=False)
            rows = compared(dict(zip(case.analyses, theirs, strict=True)))
            calls, hta = zip(*rows.values(), strict=True)
            ours = timed(sys.executable, folder, case, calls, ours=True)
            large = write_case(name, folder, options.mb, GROWTH)
            grown = timed(sys.executable, folder, case, calls, ours=True)
        title = f"`{Path(name).name}`, {size:.0f} MB"
        header = [title, "HTA", "ours", "faster", f"ours at {large:,.0f} MB"]
        print_table(header, map(row, rows, hta, ours, grown))


if __name__ == "__main__":
    main()
