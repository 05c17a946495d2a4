import gzip
import json

import pytest

import hta_replay as hr
from tests.builders import kernel, launch, load_ranks, operator, step


def change(ts, size, total=None, device=(1, 0)):
    args = {"Device Type": device[0], "Device Id": device[1], "Bytes": size}
    args |= {} if total is None else {"Total Allocated": total, "Total Reserved": 4096}
    return {"ph": "i", "name": "[memory]", "pid": 100, "tid": 1, "ts": ts, "args": args}


EVENTS = [
    *(step(1, 10, 90), step(2, 100, 100)),
    *(operator("aten::conv", 20, 30), operator("aten::empty", 25, 10)),
    *(launch(40, 1, 1), kernel("k", 45, 50, correlation=1), operator("aten::add", 120, 10)),
    *(change(125, 50, 1150), change(30, 500, 1500), change(60, -400, 1100)),
    change(31, 8, 8, device=(0, -1)),
]


@pytest.mark.parametrize("parser", ["batched", "json", "ijson"])
def test_each_device_has_its_peak_and_the_operator_that_caused_it(tmp_path, parser):
    cpu, cuda = hr.peak_memory(load_ranks(tmp_path, EVENTS, parser=parser)).values.tolist()
    assert cpu[2:4] == ["cpu", 8]
    assert cuda[2:] == ["cuda:0", 1500, 4096, 1000, 1150, 2, "aten::conv"]


def test_steps_keep_their_peaks_in_a_replay(tmp_path):
    trace = load_ranks(tmp_path, EVENTS)
    for each in trace, hr.replay(trace, scale={"aten::conv": 9}):
        table = hr.peak_memory(each, by_step=True).query("device == 'cuda:0'")
        assert table[["step", "allocated_bytes"]].values.tolist() == [[1, 1500], [2, 1150]]


def test_old_traces_without_totals_count_from_their_start(tmp_path):
    events = [step(1, 1, 9), change(2, 5), change(3, "7"), change(4, -5)]
    with pytest.warns(hr.TraceWarning, match="lack totals"):
        table = hr.peak_memory(load_ranks(tmp_path, events))
    assert table[["allocated_bytes", "end_bytes"]].values.tolist() == [[12, 7]]


def test_a_memory_event_without_a_true_time_is_counted_out(tmp_path):
    trace = load_ranks(tmp_path, [*EVENTS, change(1e15, 1, 10**9)])
    assert hr.peak_memory(trace)["allocated_bytes"].max() == 1500
    assert "left out 1 memory event" in trace.warnings[0]


def test_a_real_peak_is_the_highest_total_in_the_file(shared):
    (path,) = (shared / "traces/tracelens/h100_bert").iterdir()
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    highest = max(e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]")
    assert hr.peak_memory(hr.load(path))["allocated_bytes"].max() == highest
