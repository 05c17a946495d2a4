"""Against exact arithmetic on real traces, and against HTA where none of its flaws applies."""

from functools import cache

import pandas as pd
import pytest

import hta_replay as hr

# Whole microseconds, fewer than two steps and CUDA's runtime API: HTA rounds and drops nothing.
UNTRIMMED = ["alexnet_sync", "event_sync", "event_sync_multi_stream"]
load = cache(hr.load)


def case(shared, name):
    return load(next((shared / "traces").glob(f"*/{name}")))


def reference(shared, name, method):
    return pd.read_csv(shared / "hta-reference" / name / f"{method}.csv")


@pytest.mark.parametrize("name", ["two_ranks_sampled", "nccl_metadata", "h100_bert", "vllm_decode"])
def test_overlap_and_counts_are_exact(shared, name):
    exact = pd.read_csv(shared / "hta-reference/exact_whole_trace.csv").query("case == @name")
    trace = case(shared, name)
    ours = hr.overlap(trace)[["comm_us", "hidden_us"]].to_numpy()
    assert ours == pytest.approx(exact[["comm_us", "overlap_us"]].to_numpy(), abs=1e-4)
    counts = hr.kernel_breakdown(trace).groupby("rank")["count"].sum()
    assert counts.tolist() == exact["device_events"].tolist()


@pytest.mark.parametrize("name", UNTRIMMED)
def test_kernel_totals_are_htas(shared, name):
    theirs = reference(shared, name, "get_gpu_kernel_breakdown.kernels").query("name != 'others'")
    ours = hr.kernel_breakdown(case(shared, name)).set_index("name")
    assert ours.loc[theirs["name"], "total_us"].tolist() == theirs["sum (us)"].tolist()


@pytest.mark.parametrize("name", UNTRIMMED)
def test_each_streams_idle_time_is_htas(shared, name):
    theirs = reference(shared, name, "get_idle_time_breakdown").groupby("stream")["idle_time"].sum()
    ours = hr.idle_time(case(shared, name)).groupby("stream")["idle_us"].sum()
    assert ours.to_dict() == theirs[theirs > 0].to_dict()


@pytest.mark.parametrize("name", UNTRIMMED)
def test_launches_are_htas(shared, name):
    theirs = reference(shared, name, "get_cuda_kernel_launch_stats.summary").loc[:, "count":]
    each = hr.launch_stats(case(shared, name), detail=True)[["host_us", "device_us", "delay_us"]]
    assert each.agg(list(theirs)).T.to_numpy() == pytest.approx(theirs.to_numpy())


def test_the_longest_queues_and_fastest_copy_are_htas(shared):
    trace = case(shared, "alexnet_sync")
    queues = reference(shared, "alexnet_sync", "get_queue_length_summary")
    assert hr.queue_length(trace)["max_length"].tolist() == queues["queue_length_max"].tolist()
    copies = reference(shared, "alexnet_sync", "get_memory_bw_summary")["memory_bw_gbps_max"]
    # HTA reads a rate that CUPTI took from nanoseconds; this file's durations are whole us.
    assert hr.memory_bandwidth(trace)["max_gbps"][0] == pytest.approx(copies[0], rel=0.01)


def test_graph_launches_are_on_the_path_and_in_the_queue(shared):
    trace = case(shared, "vllm_decode")
    assert hr.critical_path(trace).loc[0, ["cause", "time_us"]].tolist() == ["compute", 10674.517]
    assert hr.launch_stats(trace)["device_events"].sum() == 434
