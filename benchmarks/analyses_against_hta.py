"""CPU time of each analysis on a loaded trace, beside Meta's HTA, and at ten times the size."""

import argparse
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.against_hta import hta_python
from benchmarks.harness import ROOT, measure, print_table, shared
from benchmarks.large_trace import tile

# Four ranks that train, and one that runs inference; each with an operator that launches much.
CASES = {"torchrec_v100_4rank": "aten::linear", "tracelens/xdit_sd35": "aten::addmm"}
LEAST_MB = 50
GROWTH = 10
# Ours, then HTA's. Both take every rank, except where HTA can take only one.
ANALYSES = {
    "breakdown(t)": "get_temporal_breakdown(visualize=False)",
    "kernel_breakdown(t)": "get_gpu_kernel_breakdown(visualize=False)",
    "overlap(t)": "get_comm_comp_overlap(visualize=False)",
    "idle_time(t)": "get_idle_time_breakdown(ranks, visualize=False)",
    "launch_stats(t)": "get_cuda_kernel_launch_stats(ranks, visualize=False)",
    "queue_length(t)": "get_queue_length_summary(ranks)",
    "memory_bandwidth(t)": "get_memory_bw_summary(ranks)",
    "annotation_times(t)": "get_gpu_user_annotation_breakdown(False, visualize=False)",
    "kernel_sequences(t, operator=op)": "get_frequent_cuda_kernel_sequences(op, out, 1)",
    "stragglers(t)": "get_potential_stragglers()",
    "critical_path(t)": "critical_path_analysis(ranks[0], '', None)",
}
LOAD_OURS = """import dataclasses, hta_replay as hr
trace = hr.load(folder)
def run(call):
    eval("hr." + call, globals(), {"t": dataclasses.replace(trace)})  # a copy has no caches
"""
LOAD_HTA = """from hta.trace_analysis import TraceAnalysis
t = TraceAnalysis(trace_dir=folder, include_last_profiler_step=True)
ranks = sorted(t.t.traces)
def run(call):
    eval("t." + call)
"""
# The best of three, or one run that takes over 3 s and compiles nothing. None if it raises.
TIME = """import json, sys, time
folder, op, out, *calls = sys.argv[1:]
{load}
def best(call):
    times = []
    while len(times) < 3 and ({always} or sum(times) < 3):
        began = time.process_time()
        try:
            run(call)
        except Exception as error:
            return print(call, repr(error), file=sys.stderr)
        times.append(time.process_time() - began)
    return min(times)
print(json.dumps([best(call) for call in calls]))"""
Times = list[float | None]


def write_case(case: str, folder: Path, growth: int) -> float:
    """Each rank repeated end to end, to `growth` times the least size that reaches 50 MB."""
    sources = sorted(shared(f"traces/{case}").glob("*.gz"))
    sizes = [len(gzip.decompress(source.read_bytes())) / 1e6 for source in sources]
    copies = growth * -(-LEAST_MB // sum(sizes))
    for number, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        tile(source, folder / f"rank{number}.json", size * (copies - 0.5))
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def timed(python: object, folder: Path, operator: str, ours: bool) -> Times:
    script = TIME.format(load=LOAD_OURS if ours else LOAD_HTA, always=ours)
    with tempfile.TemporaryDirectory() as out:
        calls = ANALYSES if ours else ANALYSES.values()
        printed = measure([python, "-c", script, folder, operator, out, *calls]).stdout
    times: Times = json.loads(printed.splitlines()[-1])
    return times


def rows(hta: Times, ours: Times, grown: Times) -> Iterator[list[str]]:
    names = [f"`{call.partition('(')[0]}`" for call in ANALYSES]
    both = []
    for name, peer, own, large in zip(names, hta, ours, grown, strict=True):
        yield row(name, peer, own, large)
        both += [(peer, own, large)] if peer and own and large else []
    yield row("all that both answer", *map(sum, zip(*both, strict=True)))
    if hta[-1]:
        yield row("the same without the path", *map(sum, zip(*both[:-1], strict=True)))


def row(name: str, hta: float | None, ours: float | None, grown: float | None) -> list[str]:
    def shown(seconds: float | None) -> str:
        return "raises" if seconds is None else f"{1000 * seconds:,.1f} ms"

    faster = f"**{hta / ours:,.1f}x**" if hta and ours else ""
    growth = f"{shown(grown)} ({grown / ours:.1f}x)" if grown and ours else ""
    return [name, shown(hta), shown(ours), faster, growth]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hta-env", type=Path, default=ROOT / ".venv-hta", help="made if absent")
    parser.add_argument("--case", choices=CASES, action="append")
    options = parser.parse_args()
    peer = hta_python(options.hta_env)
    for case in options.case or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, operator = Path(scratch), CASES[case]
            size = write_case(case, folder, 1)
            hta = timed(peer, folder, operator, ours=False)
            ours = timed(sys.executable, folder, operator, ours=True)
            large = write_case(case, folder, GROWTH)
            grown = timed(sys.executable, folder, operator, ours=True)
        title = f"`{Path(case).name}`, {size:.0f} MB"
        print_table(
            [title, "HTA", "ours", "faster", f"ours at {large:,.0f} MB"], rows(hta, ours, grown)
        )


if __name__ == "__main__":
    main()
