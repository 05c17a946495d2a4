"""Call every method of HTA's API on folders of traces, and pickle the answers as plain lists.

Runs under HTA's Python too, so it imports nothing of the project unless told to.
Usage: compat_probe.py hta|compat OUT FOLDER...
"""

import gzip
import json
import pickle
import resource
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import pandas as pd

CALLS = {
    "frame": "decoded(t.t.get_trace(rank))",
    "steps": "t.get_profiler_steps()",
    "temporal": "t.get_temporal_breakdown(False)",
    "overlap": "t.get_comm_comp_overlap(False)",
    "kernels": "t.get_gpu_kernel_breakdown(False)",
    "kernels, all": "t.get_gpu_kernel_breakdown(False, 0.5, 9999, False)",
    "idle": "t.get_idle_time_breakdown(ranks, None, False, True, True, 10)",
    "launches": "t.get_cuda_kernel_launch_stats(ranks, visualize=False)",
    "launches, kernels": "t.get_cuda_kernel_launch_stats(ranks, 50, 100, False, False)",
    "queue": "t.get_queue_length_time_series(ranks)",
    "queue summary": "t.get_queue_length_summary(ranks)",
    "queue full": "t.get_time_spent_blocked_on_full_queue(t.get_queue_length_time_series(ranks),9)",
    "bandwidth": "t.get_memory_bw_time_series(ranks)",
    "bandwidth summary": "t.get_memory_bw_summary(ranks)",
    "counter trace": "t.generate_trace_with_counters(None, [rank]) or added(folder, '*_counters*')",
    "stragglers": "t.get_potential_stragglers(num_candidates=1)",
    "annotations": "t.get_gpu_user_annotation_breakdown(visualize=False)",
    "annotations, host": "t.get_gpu_user_annotation_breakdown(False, False, 0.8, 3, ['Step'])",
    "path": "(graph := t.critical_path_analysis(rank, *window)[0]).get_critical_path_breakdown()",
    "path summary": "graph.summary()",
    "path overlay": "t.overlay_critical_path_analysis(rank, graph, out) and added(out, '*path*')",
    "operator delays": "t.get_aten_op_kernels_and_delay([rank])",
    "annotated kernels": "decoded(t.get_gpu_kernels_with_user_annotations(rank))",
    "sequences": "t.get_frequent_cuda_kernel_sequences('aten::linear', out, 1, rank)",
    "cupti": "t.get_cupti_counter_data_with_operators(ranks)",
    "diff": "TraceDiff.compare_traces(folder, folder, ranks[0], ranks[-1])",
}
_NUMBERED_NAMES = ("name", "cat", "user_annotation")


def cpu_time():
    """Children count too, as HTA may parse in a process pool."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def plain(value):
    if isinstance(value, pd.Series):
        value = value.to_frame()
    if isinstance(value, pd.DataFrame):
        columns = {str(name): value[name].tolist() for name in value}
        kinds = {str(name): value[name].dtype.kind for name in value}
        index = {"index": value.index.tolist(), "index names": list(value.index.names)}
        return {"columns": columns, "kinds": kinds, **index}
    if isinstance(value, dict):
        return [(int(rank), plain(each)) for rank, each in value.items()]
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.item() if hasattr(value, "item") else value


def added(folder, pattern):
    """How many events of each sort a written trace has."""
    for path in Path(folder).glob(pattern):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        path.unlink()
        sorts = (
            f"{e.get('ph')} {e['name'] if e.get('ph') == 'C' else e.get('cat')}" for e in events
        )
        return pd.Series(Counter(sorts)).sort_index()
    return None


def answers(api, source, scratch):
    folder, out = shutil.copytree(source, scratch / "traces"), scratch / "out"
    folder.chmod(0o700)
    out.mkdir()
    began = cpu_time()
    t = api["TraceAnalysis"](trace_dir=str(folder))
    found = {"load": (None, cpu_time() - began)}

    def decoded(frame):
        if frame is None:
            return None
        symbols = [*t.t.symbol_table.get_sym_table(), ""]
        coded = [name for name in _NUMBERED_NAMES if name in frame]
        return frame.assign(**{c: [symbols[i] for i in frame[c].tolist()] for c in coded})

    ranks = sorted(t.t.get_ranks())
    window = ("ProfilerStep", 0) if t.get_profiler_steps() else ("", None)
    names = api | {"t": t, "rank": ranks[0], "ranks": ranks, "window": window}
    names |= {"folder": str(folder), "out": str(out), "decoded": decoded, "added": added}
    for label, call in CALLS.items():
        began = cpu_time()
        try:
            answer = eval(call, names)
        except Exception as error:
            answer = f"raises {type(error).__name__}: {error}"[:200]
        seconds = cpu_time() - began
        found[label] = plain(answer), seconds
    return found


def main():
    which, out, *folders = sys.argv[1:]
    warnings.simplefilter("ignore")
    if which == "hta":
        import plotly.graph_objects
        from hta.trace_analysis import TraceAnalysis
        from hta.trace_diff import TraceDiff

        plotly.graph_objects.Figure.show = lambda *_, **__: None  # one method always draws
    else:
        from hta_replay.compat import TraceAnalysis, TraceDiff
    api = {"TraceAnalysis": TraceAnalysis, "TraceDiff": TraceDiff}
    for folder in map(Path, folders):
        with tempfile.TemporaryDirectory() as scratch:
            found = answers(api, folder, Path(scratch))
        Path(out, f"{folder.name}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main()
