"""Traces as vLLM and SGLang write them."""

import pytest

import hta_replay as hr
from hta_replay.trace.passes import PHASES, describe
from sample_traces.generator import Recording, ServingJob
from tests.builders import kernel, operator, write_trace

ALL_REDUCE = kernel("vllm::cross_device_reduce_1stage", 10, 5)


def masked_warnings(trace):
    return [text for text in trace.warnings if "CUDA_VISIBLE_DEVICES" in text]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("execute_context_0(0)_generation_64(128)", ("decode", 64, 128)),
        ("execute_context_1(888_788544)_generation_0(0)", ("prefill", 1, 888)),
        ("execute_context_2(6144)_generation_3(3)", ("mixed", 5, 6147)),
        ("execute_32_context_0(sq0sk0sqsq0)_generation_32(sq32sk55086sqsq32)", ("decode", 32, 32)),
        ("execute_context_0(0)_generation_0(0)", ("idle", 0, 0)),
        ("execute_new_2_cached_0", ("prefill", 2, -1)),
        ("step[DECODE bs=32]", ("decode", 32, 32)),
        ("step[DECODE bs=64 g_sq=128 g_sqsq=256]", ("decode", 64, 128)),
        ("step[EXTEND bs=2 toks=2358 c_sq=2358]", ("prefill", 2, 2358)),
        ("step[MIXED bs=2 c=1 g=1 c_sq=5 g_sq=1]", ("mixed", 2, 6)),
        ("step[TARGET_VERIFY bs=4]", ("decode", 4, -1)),
    ],
)
def test_an_annotation_gives_phase_requests_and_tokens(name, expected):
    phase, *counts = describe(name)
    assert (PHASES[phase], *counts) == expected


def test_workers_in_one_folder_are_told_apart_by_their_collectives(tmp_path):
    """Hosts have the same names, and the clocks' errors pair the start times up wrongly."""
    workers = []
    for seed, offsets in enumerate([(0, 900), (450, 0), (900, 450)]):
        job = ServingJob(seed=seed, jitter_us=200, gpus_per_host=2, passes="dddd")
        workers.append(set(map(str, job.write(tmp_path, Recording(clock_offsets_us=offsets)))))
    processes = hr.load(tmp_path).processes
    for run in range(3):
        assert {each.file for each in processes if each.run == run} in workers
    assert [each.rank for each in processes] == [0, 1, 2, 3] * 3


def test_sglangs_stages_are_runs_of_their_own(tmp_path):
    for stage, starts in ("EXTEND", (0, 50)), ("DECODE", (50, 0)):
        for rank, start in enumerate(starts):
            path = tmp_path / f"17.5-TP-{rank}-{stage}.trace.json"
            write_trace(path, [kernel("gemm", 1000 + start, 5)], rank=rank, world_size=2)
    stages = {(each.run, "DECODE" in each.file) for each in hr.load(tmp_path).processes}
    assert len(stages) == 2


def test_names_give_the_ranks_that_files_do_not_state(tmp_path):
    for dp in 0, 1:
        for tp in 0, 1:
            name = f"dp{dp}_pp0_tp{tp}_dcp0_ep{2 * dp + tp}_rank{tp}.1.pt.trace.json"
            write_trace(tmp_path / name, [kernel("gemm", 1, 5, device=2 * dp + tp)], rank=None)
    write_trace(tmp_path / "host_7.async_llm.1.pt.trace.json", [operator("x", 1, 5)], rank=None)
    trace = hr.load(tmp_path)
    assert [(each.run, each.rank) for each in trace.processes] == [(0, r) for r in range(4)]
    assert all(f"_ep{each.rank}_" in each.file for each in trace.processes)
    (warning,) = trace.warnings
    assert "front end" in warning


@pytest.mark.parametrize("masked", [False, True])
def test_ranks_that_all_report_device_0_stay_apart(tmp_path, masked):
    ServingJob(passes="dd").write(tmp_path, Recording(masked=masked))
    trace = hr.load(tmp_path)
    assert [(each.run, each.rank) for each in trace.processes] == [(0, r) for r in range(4)]
    assert len(masked_warnings(trace)) == masked
    assert all("--data-parallel-hybrid-lb" in text for text in masked_warnings(trace))


@pytest.mark.parametrize(
    ("ranks", "header", "warned"),
    [
        ((0, 1), lambda rank: {}, True),
        ((0, 1), lambda rank: {"host_name": f"node{rank}"}, False),
        ((0, 4), lambda rank: {"deviceProperties": [{"name": "GB200"}] * 4}, False),
    ],
)
def test_device_0_is_no_sign_on_separate_hosts(tmp_path, ranks, header, warned):
    for rank in ranks:
        write_trace(
            tmp_path / f"{rank}.json", [ALL_REDUCE], rank=rank, world_size=8, **header(rank)
        )
    assert len(masked_warnings(hr.load(tmp_path))) == warned


def test_a_dummy_pass_lengthens_no_step(tmp_path):
    ServingJob(ranks=2, passes="ddddd", idle=frozenset({(1, 2)})).write(tmp_path)
    steps = hr.iteration_times(hr.load(tmp_path))
    assert steps["rank"].value_counts().to_dict() == {0: 4, 1: 2}
    assert steps["duration_us"].max() == pytest.approx(steps["duration_us"].min(), abs=2)
