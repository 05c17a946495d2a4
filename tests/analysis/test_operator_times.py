import pytest

import hta_replay as hr
from tests.builders import call, kernel, launch, load_ranks, operator, step


def mm(ts, dims):
    return operator("aten::mm", ts, 10, **{"Input Dims": dims, "Input type": ["float"]})


EVENTS = [
    step(1, 1, 49),
    operator("aten::linear", 9, 30),
    *(mm(10, [[2, 3]]), launch(11, 1, 1), launch(13, 1, 2)),
    *(mm(25, [[4, 4]]), launch(26, 1, 3)),
    *(step(2, 50, 50), mm(60, [[2, 3]]), launch(61, 1, 4)),
    *(call("cudaGraphLaunch", 80, 1, 5), launch(90, 1, 6)),
    *(kernel("k", 100 * n, dur, correlation=n) for n, dur in enumerate([10, 20, 25, 10, 8, 4], 1)),
    *(kernel("k", 550, 12, correlation=5), kernel("k", 700, 11, correlation=99)),
]


def test_work_goes_to_the_innermost_operator_and_its_shapes(tmp_path):
    table = hr.operator_times(load_ranks(tmp_path, EVENTS)).fillna("")
    columns = ["operator", "input_dims", "calls", "device_events", "device_us", "mean_us"]
    assert table[columns].values.tolist() == [
        ["aten::mm", "[[2,3]]", 2, 3, 40, 20],
        ["aten::mm", "[[4,4]]", 1, 1, 25, 25],
        ["(graph replay)", "", 1, 2, 20, 20],
        ["(launch not recorded)", "", 1, 1, 11, 11],
        ["(outside operators)", "", 1, 1, 4, 4],
    ]
    assert table["share_pct"].tolist() == table["device_us"].tolist()  # of 100 us


def test_steps_go_by_the_launch_and_lose_no_work(tmp_path):
    table = hr.operator_times(load_ranks(tmp_path, EVENTS), by_step=True)
    assert table.groupby("step")["device_us"].sum().to_dict() == {-1: 11, 1: 55, 2: 34}


def test_a_replay_shows_its_own_times(tmp_path):
    faster = hr.replay(load_ranks(tmp_path, EVENTS), scale={"^k$": 0.5})
    assert hr.operator_times(faster)["device_us"].tolist() == [20, 12.5, 10, 5.5, 2]


def test_missing_shapes_are_pointed_out(tmp_path):
    events = [operator("aten::mm", 1, 5), launch(2, 1, 1), kernel("k", 9, 1, correlation=1)]
    with pytest.warns(hr.TraceWarning, match="record_shapes=True"):
        assert hr.operator_times(load_ranks(tmp_path, events))["input_dims"].isna().all()
