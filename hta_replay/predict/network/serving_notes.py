"""What a replay assumes of a placement and of a server's traffic, and what nothing backs."""

from collections.abc import Iterator

import numpy as np

from hta_replay.collectives.experts import PER_EXPERT
from hta_replay.predict.job import Job
from hta_replay.predict.network.exchanges import (
    avoids_nvlink,
    head_start_ns,
    model_ns,
    sized_by_model,
)
from hta_replay.predict.network.target import Target
from hta_replay.predict.network.transfers import Transfers
from hta_replay.trace.notices import count_of

# DeepEP's tables are from nodes of 8 GPUs on InfiniBand.
_MEASURED_DOMAIN, _MEASURED_RANKS = 8, 256
_FAR_SLOWER = 2.5


def about_placement(target: Target) -> Iterator[str]:
    if not (placement := target.placement):
        return
    hardware, worker = target.fabric.hardware, placement.worker
    slots = placement.slots(hardware.gpus_per_host, hardware.gpus_per_domain)[placement.chosen]
    nodes, domains = (len(np.unique(each)) for each in (slots.node, slots.domain))
    yield (
        f"The {count_of(worker.gpus, 'rank')} lie on {count_of(nodes, 'node')} in "
        f"{count_of(domains, 'NVLink domain')} of {target.fabric.name}, and each does the work "
        "that it did. Links reach the same share of their speed as when recorded, and carry "
        "nothing of other workers, such as KV caches."
    )
    if placement.launch == "per-gpu":
        yield "A per-GPU launch gives each rank the same GPU and links, so it changes no time here."


def about_serving(job: Job, target: Target, transfers: Transfers) -> Iterator[str]:
    yield from job.run.sizing.stated
    if avoids_nvlink(job.calibration.batches):
        yield (
            "The exchanges took as long as if all their tokens went through the NICs, as in DeepEP "
            "without NVLink. "
            + (
                "So they do in the prediction; --expert-nvlink changes that."
                if avoids_nvlink(target.batches)
                else "In the prediction they use NVLink, which is part of the change."
            )
        )
    calls = job.run.calls
    if halves := calls["collective"][calls["after_send_ns"] > 0].nunique() * bool(
        job.run.sizing.stated
    ):
        yield (
            f"{count_of(halves, 'exchange')} with a send and a receive kernel: tokens travel from "
            "the first on, and only the second changes in length."
        )
    if replaced := int(np.count_nonzero(transfers.replaced)):
        yield (
            f"{count_of(replaced, 'all-reduce')} by the engine's own kernel would leave NVLink, "
            "and so run in NCCL, with its latency."
        )
    if target.resize and not job.run.sizing.exchanges.empty:
        yield (
            "Each rank would hold another number of experts, yet their kernels keep their time and "
            "imbalance. In decode that time follows the weights read: change it with --scale."
        )
    if target.prices is not job.calibration.prices and (unbacked := _unbacked(target)):
        yield f"No measurement backs the time of expert exchanges {' or '.join(unbacked)}."


def size_cautions(job: Job) -> Iterator[str]:
    prices, service = job.calibration.prices, job.calibration.service
    if (own := sized_by_model(job.run, prices)).any():
        took = service.alone_ns - head_start_ns(job.run)
        ratio = np.quantile(took[own] / model_ns(prices)[own], 0.1)
        if ratio > _FAR_SLOWER:
            yield (
                f"Transfers took {ratio:.1f} times as long as their sizes need on "
                f"{job.calibration.fabric.name}. Check --tokens, --hidden, --top-k and "
                "--recorded-on: if one is wrong, so is the prediction."
            )


def _unbacked(target: Target) -> list[str]:
    hardware = target.fabric.hardware
    found: dict[str, None] = {}
    for batch in target.batches:
        if not batch.exchange:
            continue
        domain = target.gpus[batch.ranks] // max(hardware.gpus_per_domain, hardware.gpus_per_host)
        members = np.unique(domain, return_counts=True)[1]
        nvlink = batch.exchange.nvlink and members.max() > 1
        network = len(members) > 1 or not batch.exchange.nvlink
        hopper = hardware.gpu.upper().startswith("H")
        cases = {
            f"in an NVLink domain of over {_MEASURED_DOMAIN} GPUs": (
                nvlink and members.max() > _MEASURED_DOMAIN
            ),
            f"by low-latency kernels over the links of {hardware.gpu or 'these GPUs'}": (
                nvlink and batch.exchange.backend == PER_EXPERT and not hopper
            ),
            "on a network other than 400 Gb/s InfiniBand": (
                network and (hardware.network, hardware.nic_gbit) != ("ib", 400)
            ),
            f"among over {_MEASURED_RANKS} ranks": len(batch.ranks) > _MEASURED_RANKS,
        }
        found |= {text: None for text, holds in cases.items() if holds}
    return list(found)
