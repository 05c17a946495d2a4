from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hta_replay.cli import main

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    # Examples overwrite their files in `tmp_path`, and a busy machine is no reason to fail.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command on a screen of 80 columns, and gives its status, output and errors."""
    monkeypatch.setenv("COLUMNS", "80")

    def run_command(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return stop.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def shared():
    """The folder of real traces and reference figures that lies beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "traces").is_dir():
        pytest.skip("needs the real traces in ../shared, which are not part of the repository")
    return folder
