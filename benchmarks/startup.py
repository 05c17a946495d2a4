"""Install outside the checkout, from a wheel and from the git URL, and time the first commands."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import ROOT, measure, print_table

SAMPLE = ROOT / "sample_traces/synthetic_ddp"


def install(requirement: object, environment: Path) -> Path:
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", str(requirement)], check=True)
    return environment / "bin/hta-replay"


def rows(scratch: Path) -> Iterator[list[str]]:
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, ROOT]
    subprocess.run(pip_wheel, check=True)
    sources = {"wheel": next(scratch.glob("*.whl")), "git URL": f"git+{ROOT.as_uri()}"}
    for number, (source, requirement) in enumerate(sources.items()):
        command = install(requirement, scratch / str(number))
        first, second = (measure([command, "analyze", SAMPLE]) for _ in range(2))
        if "Compiling" not in first.stderr or second.stderr or first.stdout != second.stdout:
            raise SystemExit(f"Expected one notice, then none:\n{first}\n{second}")
        help_s = sorted(measure([command, "--help"]).wall_s for _ in range(5))[2]
        yield [source, f"{help_s:.2f} s", f"{first.cpu_s:.1f} s", f"{second.cpu_s:.1f} s"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        header = ["installed from", "`--help`", "first `analyze`", "second `analyze`"]
        print_table(header, rows(Path(scratch)))


if __name__ == "__main__":
    main()
