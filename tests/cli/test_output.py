"""A standard output that can't take the results gives one message."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import kernel, write_trace

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")


def analyze(folder, rest, rank=0):
    path = write_trace(folder / "t.json", [kernel("k", 1, 1)], rank=rank)
    line = f'"$0" -m hta_replay analyze --no-replay "$1" {rest}'
    return subprocess.run(["sh", "-c", line, sys.executable, path], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (">/dev/full", "The output can't be written: No space left on device."),
        ("--json >/dev/full", "The output can't be written: No space left on device."),
        (">&-", "Standard output is closed. To discard it, send it to /dev/null."),
    ],
)
def test_a_full_or_closed_output_gives_one_message(tmp_path, rest, message):
    result = analyze(tmp_path, rest)
    assert (result.returncode, result.stderr) == (1, f"error: {message}\n")


def test_warnings_stay_out_of_the_results_when_standard_error_is_closed(tmp_path):
    result = analyze(tmp_path, "--json 2>&-", rank=None)
    assert "names no rank" in json.loads(result.stdout)["warnings"][0]
