import json

import pytest

from hta_replay.flows.files import read_flows
from hta_replay.flows.sweep import collective_times

ON_16 = "--fabric", "dgx-h100", "--gpus", 16


def test_json_is_the_python_result_in_the_order_asked(run):
    status, out, err = run(
        "collective", "all_reduce", *ON_16, "--sizes", "8G,1024, 1.5m,", "--json"
    )
    summary = json.loads(out)
    assert (status, err, summary["schema"], summary["warnings"]) == (0, "", 1, [])
    table = collective_times("all_reduce", "dgx-h100", 16, [8 << 30, 1024, 3 << 19])
    assert summary["rows"] == table.to_dict("records")
    assert summary["assumptions"] == table.attrs["assumptions"]
    row = summary["rows"][0]
    assert (row["size_bytes"], row["algorithm"]) == (8 << 30, "nvls_tree")
    assert row["algbw_gbps"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1000)
    assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * 2 * 15 / 16)


def test_the_default_table_doubles_from_8_bytes_to_8g(run):
    status, out, _ = run("collective", "all_gather", *ON_16)
    sizes = [int(line.split()[0]) for line in out.splitlines() if " ring " in line]
    assert (status, sizes) == (0, [1 << power for power in range(3, 34)])


@pytest.mark.parametrize(
    ("spelling", "operation", "factor"),
    [
        ("alltoall", "all_to_all", 15 / 16),
        ("sendrecv_perf", "send_recv", 1),
        ("ReduceScatter", "reduce_scatter", 15 / 16),
        ("send", "send", 1),
    ],
)
def test_spellings_and_bus_factors(run, spelling, operation, factor):
    summary = json.loads(run("collective", spelling, *ON_16, "--sizes", "1MiB", "--json")[1])
    (row,) = summary["rows"]
    assert (summary["operation"], row["size_bytes"]) == (operation, 1 << 20)
    assert row["busbw_gbps"] / row["algbw_gbps"] == pytest.approx(factor)


@pytest.mark.parametrize("name", ["flows.txt", "flows.csv", "flows.parquet"])
def test_written_flows_replay(run, tmp_path, name):
    path, on_4 = tmp_path / name, ("--fabric", "dgx-h100", "--gpus", 4)
    options = "--sizes", "4K", "--algorithm", "Ring", "-o", path
    status, _, err = run("collective", "all_reduce", *on_4, *options)
    assert (status, err) == (0, f"Wrote 24 flows to {path}.\n")
    assert read_flows(path).table["size_bytes"].tolist() == [1024] * 24
    summary = json.loads(run("simulate", path, "--fabric", "dgx-h100", "--json")[1])
    assert summary["makespan_ns"] == pytest.approx(6 * 6100, rel=0.01)


def test_splits_repeat_over_the_ranks(run, tmp_path):
    options = "--gpus", 4, "--sizes", 800, "--splits", "3,1", "-o", tmp_path / "flows.csv"
    assert run("collective", "alltoall", "--fabric", "dgx-h100", *options)[0] == 0
    received = read_flows(tmp_path / "flows.csv").table.groupby("dst")["size_bytes"].sum()
    assert received.tolist() == [900, 300, 900, 300]


def test_the_fabrics_file_is_not_overwritten(run, tmp_path):
    path = tmp_path / "topology.txt"
    run("fabric", "dgx-h100", "-o", path)
    before = path.read_bytes()
    status, _, err = run(
        "collective", "all_reduce", "--fabric", path, "--gpus", 8, "--sizes", 8, "-o", path
    )
    assert (status, path.read_bytes()) == (1, before)
    assert "already uses" in err


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["all_sum"], 2, "Choose from all_reduce"),
        (["broadcast", "--algorithm", "tree"], 2, "Choose from ring"),
        (["all_reduce", "--sizes", "1X"], 2, "'1X' is not a size"),
        (["all_reduce", "--sizes", "0"], 2, "'0' is not a size"),
        (["all_reduce", "--sizes", ""], 2, "'' is not a size"),
        (["all_reduce", "--gpus", 1], 2, "--gpus"),
        (["all_reduce", "-o", "flows.csv"], 2, "exactly one size"),
        (["alltoall", "--splits", "1,-1"], 2, "--splits"),
        (["all_reduce", "--sizes", "2048G"], 1, "1024G"),
        (["all_reduce", "--gpus", 16_385], 1, "2 to 16,384 GPUs"),
        (["alltoall", "--gpus", 4096], 1, "2 to 2,048 GPUs"),
        (["all_reduce", "--algorithm", "nvls"], 1, "one NVLink domain"),
        (["all_reduce", "--splits", "1,2"], 1, "has no splits"),
        (["alltoall", "--splits", "1,2,3"], 1, "don't repeat evenly"),
        (["alltoall", "--splits", "0"], 1, "nothing is sent"),
        (["all_reduce", "--sizes", 8, "-o", "missing/flows.csv"], 1, "folder does not exist"),
        (["all_gather", "--gpus", 2048, "--sizes", "1G", "-o", "flows.csv"], 1, "limit is 10,000"),
    ],
)
def test_refusals(run, tmp_path, monkeypatch, args, status, message):
    monkeypatch.chdir(tmp_path)
    got, out, err = run("collective", *ON_16, *args)
    assert (got, out, list(tmp_path.iterdir())) == (status, "", [])
    assert message in err
