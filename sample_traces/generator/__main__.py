"""Rewrites the bundled synthetic samples."""

from pathlib import Path

from .ddp import DdpJob
from .serving import ServingJob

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
SERVER = ServingJob(ranks=8, expert_load={2: 1.4})
SERVER_FOLDER = SAMPLE_FOLDER.with_name("synthetic_vllm")

if __name__ == "__main__":
    SAMPLE.write(SAMPLE_FOLDER)
    SERVER.write(SERVER_FOLDER)
