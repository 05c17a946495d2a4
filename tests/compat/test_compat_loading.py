import inspect
import tarfile

import pytest

from hta_replay import InputError, TraceWarning
from hta_replay.compat import TraceAnalysis
from tests.builders import event, kernel, operator, trace_text, write_trace
from tests.compat.compat_jobs import T0, analysis, at, one_step, rows, steps

SIGNATURES = {
    "__init__": "trace_files=None, trace_dir='/tmp/trace', include_last_profiler_step=False",
    "get_temporal_breakdown": "visualize=True",
    "get_comm_comp_overlap": "visualize=True",
    "get_gpu_kernel_breakdown": "visualize=True, duration_ratio=0.8, num_kernels=10, "
    "include_memory_kernels=True, image_renderer=''",
    "get_idle_time_breakdown": "ranks=None, streams=None, visualize=True, visualize_pctg=True, "
    "show_idle_interval_stats=False, consecutive_kernel_delay=30",
    "get_cuda_kernel_launch_stats": "ranks=None, runtime_cutoff=50, launch_delay_cutoff=100, "
    "include_memory_events=True, visualize=True",
    "get_queue_length_time_series": "ranks=None",
    "get_queue_length_summary": "ranks=None",
    "get_queue_length_summary_from_time_series": "queue_length_dict",
    "get_time_spent_blocked_on_full_queue": "queue_length_dict, max_queue_length=1024",
    "get_memory_bw_time_series": "ranks=None",
    "get_memory_bw_summary": "ranks=None",
    "generate_trace_with_counters": "time_series=None, ranks=None, output_suffix='_with_counters'",
    "get_profiler_steps": "",
    "get_potential_stragglers": "profiler_steps=None, num_candidates=2, visualize=False, "
    "straggler_identification_impl",
    "get_gpu_user_annotation_breakdown": "use_gpu_annotation=True, visualize=True, "
    "duration_ratio=0.8, num_kernels=1000, allowlist_patterns=None, image_renderer=None",
    "get_gpu_kernels_with_user_annotations": "rank, expand_names=True, shorten_names=True",
    "get_frequent_cuda_kernel_sequences": "operator_name, output_dir, min_pattern_len=3, rank=0, "
    "top_k=5, visualize=False, compress_other_kernels=True",
    "get_aten_op_kernels_and_delay": "ranks=None, sort_by=None",
    "get_cupti_counter_data_with_operators": "ranks=None",
    "critical_path_analysis": "rank, annotation, instance_id, data_load_events=None",
    "overlay_critical_path_analysis": "rank, critical_path_graph, output_dir, "
    "only_show_critical_events=True, show_all_edges=False",
}


@pytest.mark.parametrize("method", SIGNATURES)
def test_methods_take_htas_arguments(method):
    _, *parameters = inspect.signature(getattr(TraceAnalysis, method)).parameters.values()
    spelled = [p.name if callable(p.default) else f"{p.name}={p.default!r}" for p in parameters]
    assert ", ".join(spelled) == SIGNATURES[method]


def kernels_in(t, rank=0):
    return int((t.t.get_trace(rank)["stream"] >= 0).sum())


def test_the_last_step_and_kernels_without_a_launch_are_trimmed(tmp_path):
    events = [*steps(3), kernel("unlaunched", 150, 5, correlation=999)]
    t = analysis(tmp_path, events)
    assert (t.get_profiler_steps(), kernels_in(t)) == ([1, 2], 8)
    t = analysis(tmp_path, events, include_last_profiler_step=True)
    assert (t.get_profiler_steps(), kernels_in(t)) == ([1, 2, 3], 12)


def test_a_single_step_is_kept_whole(tmp_path):
    t = analysis(tmp_path, [*steps(1), kernel("unlaunched", 150, 5, correlation=999)])
    assert (t.get_profiler_steps(), kernels_in(t)) == ([1], 5)


def test_rows_are_labelled_by_their_place_in_the_file(tmp_path):
    name_of_thread = {"ph": "M", "name": "thread_name", "ts": 0}
    strided = operator("aten::t", 150, 1, **{"Input Strides": [[1, 8]], "External id": "17"})
    t = analysis(tmp_path, [name_of_thread, *one_step(1), strided])
    t.t.decode_symbol_ids()
    frame = t.t.get_trace(0)
    assert frame.index.tolist() == frame["index"].tolist() == list(range(1, 14))
    columns = ["s_name", "s_cat", "ts", "dur", "end", "stream", "index_correlation", "iteration"]
    assert frame.loc[9, columns].tolist() == ["gemm", "kernel", 20, 40, 60, 7, 4, 1]
    assert frame.loc[4, "index_correlation"] == 9
    assert frame.loc[13, ["input_strides", "external_id"]].tolist() == [[[1, 8]], 17]
    assert frame.loc[12, ["input_strides", "bytes", "memory_bw_gbps"]].tolist() == ["-1", 4000, 0.4]
    assert t.t.min_ts == T0
    assert t.t.meta_data[0]["distributedInfo"]["rank"] == 0


def test_files_are_named_by_rank_in_a_list_or_by_their_folder(tmp_path):
    folder = tmp_path / "run [1]"
    write_trace(folder / "a.json", at(T0, steps(1)), rank=3, world_size=8)
    write_trace(folder / "b.json", at(T0, steps(1)), rank=5, world_size=8)
    assert TraceAnalysis(trace_dir=folder).t.get_ranks() == [3, 5]
    assert TraceAnalysis(["b.json"], folder).t.get_ranks() == [5]
    t = TraceAnalysis({0: "b.json", 1: str(folder / "a.json")}, str(folder))
    assert t.t.trace_files == {0: str(folder / "b.json"), 1: str(folder / "a.json")}


def test_without_a_rank_0_the_default_is_the_lowest(tmp_path):
    write_trace(tmp_path / "a.json", at(T0, steps(1)), rank=3, world_size=8)
    t = TraceAnalysis(trace_dir=tmp_path)
    assert list(t.get_queue_length_time_series()) == [3]
    with pytest.raises(InputError, match=r"no rank 0. The ranks are 3"):
        t.get_queue_length_summary([0])


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="absent"):
        TraceAnalysis(trace_dir=tmp_path / "absent")


def test_a_copy_with_counters_is_not_taken_for_the_trace(tmp_path):
    analysis(tmp_path, steps(1)).generate_trace_with_counters()
    with pytest.warns(TraceWarning) as caught:
        t = TraceAnalysis(trace_dir=tmp_path)
    assert any("_with_counters.json: left out" in str(each.message) for each in caught)
    assert t.t.trace_files == {0: str(tmp_path / "rank0.json")}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text[:-60],
        lambda text: text.replace("aten::t", "C:\\users\\t"),
        lambda text: text.replace('"ts": 1', '"ts": 1700000000001').replace(
            ',\n   "dur', '.5,"dur'
        ),
    ],
    ids=["BOM and CRLF", "cut off", "bad escape", "epoch times with a fraction"],
)
def test_files_that_need_care_give_the_same_bandwidth(tmp_path, damage):
    text = trace_text(at(T0, [*one_step(1), operator("aten::t", 150, 1)]))
    (tmp_path / "rank0.json").write_text(damage(text), encoding="utf-8")
    series = TraceAnalysis(trace_dir=tmp_path).get_memory_bw_time_series()[0]
    assert rows(series[["ts", "memory_bw_gbps"]]) == [[130, 0.4], [140, 0]]


def test_a_dropped_event_does_not_shift_the_labels(tmp_path):
    t = analysis(tmp_path, [operator("corrupt", 5, -3), *one_step(1)])
    assert t.t.get_trace(0).index.tolist() == list(range(1, 13))


def test_traces_in_an_archive_keep_their_arguments(tmp_path):
    path = write_trace(tmp_path / "rank0.json", at(T0, steps(1)))
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(path, "rank0.json")
    t = TraceAnalysis(trace_dir=tmp_path / "run.tar")
    assert t.get_memory_bw_time_series()[0]["memory_bw_gbps"].max() == 0.4


def test_events_that_cannot_be_found_again_are_counted(tmp_path):
    halves = [event("cpu_op", "split", ts, 0) | {"ph": ph} for ph, ts in (("B", 150), ("E", 160))]
    with pytest.warns(TraceWarning) as caught:
        t = analysis(tmp_path, [*one_step(1), *halves])
    assert any("1 events are no complete" in str(each.message) for each in caught)
    assert t.t.get_trace(0).index.is_unique
