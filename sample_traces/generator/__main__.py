"""Rewrites the bundled synthetic sample."""

from pathlib import Path

from .ddp import DdpJob

SAMPLE = DdpJob(
    ranks=4,
    steps=4,
    layers=12,
    bucket_copy_us=150,
    bus_gb_per_s=180,
    slowdown={2: 1.06},
    jitter=0.02,
)
SAMPLE_FOLDER = Path(__file__).parents[1] / "synthetic_ddp"

if __name__ == "__main__":
    SAMPLE.write(SAMPLE_FOLDER)
