import gzip
import json

import pytest

import hta_replay as hr
from tests.builders import event, launch, load_ranks, operator, step

FMA, ADD = (f"smsp__sass_thread_inst_executed_op_f{op}_pred_on.sum" for op in ("fma", "add"))
BUSY = "sm__throughput.avg.pct_of_peak_sustained_elapsed"


def counted(name, ts, fma, busy):
    values = {FMA: fma, ADD: 1, BUSY: busy, "stream": 7}
    return event("cuda_profiler_range", name, ts, 100, pid=0, tid=0, **values)


HOST = [
    *(step(1, 1, 49), operator("aten::mm", 10, 9), launch(11, 1, 1)),
    *(step(2, 50, 50), operator("aten::mm", 60, 9), launch(61, 1, 2)),
    *(operator("aten::relu", 70, 9), launch(71, 1, 3)),
]
KERNELS = [counted("gemm", 1, 100, 80.5), counted("gemm", 101, 300, 60), counted("relu", 201, 0, 9)]


@pytest.mark.parametrize("parser", ["batched", "json", "ijson"])
def test_counts_add_up_and_shares_do_not(tmp_path, parser):
    table = hr.counters(load_ranks(tmp_path, HOST + KERNELS, parser=parser))
    gemm = table.query("operator == 'aten::mm' and kernel == 'gemm'").set_index("counter")
    assert gemm["mean"].to_dict() == {FMA: 200, ADD: 1, BUSY: 70.25, "cuda_core_flops": 401}
    assert gemm["total"].dropna().to_dict() == {FMA: 400, ADD: 2, "cuda_core_flops": 802}


def test_the_step_is_the_launchs_also_in_a_replay(tmp_path):
    trace = load_ranks(tmp_path, HOST + KERNELS)
    for each in trace, hr.replay(trace, scale={"aten::mm": 0.1}):
        table = hr.counters(each, by_step=True, detail=True).query("counter == @FMA")
        assert table[["step", "total"]].values.tolist() == [[1, 100], [2, 300], [2, 0]]
        assert each.events["name"][table["event"]].tolist() == ["gemm", "gemm", "relu"]


def test_kernels_that_dont_pair_with_launches_get_no_operator(tmp_path):
    with pytest.warns(hr.TraceWarning, match="2 kernels and 3 launch calls"):
        table = hr.counters(load_ranks(tmp_path, HOST + KERNELS[:2]))
    assert table["operator"].isna().all()
    assert table.query("counter == @FMA")["total"].tolist() == [400]


def test_real_totals_are_the_files(shared):
    (path,) = (shared / "traces/hta/cupti_counters").iterdir()
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    table = hr.counters(hr.load(path)).query("counter == @FMA")
    assert table["total"].sum() == sum(e.get("args", {}).get(FMA, 0) for e in events)
    assert table.iloc[0]["operator"] == "aten::addmm"
