import numpy as np
import pytest

import hta_replay as hr
from tests.builders import kernel, launch, load_ranks, memcpy, operator, step

EVENTS = [
    step(1, 1, 99),
    step(2, 100, 100),
    kernel("early", 2, 5),  # launched before the recording
    launch(10, 1, 1),
    kernel("gemm", 20, 10, correlation=1),
    launch(90, 1, 2),
    kernel("gemm", 120, 30, correlation=2),  # runs in step 2, and belongs to step 1
    launch(110, 1, 3),
    kernel("gemm", 150, 20, correlation=3),
    launch(115, 1, 4),
    memcpy(150, 35, stream=8, correlation=4),
    kernel("Stream Sync", 1, 500, cat="cuda_sync"),
]


def test_statistics_are_over_single_calls(tmp_path):
    frame = hr.kernel_breakdown(load_ranks(tmp_path, EVENTS))
    assert frame["kind"].tolist() == ["compute", "memory", "compute"]
    assert frame.loc[0, "name":].tolist() == ["gemm", 3, 60, 60, 20, 10, 10, 30]
    assert frame["share_pct"].tolist() == [60, 35, 5]
    assert np.isnan(frame.loc[2, "std_us"])


def test_work_is_in_the_step_that_launched_it(tmp_path):
    frame = hr.kernel_breakdown(load_ranks(tmp_path, EVENTS), by_step=True)
    assert frame[["step", "total_us"]].values.tolist() == [[-1, 5], [1, 40], [2, 35], [2, 20]]
    assert frame["share_pct"].tolist() == pytest.approx([100, 100, 3500 / 55, 2000 / 55])


def test_a_rank_without_kernels_has_no_rows(tmp_path):
    trace = load_ranks(tmp_path, [operator("aten::mm", 1, 5)], EVENTS)
    assert set(hr.kernel_breakdown(trace)["rank"]) == {1}
