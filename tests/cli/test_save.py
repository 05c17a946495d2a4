import json
from pathlib import Path

import pytest

SYNTHETIC = Path(__file__).parents[2] / "sample_traces" / "synthetic_ddp"


@pytest.fixture
def saved(run, tmp_path):
    path = tmp_path / "job.parquet"
    status, out, _ = run("save", SYNTHETIC, "-o", path, "--json")
    summary = json.loads(out)
    assert (status, summary["ranks"], summary["size_bytes"]) == (0, 4, path.stat().st_size)
    return path


@pytest.mark.parametrize(
    "command", [("analyze", "--no-replay"), ("replay", "--bandwidth", "2x"), ("show", "breakdown")]
)
def test_commands_give_the_same_answer_on_the_saved_form(run, saved, command):
    expected = run(*command, SYNTHETIC, "--json")
    assert expected[0] == 0
    assert run(*command, saved, "--json") == expected


def test_save_never_replaces_its_input(run, saved):
    before = saved.read_bytes()
    status, _, err = run("save", saved, "-o", saved)
    assert (status, saved.read_bytes()) == (1, before)
    assert "already uses" in err


def test_a_limit_that_cannot_apply_is_one_message(run, saved):
    status, out, err = run("analyze", saved, "--max-duration-us", 5)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "--max-duration-us" in err
