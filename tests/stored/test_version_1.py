"""Files that a release wrote must open in every later one. Never write these samples again.

Both come from a synthetic job of two ranks: one step, with a 30 us gemm and a 10 us all-reduce.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import hta_replay as hr
from tests.archive.batch_checks import write_job

HERE = Path(__file__).parent


def test_a_timeline_with_the_gemm_twice_as_slow():
    trace = hr.load(HERE / "synthetic_timeline_v1.json")
    figures = hr.breakdown(trace)[["rank", "span_us", "compute_us", "comm_us"]]
    assert figures.to_numpy().tolist() == [[0, 80, 60, 10], [1, 80, 60, 10]]
    assert any("kernel:gemm" in text for text in trace.assumptions)


def test_a_dataset_is_summed_and_added_to(tmp_path):
    out = shutil.copytree(HERE / "synthetic_dataset_v1", tmp_path / "out")
    assert hr.fleet(out).gpu_hours * 3.6e9 == pytest.approx(2 * 50)
    write_job(tmp_path / "more", gemm_us=40)
    hr.batch(tmp_path / "more", out, workers=1)
    assert hr.fleet(out).gpu_hours * 3.6e9 == pytest.approx(2 * 50 + 2 * 60)
    assert pd.read_parquet(out / "replays")["measured_us"].tolist() == [50]
