from dataclasses import replace

import pytest

import hta_replay as hr
from sample_traces.generator import DdpJob, FsdpJob, PipelineJob, Recording
from tests.builders import kernel, launch, load_ranks, step


def rank(*delays):
    """In each step of 1,000 us, an all-reduce that begins after a delay and ends with the rest."""
    events = []
    for number, delay in enumerate(delays, 1):
        begin = 1000 * number
        events += [step(number, begin, 1000), launch(begin + 1, 1, number)]
        name = "ncclDevKernel_AllReduce"
        events += [kernel(name, begin + delay, 900 - delay, correlation=number)]
    return events


@pytest.fixture
def trace(tmp_path):
    return load_ranks(tmp_path, rank(100, 100, 400), rank(120, 120, 100), rank(300, 320, 110))


def test_a_rank_that_is_late_in_most_steps_is_a_straggler(trace):
    assert hr.stragglers(trace).loc[:, "collectives":].values.tolist() == [
        [3, 1, 290, 200 + 220, 295, False],
        [3, 0, 0, 180 + 200 + 300, 0, False],
        [3, 2, 180 + 200, 290, 190 + 210, True],
    ]


def test_each_step_and_each_call_names_its_own(trace):
    steps = hr.stragglers(trace, by_step=True).query("straggler")
    assert steps[["step", "rank"]].values.tolist() == [[3, 0], [1, 2], [2, 2]]
    calls = hr.stragglers(trace, detail=True).query("last").sort_values("start_us")
    assert calls[["rank", "start_us"]].values.tolist() == [[2, 300], [2, 1320], [0, 2400]]


def test_being_last_by_a_little_is_no_fault(tmp_path):
    frame = hr.stragglers(load_ranks(tmp_path, rank(100, 100), rank(110, 110)))
    assert frame[["last", "straggler"]].values.tolist() == [[0, False], [2, False]]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (DdpJob(ranks=4, gpus_per_host=2, slowdown={2: 1.15}, jitter=0.02), [2]),
        (DdpJob(ranks=4, gpus_per_host=2, jitter=0.02), []),
        (FsdpJob(ranks=4, slowdown={1: 1.3}), [1]),
        (PipelineJob(replicas=2), []),
    ],
)
def test_only_a_planted_straggler_is_found_whatever_the_clocks(tmp_path, job, expected):
    replace(job, recording=Recording(clock_offsets_us=(0, 5000))).write(tmp_path)
    assert hr.stragglers(hr.load(tmp_path)).query("straggler")["rank"].tolist() == expected


def test_one_rank_is_refused(tmp_path):
    with pytest.raises(hr.InputError, match="same steps on every rank"):
        hr.stragglers(load_ranks(tmp_path, rank(100)))
