"""Finding and opening files, and the messages for those that can't be used."""

import gzip
import json
import re

import pytest
from xopen import xopen

import hta_replay as hr
from tests.builders import kernel, trace_text, write_trace
from tests.trace.checks import assert_same, load_by_all, refusal, write

EVENTS = [kernel(f"k{i}", 1 + i, 1) for i in range(3)]


@pytest.fixture
def job(tmp_path):
    for rank, name in enumerate(["a.json", "b [1].json", "deep/er/c.json"]):
        write_trace(tmp_path / "job" / name, EVENTS, rank=rank, world_size=3)
    write(tmp_path / "job", "no trace", "notes.txt")
    write_trace(tmp_path / "job/.ipynb_checkpoints/a.json", EVENTS)
    return tmp_path / "job"


@pytest.mark.parametrize(
    ("sources", "ranks"),
    [
        (["."], [0, 1, 2]),
        (["a.json"], [0]),
        (["b [1].json"], [1]),
        (["*.json"], [0, 1]),
        (["**/c.json"], [2]),
        (["de*"], [2]),
        (["deep", "a.json"], [0, 2]),
        ([".", "a.json", "deep/../*.json"], [0, 1, 2]),
    ],
)
def test_files_folders_and_globs_give_each_file_once(job, sources, ranks):
    trace = hr.load([f"{job}/{source}" for source in sources])
    assert ([process.rank for process in trace.processes], trace.warnings) == (ranks, ())


def test_other_json_is_skipped_in_a_folder_and_refused_by_name(job):
    config = write(job, '{"lr": 0.1, "epochs": 3}', "config.json")
    trace = load_by_all(job)
    assert len(trace.processes) == 3
    assert trace.warnings == (f"{config}: skipped, as it has no traceEvents list.",)
    assert refusal(config).startswith(f"{config}: has no traceEvents list (its keys: lr, epochs).")
    assert "no other trace was found" in refusal(job / "conf*")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compression_is_told_by_content(tmp_path, suffix):
    packed = tmp_path / f"t.json.{suffix}"
    with xopen(packed, "w", threads=0) as file:
        file.write(trace_text(EVENTS))
    assert load_by_all(tmp_path).events["name"].tolist() == ["k0", "k1", "k2"]
    assert len(hr.load(packed.rename(tmp_path / "misnamed.json")).events) == 3
    assert len(hr.load(write_trace(packed, EVENTS)).events) == 3


def test_a_cut_gzip_file_keeps_the_events_before_the_cut(tmp_path):
    packed = gzip.compress(trace_text([kernel("k", 1 + i, 1) for i in range(2000)]).encode())
    trace = load_by_all(write(tmp_path, packed[: len(packed) // 2], "t.json.gz"))
    starts = trace.events["start_ns"].tolist()
    assert 800 < len(starts) < 1200
    assert starts == list(range(1000, 1000 * len(starts) + 1, 1000))
    assert "is cut off at byte" in trace.warnings[0]


PACKED = gzip.compress(trace_text(EVENTS).encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"\n<html>", "is not JSON: at byte 1 stands b'<html>'"),
        (b'{"a": 1,\n "b": oops}', r"breaks at line 2, column 7 \(.*\) and has no traceEvents"),
        (b'{"traceEvents": 3}', "has no traceEvents list"),
        (b'{"traceEvents": []}', "has no interval events"),
        (b'[{"ph": "M", "name": "process_name"}]', "has no interval events"),
        (b'{"traceEvents": [{"ph": "X", "na', "ends at byte 32 without one whole event"),
        (b'[{"ph": "X", "ts": []}]', "has no readable event; the first bad one is at byte 1"),
        (PACKED[:-8] + bytes(8), r"can't be read past byte \d+ \(CRC"),
    ],
    ids=range(10),
)
def test_a_refusal_names_file_place_and_cause(tmp_path, content, cause):
    path = write(tmp_path, content)
    assert re.match(f"{re.escape(str(path))}: {cause}", refusal(path))


def test_missing_input_is_refused(tmp_path):
    assert refusal(tmp_path / "x.json").startswith(f"{tmp_path / 'x.json'}: no such file or folder")
    assert refusal(tmp_path).startswith(f"{tmp_path}: holds no trace")
    assert "No trace was given" in refusal([])
    (tmp_path / "link.json").symlink_to(tmp_path / "gone")
    assert refusal(tmp_path / "*.json").startswith(f"{tmp_path / 'link.json'}: can't be opened")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parser": "yaml"}, "Unknown parser 'yaml'. Choose one of batched, json, ijson"),
        ({"max_duration_us": 0}, "must be above 0 us"),
        ({"max_duration_us": float("nan")}, "must be above 0 us"),
        ({"kernel_kinds": {"(": "compute"}}, "is not a regular expression"),
        ({"kernel_kinds": {"a": "network"}}, "one of compute, communication, fused, memory"),
    ],
)
def test_bad_options_are_refused(job, options, message):
    with pytest.raises(hr.InputError, match=message):
        hr.load(job, **options)


def test_a_parallel_load_equals_a_serial_one(job):
    events = [kernel("nccl", 1, 2, n=1, **{"Collective name": "allreduce"}), kernel("k", 1, -1)]
    write(job, trace_text(events, rank=None).replace("nccl", 'a"b'), "damaged.json")
    write(job, json.dumps({"lr": 1}), "config.json")
    assert_same(hr.load(job, workers=2, args=["n"]), hr.load(job, workers=1, args=["n"]))


def test_a_workers_refusal_reaches_the_caller(job):
    path = write(job, "", "empty.json")
    with pytest.raises(hr.InputError, match=f"^{re.escape(str(path))}: is empty"):
        hr.load(job, workers=2)


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"), [(1, True, True), (1, False, False), (0, True, False)]
)
def test_long_work_shows_a_bar_on_a_terminal(job, monkeypatch, capsys, terminal, progress, shown):
    monkeypatch.setattr("hta_replay.trace.pool._QUIET_SECONDS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", str(terminal))
    monkeypatch.setenv("TERM", "xterm")
    hr.load(job, progress=progress)
    output = capsys.readouterr()
    assert (output.out, "Loading" in output.err) == ("", shown)
