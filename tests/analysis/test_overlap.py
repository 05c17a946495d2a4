import pytest

import hta_replay as hr
from tests.builders import kernel, launch, load_ranks


def rank(arrival, compute_until):
    return [
        launch(1, 1, 1),
        kernel("gemm", 10, compute_until - 10, correlation=1),
        launch(3, 1, 2),
        kernel("ncclDevKernel_AllReduce", arrival, 200 - arrival, stream=20, correlation=2),
    ]


def test_waiting_for_a_late_rank_is_told_from_transfer(tmp_path):
    # The transfer runs from 160 to 200. Rank 0 hides all its waiting, and 10 us of the transfer.
    trace = load_ranks(tmp_path, rank(100, 170), rank(160, 160))
    assert hr.overlap(trace).loc[:, "comm_us":].values.tolist() == [
        [100, 70, 30, 70, 60, 25],
        [40, 0, 40, 0, 0, 0],
    ]
    assert hr.overlap(trace, waiting=False)["waiting_us"].isna().all()


def test_one_rank_cannot_tell_its_waiting(tmp_path):
    row = hr.overlap(load_ranks(tmp_path, rank(100, 170))).iloc[0]
    assert row["overlap_pct"] == pytest.approx(70)
    assert row[["waiting_us", "transfer_overlap_pct"]].isna().all()


def test_without_communication_there_is_no_share(tmp_path):
    frame = hr.overlap(load_ranks(tmp_path, [kernel("gemm", 1, 5)]))
    assert frame["comm_us"].item() == 0
    assert frame["overlap_pct"].isna().item()
