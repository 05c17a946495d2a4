"""What is wrong with a launch. Each problem is text that ends in its fix."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.fabric.placement import Slots, Worker
from hta_replay.fabric.presets import PRESETS
from hta_replay.serving.deployment import Deployment

_MOST_WORKERS_NAMED = 12
_LARGEST_DOMAIN = max(preset.gpus_per_domain for preset in PRESETS.values())


def find_problems(deployment: Deployment) -> list[str]:
    """A problem that several workers of a role have is told once."""
    numbers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for worker, slots in zip(deployment.placement.workers, deployment.slots, strict=True):
        for check in _undivided, _overlapping, _outside_domain:
            for problem in check(deployment, worker, slots):
                numbers[worker.role, problem].append(worker.number)
    return [
        *deployment.problems,
        *(_told(deployment, role, its, problem) for (role, problem), its in numbers.items()),
    ]


def _told(deployment: Deployment, role: str, numbers: list[int], problem: str) -> str:
    workers = deployment.placement.workers
    if len(workers) == 1:
        return problem
    if len(numbers) == sum(worker.role == role for worker in workers):
        return f"{role}: {problem}"
    named = ", ".join(map(str, numbers[:_MOST_WORKERS_NAMED]))
    if more := len(numbers[_MOST_WORKERS_NAMED:]):
        named += f" and {more:,} more"
    return f"{role} worker{'s' * (len(numbers) > 1)} {named}: {problem}"


def _undivided(deployment: Deployment, worker: Worker, slots: Slots) -> Iterator[str]:
    per_node, replica = deployment.gpus_per_node, worker.replica_gpus
    if worker.gpus <= per_node:
        return
    size = "tensor-parallel-size" if replica == worker.tp else "the product of the other sizes"
    if max(replica, per_node) % min(replica, per_node):
        fits = [n for n in range(1, per_node + 1) if per_node % n == 0]
        yield (
            f"The {replica} GPUs of a data-parallel rank and the {per_node} of a node do not "
            f"divide, so some GPUs stay idle. Fix: make {size} one of "
            f"{', '.join(map(str, fits))} or a multiple of {per_node}."
        )
    elif worker.gpus % per_node:
        local = per_node // replica
        fewer = worker.dp // local * local
        yield (
            f"data-parallel-size {worker.dp} does not divide into nodes of {local} ranks: the last "
            f"node has {worker.dp - fewer}. Fix: make it {fewer} or {fewer + local}."
        )
    if replica > per_node and worker.dp > 1 and deployment.placement.launch == "per-gpu":
        yield (
            f"A data-parallel rank of {replica} GPUs spans nodes, so it can't be one process. "
            f"Fix: {_per_node(deployment)}."
        )


def _overlapping(deployment: Deployment, worker: Worker, slots: Slots) -> Iterator[str]:
    """PyTorch's symmetric memory tells ranks apart by host name and device ordinal."""
    if len(np.unique(slots.node * deployment.gpus_per_node + slots.ordinal)) < worker.gpus:
        seen = "cuda:0" + f" to cuda:{slots.ordinal.max()}" * bool(slots.ordinal.max())
        yield (
            f"With masked devices every process of a node sees only {seen}, so the rendezvous of "
            "symmetric memory fails on overlapping devices. Its all-reduce and MegaMoE are lost; "
            f"NCCL keeps NVLink. Fix: {_per_node(deployment)}, or leave CUDA_VISIBLE_DEVICES "
            "unset and pass --device-ids."
        )


def _per_node(deployment: Deployment) -> str:
    key = deployment.launch_key
    return f"launch one process per node ({f'{key}: per_node' if key else '--launch per-node'})"


def _outside_domain(deployment: Deployment, worker: Worker, slots: Slots) -> Iterator[str]:
    engine = deployment.engines[worker.role]
    if deployment.fabric is None:
        if engine.expert_parallel and (gpus := worker.gpus // worker.pp) > _LARGEST_DOMAIN:
            yield (
                f"The expert group of {gpus} GPUs leaves its NVLink domain, even on an NVL72. "
                f"Fix: use workers of at most {_LARGEST_DOMAIN} GPUs, or an all2all-backend made "
                "for RDMA, such as DeepEP's."
            )
        return
    by_stage = slots.domain.reshape(worker.dp, worker.pp, worker.cp * worker.tp).swapaxes(0, 1)
    groups = {"tensor-parallel": slots.domain.reshape(-1, worker.tp)}
    if engine.expert_parallel:
        groups = {"expert": by_stage.reshape(worker.pp, -1), **groups}
    for name, domains in groups.items():
        if (spanned := _most_distinct(domains)) == 1:
            continue
        effect = "part of its traffic crosses the network"
        backend = engine.all2all_backend if name == "expert" else None
        if backend and "nvlink" in backend:
            effect = f"all2all-backend {backend} can't run"
        yield (
            f"The {name} group of {domains.shape[1]} GPUs leaves its NVLink domain: it spans "
            f"{spanned} domains, so {effect}, and symmetric memory is lost. "
            f"Fix: {_into_one_domain(deployment, slots, backend)}."
        )
        if domains.shape[1] == worker.tp:  # both are the same GPUs
            return


def _most_distinct(ascending_rows: Ints) -> int:
    return int(np.count_nonzero(np.diff(ascending_rows), axis=1).max()) + 1


def _into_one_domain(deployment: Deployment, slots: Slots, backend: str | None) -> str:
    """`backend` is None for a group that has no all-to-all."""
    nodes, room = len(np.unique(slots.node)), deployment.nodes_per_domain
    if nodes <= room:
        return (
            f"keep each worker's {nodes} nodes in one domain, which holds {room // nodes} such "
            f"worker{'s' * (room // nodes > 1)} (with Slurm, allocate in segments of {nodes} nodes)"
        )
    fix = f"use workers of at most {room * deployment.gpus_per_node} GPUs, or larger domains"
    if backend is None:
        return fix
    if backend.startswith("deepep"):
        return f"{fix}; or accept it, as {backend} is made for RDMA"
    return f"{fix}, or an all2all-backend made for RDMA, such as DeepEP's"
