import numpy as np
import pandas as pd
import pytest

from hta_replay import InputError, TraceWarning
from tests.builders import annotation, call, event, kernel, launch, memcpy, operator
from tests.compat.compat_jobs import NCCL, RATE, analysis, one_step, rows, steps

STATS = ["count", "mean", "std", "min", "25%", "50%", "75%", "max"]


@pytest.fixture(scope="module")
def t(tmp_path_factory):
    return analysis(tmp_path_factory.mktemp("job"), one_step(1))


def test_temporal_breakdown(t):
    assert t.get_temporal_breakdown(False).to_dict("records") == [
        {
            "rank": 0,
            "idle_time(us)": 30,
            "compute_time(us)": 50,
            "non_compute_time(us)": 40,
            "kernel_time(us)": 120,
            "idle_time_pctg": 25,
            "compute_time_pctg": 41.67,
            "non_compute_time_pctg": 33.33,
        }
    ]


def test_overlap(t):
    assert t.get_comm_comp_overlap(False).to_dict("list") == {
        "rank": [0],
        "comp_comm_overlap_pctg": [40],
    }


def test_kernel_breakdown(t):
    types, kernels = t.get_gpu_kernel_breakdown(False)
    assert list(types) == ["kernel_type", "sum", "percentage"]
    assert rows(types) == [
        ["COMPUTATION", 30, 33.3],
        ["COMMUNICATION", 30, 33.3],
        ["COMPUTATION overlapping COMMUNICATION", 20, 22.2],
        ["MEMORY", 10, 11.1],
    ]
    statistics = ["sum (us)", "max (us)", "min (us)", "stddev", "mean (us)"]
    assert list(kernels) == ["name", *statistics, "kernel_type", "rank"]
    assert kernels["name"].tolist() == [NCCL, "gemm", "relu", "Memcpy HtoD (Pinned -> Device)"]
    without = t.get_gpu_kernel_breakdown(False, include_memory_kernels=False)
    assert not any("MEMORY" in table["kernel_type"].tolist() for table in without)
    with pytest.raises(InputError, match="from 0 to 1"):
        t.get_gpu_kernel_breakdown(False, duration_ratio=80)


def test_statistics_are_of_calls_also_beside_others(tmp_path):
    calls = [("a", 30), ("a", 50), ("b", 5), ("b", 7), ("c", 3)]
    t = analysis(tmp_path, [kernel(name, 100 * n, us) for n, (name, us) in enumerate(calls)])
    table = t.get_gpu_kernel_breakdown(False, num_kernels=1)[1]
    assert rows(table.iloc[:, :6].round(2)) == [
        ["a", 80, 50, 30, 14.14, 40],
        ["others", 15, 7, 3, 2, 5],
    ]


def test_nanoseconds_are_kept(tmp_path):
    t = analysis(tmp_path, [kernel("a", 0.25, 0.5), kernel("a", 1.5, 1.25)])
    assert rows(t.get_temporal_breakdown(False).iloc[:, 1:5]) == [[0.75, 1.75, 0, 2.5]]


def test_host_operators_and_waits_are_not_device_work(tmp_path):
    triton = operator("triton_poi_fused", 0, 90, stream=0)
    wait = kernel("Stream Sync", 60, 100, cat="cuda_sync")
    t = analysis(tmp_path, [triton, wait, kernel("triton_poi_fused", 80, 2)])
    assert rows(t.get_temporal_breakdown(False).iloc[:, 1:5]) == [[0, 2, 0, 2]]


def test_kernels_are_typed_by_the_projects_table(tmp_path):
    names = ["multimem_all_reduce_kernel", "hipblasLt_gemm", "SyncBatchNorm", "mega_moe"]
    t = analysis(tmp_path, [kernel(name, 10 * n, 10) for n, name in enumerate(names)])
    kernels = t.get_gpu_kernel_breakdown(False)[1]
    assert kernels.query("kernel_type == 'COMMUNICATION'")["name"].tolist() == names[:1]
    assert kernels["sum (us)"].sum() == 40
    assert t.get_comm_comp_overlap(False).iloc[0, 1] == 50  # the fused kernel hides its own


def test_a_trace_without_device_work_gives_empty_answers(tmp_path):
    t = analysis(tmp_path, [operator("aten::mm", 0, 10)])
    assert rows(t.get_temporal_breakdown(False).iloc[:, :5]) == [[0, 0, 0, 0, 0]]
    assert np.isnan(t.get_comm_comp_overlap(False).iloc[0, 1])
    assert all(table.empty for table in t.get_gpu_kernel_breakdown(False))
    assert t.get_idle_time_breakdown(visualize=False)[0].empty
    assert t.get_cuda_kernel_launch_stats(visualize=False)[0].empty
    assert t.get_aten_op_kernels_and_delay()[0].empty
    assert t.get_queue_length_time_series() == t.get_memory_bw_time_series() == {}
    assert t.get_time_spent_blocked_on_full_queue({}).empty
    assert t.get_queue_length_summary() is t.get_memory_bw_summary() is None
    assert t.get_gpu_user_annotation_breakdown() is None
    assert t.get_gpu_kernels_with_user_annotations(0) is None
    assert t.get_cupti_counter_data_with_operators() == t.get_profiler_steps() == []


def test_idle_time(t):
    totals, statistics = t.get_idle_time_breakdown(visualize=False)
    assert list(totals) == ["rank", "stream", "idle_category", "idle_time", "idle_time_ratio"]
    assert rows(totals.fillna(-1)) == [
        [0, 7, "host_wait", 58, 0.97],
        [0, 7, "kernel_wait", 2, 0.03],
        [0, 7, "other", 0, 0],
        [0, 20, "other", 0, -1],
    ]
    assert statistics is None
    totals, statistics = t.get_idle_time_breakdown([0], [7], False, True, True, 2)
    assert rows(totals[["idle_category", "idle_time"]]) == [["host_wait", 58], ["other", 2]]
    assert list(statistics) == ["rank", "stream", *STATS]
    assert statistics.loc["other", ["count", "max"]].tolist() == [1, 2]


def test_overlapping_kernels_give_no_negative_idle_time(tmp_path):
    t = analysis(tmp_path, [kernel("a", 0, 50), kernel("b", 10, 10), kernel("c", 55, 5)])
    assert t.get_idle_time_breakdown(visualize=False)[0]["idle_time"].tolist() == [5, 0]


def test_the_host_is_not_blamed_for_work_without_a_launch(tmp_path):
    work = [kernel("a", 10 * n, 8, correlation=n + 1) for n in range(2)]
    t = analysis(tmp_path, [operator("aten::mm", 50, 5), *work])
    totals = t.get_idle_time_breakdown(visualize=False)[0]
    assert rows(totals[["idle_category", "idle_time"]]) == [["kernel_wait", 2], ["other", 0]]


def test_launch_statistics(t):
    table = t.get_cuda_kernel_launch_stats(visualize=False)[0]
    assert list(table) == ["correlation", "cpu_duration", "gpu_duration", "launch_delay"]
    assert rows(table) == [[11, 4, 40, 10], [12, 5, 10, 36], [13, 3, 50, 7], [14, 6, 10, 4]]
    without = t.get_cuda_kernel_launch_stats(include_memory_events=False, visualize=False)
    assert without[0]["correlation"].tolist() == [11, 12, 13]


@pytest.mark.parametrize("name", ["hipModuleLaunchKernel", "cuLaunchKernel", "cudaGraphLaunch"])
def test_every_kind_of_launch_counts(tmp_path, name):
    work = [kernel("a", 10, 5, correlation=1), kernel("b", 20, 5, correlation=1)]
    t = analysis(tmp_path, [call(name, 0, 4, 1), *work])
    assert t.get_cuda_kernel_launch_stats(visualize=False)[0]["launch_delay"].tolist() == [6, 16]
    assert t.get_queue_length_time_series()[0]["queue_length"].tolist() == [1, 2, 1, 0]


def test_queue_length(t):
    series = t.get_queue_length_time_series()
    assert list(series[0]) == ["ts", "pid", "tid", "stream", "queue_length"]
    assert series[0].index.tolist() == [3, 8, 5, 9, 7, 11, 6, 10]
    assert series[0]["ts"].tolist() == [6, 20, 21, 62, 120, 130, 40, 50]
    assert series[0]["queue_length"].tolist() == [1, 0] * 4
    expected = series[0].assign(rank=0).groupby(["rank", "stream"])[["queue_length"]].describe()
    pd.testing.assert_frame_equal(t.get_queue_length_summary(), expected)


def test_every_stream_with_a_full_queue_is_listed(t):
    table = t.get_time_spent_blocked_on_full_queue(t.get_queue_length_time_series(), 1)
    assert table.to_dict("list") == {
        "rank": [0, 0],
        "stream": [7, 20],
        "duration_at_max_queue_length": [65, 10],
        "relative_duration_at_max_queue_length": [65 / 130, 10 / 130],
    }


def test_copies_that_overlap_add_their_bandwidth(tmp_path):
    copies = [memcpy(0, 10, **{RATE: 2}), memcpy(5, 10, stream=8, **{RATE: 4})]
    t = analysis(
        tmp_path, [*copies, kernel("Memset (Device)", 7, 0, cat="gpu_memset", **{RATE: 1})]
    )
    series = t.get_memory_bw_time_series()[0]
    assert list(series) == ["ts", "pid", "name", "memory_bw_gbps"]
    assert series["ts"].tolist() == [0, 5, 10, 15, 7, 8]
    assert series["memory_bw_gbps"].tolist() == [2, 6, 4, 0, 1, 0]
    summary = t.get_memory_bw_summary()["memory_bw_gbps"]
    assert summary.loc[(0, "Memcpy HtoD"), ["count", "mean", "max"]].tolist() == [3, 4, 6]


def on_device(name, ts, dur, stream=7):
    return event("gpu_user_annotation", name, ts, dur, pid=0, tid=stream)


def test_annotation_breakdown(tmp_path):
    marks = [annotation(name, 10 * n, 9 - n) for n, name in enumerate(["a", "b", "keep me", "c"])]
    t = analysis(tmp_path, [*marks, on_device("x", 0, 4), on_device("x", 10, 8)])
    assert rows(t.get_gpu_user_annotation_breakdown(visualize=False).round(2)) == [
        ["x", 12, 8, 4, 2.83, 6, 0]
    ]
    table = t.get_gpu_user_annotation_breakdown(False, False, 0.8, 1, ["keep"])
    assert rows(table[["name", "sum (us)"]]) == [["a", 9], ["keep me", 7], ["others", 14]]


def test_a_kernel_gets_the_shortest_annotation_on_its_track(tmp_path):
    marks = [on_device("outer", 20, 52), on_device("inner", 62, 10), on_device("aside", 0, 9, 20)]
    table = analysis(tmp_path, [*one_step(1), *marks]).get_gpu_kernels_with_user_annotations(0)
    assert table["s_user_annotation"].tolist() == ["outer", "inner", "", ""]
    assert table["s_name"][2] == "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def test_operators_with_their_kernels_and_delays(t):
    table = t.get_aten_op_kernels_and_delay(sort_by=["avg_runtime_delay"])[0]
    assert table.to_dict("list") == {
        "aten_op_name": ["aten::relu", "aten::addmm"],
        "kernel_sequence": ["relu", "gemm"],
        "occurrence_count": [1, 1],
        "avg_aten_op_launch_delay": [3, 2],
        "avg_runtime_delay": [41, 14],
    }
    with pytest.raises(InputError, match="no column 'delay'"):
        t.get_aten_op_kernels_and_delay(sort_by=["delay"])


def test_the_late_rank_is_the_straggler(tmp_path):
    t = analysis(tmp_path, steps(3), steps(3, late=30), steps(3, late=5))
    assert t.get_potential_stragglers(num_candidates=1) == [1]
    assert t.get_potential_stragglers(profiler_steps=[2]) == [1, 2]
    with pytest.raises(InputError, match=r"The steps are \[1, 2\]"):
        t.get_potential_stragglers([3])

    def earliest(frame, symbols, count, visualize):
        calls = frame[frame["name"] == symbols.get_sym_id_map()[NCCL]]
        return calls.groupby("rank")["dur"].sum()

    assert t.get_potential_stragglers(None, 1, False, earliest) == [0]


def test_one_rank_has_no_straggler(t):
    with pytest.warns(TraceWarning, match="No straggler"):
        assert t.get_potential_stragglers() == []


def test_counters_are_paired_with_launches_in_order(tmp_path):
    def counted(name, ts, value):
        return event("cuda_profiler_range", name, ts, 5, pid=0, dram__bytes_read=value)

    events = [*one_step(1)[:7], counted("gemm", 50, 7), counted("relu", 55, 9), counted("c", 60, 1)]
    (table,) = analysis(tmp_path, events).get_cupti_counter_data_with_operators()
    assert rows(table[["name", "dram__bytes_read", "top_level_op", "bottom_level_op"]]) == [
        ["gemm", 7, "aten::linear", "aten::addmm"],
        ["relu", 9, "aten::linear", "aten::relu"],
        ["c", 1, "", ""],
    ]
    assert table["op_stack"][0] == ["aten::linear", "aten::addmm"]
    with pytest.warns(TraceWarning, match="3 kernels with counters .* 4 launches"):
        t = analysis(tmp_path, [*events, launch(70, 1, 99)])
        assert t.get_cupti_counter_data_with_operators() == []
