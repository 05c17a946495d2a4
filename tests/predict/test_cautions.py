"""Predictions that can't be trusted say so, and the others don't."""

import warnings
from dataclasses import replace

import pytest

import hta_replay as hr
from sample_traces.generator import DdpJob, ExpertJob, PipelineJob


def said(trace, **what_if):
    with warnings.catch_warnings(action="ignore"):
        return " ".join(hr.replay(trace, **what_if).warnings)


def test_a_pipeline_that_lacks_stages(tmp_path):
    PipelineJob(steps=1).write(tmp_path)
    change = {"scale": {"kernel:": 0.5}}
    assert "stage that was not loaded" in said(hr.load(tmp_path / "rank1.json.gz"), **change)
    assert "stage that was not loaded" not in said(hr.load(tmp_path, workers=1), **change)


def test_a_prediction_as_the_baseline(tmp_path):
    DdpJob(steps=1).write(tmp_path)
    trace = hr.load(tmp_path, workers=1)
    assert "itself a prediction" not in said(trace, bandwidth=2)
    assert "itself a prediction" in said(hr.replay(trace, bandwidth=2), bandwidth=2)


@pytest.mark.parametrize(("nvlink_gbit", "warned"), [(200, True), (1000, False)])
def test_transfers_faster_than_the_named_fabric(tmp_path, nvlink_gbit, warned):
    DdpJob(steps=1, bus_gb_per_s=100).write(tmp_path)
    fabric = f"dgx-a100:nvlink_gbit={nvlink_gbit}"
    text = said(hr.load(tmp_path, workers=1), recorded_on=fabric, nvlink_bandwidth=2)
    assert ("faster than the links" in text) == warned


@pytest.mark.parametrize("comm", ["measured", "modelled"])
@pytest.mark.parametrize("bandwidth", [0.1, 4])
def test_an_uneven_all_to_all_needs_no_warning_to_be_right(tmp_path, bandwidth, comm):
    job = ExpertJob()
    job.write(tmp_path)
    predicted = hr.replay(hr.load(tmp_path, workers=1), bandwidth=bandwidth, comm=comm)
    truth = replace(job, bus_gb_per_s=job.bus_gb_per_s * bandwidth).simulate()
    # The rest is the latency that the model assumes and the generator lacks.
    expected = pytest.approx(truth.step_us, rel=0.035)
    assert hr.iteration_times(predicted)["duration_us"].median() == expected
    assert not predicted.warnings
