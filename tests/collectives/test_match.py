import math

import pytest

import hta_replay as hr
from hta_replay.collectives.groups import named_group
from hta_replay.collectives.match import match_collectives
from hta_replay.collectives.names import input_bytes, operation_named
from hta_replay.trace.metadata import read_metadata
from sample_traces.generator import DdpJob, Recording
from tests.builders import kernel, load_ranks


def matched(job, folder):
    truth = job.write(folder)
    (run,) = match_collectives(hr.load(folder))
    return run, truth


@pytest.mark.parametrize("metadata", ["kernel_args", "input_dims", "none"])
def test_transfer_is_told_from_waiting(tmp_path, metadata):
    job = DdpJob(ranks=3, slowdown={1: 1.5}, recording=Recording(metadata=metadata))
    run, truth = matched(job, tmp_path)
    assert (run.table["members"] == 3).all()
    assert (run.table["transfer_ns"] / 1000).tolist() == pytest.approx(
        [collective.transfer_us for collective in truth.collectives], abs=0.001
    )
    assert run.table["size_bytes"].fillna(0).eq(0 if metadata == "none" else job.bucket_bytes).all()


@pytest.mark.parametrize("offset_us", [0, 250, -40_000, 3_000_000])
def test_clocks_of_hosts_are_aligned_from_the_ends(tmp_path, offset_us):
    recording = Recording(clock_offsets_us=(0, offset_us))
    run, _ = matched(DdpJob(ranks=4, gpus_per_host=2, jitter=0.05, recording=recording), tmp_path)
    assert list(run.clock_offsets_ns.values()) == [0, 0, offset_us * 1000, offset_us * 1000]
    assert not run.table["unmatched"].any()


def test_ranks_may_begin_and_end_at_different_collectives(tmp_path):
    ends = [1000, 2300, 3100, 4700, 5200, 6900]
    calls = [kernel("ncclDevKernel_AllReduce", end - 100, 100) for end in ends]
    trace = load_ranks(tmp_path, calls[:-1], calls[2:])
    (run,) = match_collectives(trace)
    assert run.table.sort_values("arrival_ns")["members"].tolist() == [1, 1, 2, 2, 2, 1]
    assert hr.analyze(trace, replay=False)["warnings"][0].startswith("3 of 6 collectives")


@pytest.mark.parametrize(
    ("case", "whole"),
    [("dlrm_v100_8rank", 8), ("lightllm_tp8_h200", 124), ("nanogpt_h100_8rank", 76)],
)
def test_real_jobs_match_on_all_ranks(shared, case, whole):
    (run,) = match_collectives(hr.load(shared / "traces" / case, workers=1))
    assert (run.table["members"] == 8).sum() == whole
    assert not any(run.clock_offsets_ns.values())  # each ran on one host


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevKernelArgs)", "reduce_scatter"),
        ("_allgather_base", "all_gather"),
        ("all_to_allv", "all_to_all"),
        ("nccl:all_reduce_barrier", "barrier"),
        ("nccl:recv 1<-0", "recv"),
        ("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", "send_recv"),
        ("void sglang::cross_device_reduce_2stage<half, 8>(RankData*)", "all_reduce"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<float>(int)", "all_reduce"),
        ("void deep_ep::internode_ll::dispatch<true>(void*)", "all_to_all"),
        ("ncclDevKernel_Generic(SendBuffer*)", "unknown"),
    ],
)
def test_operations_by_name(name, operation):
    assert operation_named(name) == operation


def test_sizes_from_shapes():
    assert input_bytes("[[4,8],[]]", '["c10::BFloat16","Scalar"]') == 64
    assert input_bytes("[[]]", '["long int"]') == 8
    for dims, types in ("[[[4]]]", '["TensorList"]'), ("", ""), ("[[4]]", '["new"]'), ("{}", "3"):
        assert math.isnan(input_bytes(dims, types))


def test_a_group_is_rebuilt_from_a_list_that_was_cut():
    group = named_group("5", "[3, 11, 19, ..., 507]", 64, read_metadata({}), world_size=512)
    assert group.ranks == range(3, 515, 8)
