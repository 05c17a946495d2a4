"""Install outside the checkout, from a wheel and from the git URL, and time the first commands."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import ROOT, measure, print_table

SAMPLE = ROOT / "sample_traces/synthetic_ddp"


def install(requirement: object, environment: Path) -> Path:
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", str(requirement)], check=True)
    return environment / "bin/hta-replay"


def row(source: str, command: Sequence[object], cache: Path) -> list[str]:
    env = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(cache)}
    first, second = (measure([*command, "analyze", SAMPLE], env) for _ in range(2))
    if "Compiling" not in first.stderr or second.stderr or first.stdout != second.stdout:
        raise SystemExit(f"Expected one notice, then none:\n{first}\n{second}")
    help_s = sorted(measure([*command, "--help"]).wall_s for _ in range(5))[2]
    where = "the user's folder" if any(cache.rglob("*.nbi")) else "the install"
    return [source, f"{help_s:.2f} s", f"{first.cpu_s:.1f} s", f"{second.cpu_s:.1f} s", where]


def rows(scratch: Path) -> Iterator[list[str]]:
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, ROOT]
    subprocess.run(pip_wheel, check=True)
    yield row("git URL", [install(f"git+{ROOT.as_uri()}", scratch / "git")], scratch / "cache")
    command = install(next(scratch.glob("*.whl")), scratch / "wheel")
    subprocess.run(["chmod", "-R", "a-w", scratch / "wheel"], check=True)
    # Root writes anywhere, unless it gives that up.
    bound = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    yield row("wheel, read-only", [*bound, command], scratch / "cache")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        header = ["installed from", "`--help`", "first `analyze`", "second `analyze`", "cache in"]
        print_table(header, rows(Path(scratch)))


if __name__ == "__main__":
    main()
