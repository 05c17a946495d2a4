"""CPU time of loading a large real trace and breaking it down, beside Meta's HTA."""

import argparse
import gzip
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import HTA_REPLAY, ROOT, measure, print_table, shared

CASES = (
    "tracelens/xdit_sd35",
    "tracelens/xdit_flux_graphs",
    "hta/mtia_training",
    "resnet_ddp_rccl_merged",
)
HTA = (
    "from hta.trace_analysis import TraceAnalysis",
    "TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)",
)
OURS = ("import hta_replay as hr", "hr.breakdown(hr.load(sys.argv[1]))")
WHOLE = "import sys\n{0}\n{1}"
# Children count too, as HTA may parse in a process pool.
WARM = """import os, sys
{0}
{1}
began = sum(os.times()[:4])
{1}
print(sum(os.times()[:4]) - began)"""


def hta_python(environment: Path) -> Path:
    """HTA needs an older pandas, so it gets an environment of its own."""
    python = environment / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "traceinsight==0.6.1", "pandas<3"]
        subprocess.run(install, check=True)
    return python


def one_round(peer: Path, folder: Path) -> list[float]:
    return [
        float(measure([peer, "-c", WARM.format(*HTA), folder]).stdout.split()[-1]),
        float(measure([sys.executable, "-c", WARM.format(*OURS), folder]).stdout),
        measure([peer, "-c", WHOLE.format(*HTA), folder]).cpu_s,
        measure([*HTA_REPLAY, "analyze", folder, "--no-replay"]).cpu_s,
        measure([*HTA_REPLAY, "analyze", folder]).cpu_s,
    ]


def compare(case: str, peer: Path, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch) / "trace.json"
        with (
            gzip.open(next(shared(f"traces/{case}").glob("*.gz"))) as packed,
            plain.open("wb") as out,
        ):
            shutil.copyfileobj(packed, out)
        times = [one_round(peer, plain.parent) for _ in range(rounds)]
        megabytes = plain.stat().st_size / 1e6
    hta_warm, warm, hta_whole, whole, with_replay = map(median, zip(*times, strict=True))
    return [
        f"`{Path(case).name}`, {megabytes:.0f} MB",
        f"{hta_warm:.2f} s",
        f"{warm:.2f} s (**{hta_warm / warm:.1f}x**)",
        f"{hta_whole:.2f} s",
        f"{whole:.2f} s (**{hta_whole / whole:.1f}x**)",
        f"{with_replay:.2f} s (**{hta_whole / with_replay:.1f}x**)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hta-env", type=Path, default=ROOT / ".venv-hta", help="made if absent")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peer = hta_python(options.hta_env)
    measure([*HTA_REPLAY, "analyze", ROOT / "sample_traces/synthetic_ddp"])  # fills numba's cache
    print_table(
        ["trace", "HTA, warm", "ours, warm", "HTA, whole", "`--no-replay`", "with replay"],
        (compare(case, peer, options.rounds) for case in CASES),
    )


if __name__ == "__main__":
    main()
