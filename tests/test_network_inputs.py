"""Damaged and oversized flow, fabric, conf and recipe files: a result or an `InputError`."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hta_replay.engine.conf import read_conf
from hta_replay.errors import InputError
from hta_replay.fabric.resolve import open_fabric
from hta_replay.flows.files import read_flows, write_flows
from hta_replay.report.placement import summarize
from hta_replay.serving.recipe import read_recipe

TESTS = Path(__file__).parent
NS3 = TESTS / "engine/ns3"
CLUSTER = b"version: 1\npreset: fat-tree\ngpus: 64\nfailed_links:\n  - [gpu1, leaf0]\n"
FLOWS = "flow_id,src,dst,size_bytes\n0,0,8,100\n1,1,8,200\n"
SAMPLES = {
    "flows.txt": (read_flows, (NS3 / "incast_8.txt").read_bytes()),
    "flows.csv": (read_flows, (TESTS / "flows/data/flows_v1.csv").read_bytes()),
    "flows.parquet": (read_flows, (TESTS / "flows/data/flows_v1.parquet").read_bytes()),
    "topology.txt": (open_fabric, (NS3 / "topology.txt").read_bytes()),
    "cluster.yaml": (open_fabric, CLUSTER),
    "SimAI.conf": (read_conf, (NS3 / "shipped.conf").read_bytes()),
    "recipe.yaml": (
        lambda path: summarize(read_recipe(path)),
        (TESTS.parent / "docs/recipes/gb200-1p1d.yaml").read_bytes(),
    ),
}
WORDS = [b"", b"\0", b"\xff", b"9" * 5000, *b'0 -1 3 0.5 1e400 nan " [ {} *a ~ , ; #'.split()]
WORDS += [b"\n", b"\r", b"\t", b"9" * 19, "²".encode()]
EDITS = st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(WORDS)), min_size=1, max_size=3)


@pytest.mark.parametrize("name", SAMPLES)
@given(edits=EDITS)
def test_a_damaged_file_never_crashes(tmp_path, name, edits):
    read, content = SAMPLES[name]
    words = re.findall(rb"[\w.-]+|.", content, re.DOTALL)
    for place, word in edits:
        words[place * 7919 % len(words)] = word
    (path := tmp_path / name).write_bytes(b"".join(words))
    with suppress(InputError):
        read(path)


@pytest.mark.parametrize(
    "name, variable, size",
    [
        ("flows.txt", "FLOWS", 8),
        ("flows.csv", "FLOWS", 5),
        ("flows.parquet", "FLOWS", 4),
        ("flows.txt", "FLOW_BYTES", None),
        ("flows.csv", "FLOW_BYTES", None),
        ("topology.txt", "FABRIC_BYTES", None),
        ("cluster.yaml", "GPUS", 64),
        ("cluster.yaml", "NODES", 64 + 8 + 2 + 32),
        ("cluster.yaml", "LINKS", 64 + 64 + 2 * 32),
        ("cluster.yaml", "YAML_BYTES", None),
        ("cluster.yaml", "YAML_DEPTH", 3),
        ("cluster.yaml", "YAML_VALUES", 12),
        ("SimAI.conf", "CONF_BYTES", None),
    ],
)
def test_a_limit_names_the_variable_that_raises_it(tmp_path, monkeypatch, name, variable, size):
    read, content = SAMPLES[name]
    (path := tmp_path / name).write_bytes(content)
    variable, size = f"HTA_REPLAY_MAX_{variable}", size or len(content)
    monkeypatch.setenv(variable, str(size - 1))
    with pytest.raises(InputError, match=f"{name}.* limit of {size - 1:,} .*{variable}"):
        read(path)
    monkeypatch.setenv(variable, str(size))
    read(path)
    monkeypatch.setenv(variable, "many")
    with pytest.raises(InputError, match=f"{variable} is 'many'"):
        read(path)


@pytest.mark.parametrize("name, head", [("a.txt", "1\n"), ("a.csv", FLOWS)])
def test_an_endless_line_is_refused(tmp_path, monkeypatch, name, head):
    (path := tmp_path / name).write_text(head + "7" * 100_000)
    monkeypatch.setenv("HTA_REPLAY_MAX_FLOW_LINE_BYTES", "1000")
    with pytest.raises(InputError, match="HTA_REPLAY_MAX_FLOW_LINE_BYTES"):
        read_flows(path)


def test_a_fabric_past_the_usual_limit_can_be_built(monkeypatch):
    monkeypatch.setenv("HTA_REPLAY_MAX_GPUS", "2e5")
    assert len(open_fabric("dgx-h100:gpus=140000").gpu_nodes) == 140_000


def test_parquet_counts_the_room_that_its_lists_take_once_read(tmp_path, monkeypatch):
    (text := tmp_path / "a.csv").write_text(
        f"flow_id,src,dst,size_bytes,parents\n0,0,1,9,\n1,0,1,9,{'0 ' * 50_000}\n"
    )
    write_flows(read_flows(text), path := tmp_path / "a.parquet")
    monkeypatch.setenv("HTA_REPLAY_MAX_FLOW_BYTES", "100000")
    assert path.stat().st_size < 10_000
    with pytest.raises(InputError, match="100,000 bytes, uncompressed"):
        read_flows(path)


def test_aliases_count_with_the_depth_of_what_they_name(tmp_path):
    chain = "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
    (path := tmp_path / "a.yaml").write_text(f"a0: &a0 x\n{chain}")
    with pytest.raises(InputError, match=r"Line 33 .* 32 levels"):
        read_recipe(path)


@pytest.mark.parametrize(
    "text, first_line, warnings",
    [
        (FLOWS.replace("flow_id", "Flow ID").replace("size_bytes", "size-bytes"), 2, 0),
        ("sep=;\r\n" + FLOWS.replace(",", ";").replace("\n", "\r\n"), 3, 0),
        ('\ufeffThe "first run, by size\n,,,\n\n' + FLOWS, 5, 1),
        (("Flows\n\n" + FLOWS).replace("\n", "\r"), 4, 1),
        (FLOWS.replace("0\n", "0,1.0\n").replace("bytes", "bytes,format_version"), 2, 0),
    ],
)
def test_a_csv_header_as_spreadsheets_leave_it(tmp_path, text, first_line, warnings):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    records = read_flows(path)
    assert records.numbers("size_bytes").tolist() == [100, 200]
    assert records.origin.lines.tolist() == [first_line, first_line + 1]
    assert len(records.warnings) == warnings
    path.write_bytes(text.encode() + b" \n7\n")
    with pytest.raises(InputError, match=f"line {first_line + 3}: it has 1 field"):
        read_flows(path)
