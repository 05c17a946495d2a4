"""The processes that start a deployment, and the flags and ports of each."""

from collections.abc import Iterator
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from hta_replay.errors import InputError
from hta_replay.fabric.placement import Slots, Worker
from hta_replay.serving.deployment import Deployment

# Both as in srt-slurm.
_FIRST_KV_EVENTS_PORT = 5200
_FIRST_RPC_PORT = 8400
_LAST_PORT = 65_535

LoadBalancing = Literal["internal", "hybrid", "external"]
_Flags = dict[str, int | str | bool]  # True stands alone, and False is left out


class Process(NamedTuple):
    """One launch command. vLLM forks a worker process for each of its GPUs."""

    role: str
    worker: int
    node: int  # counted over the nodes of the job
    domain: int | None
    ranks: list[int]  # data-parallel ones
    gpu_ranks: list[int]  # as torch.distributed counts them within the worker
    devices: list[int]  # that it uses
    visible_devices: list[int]
    lb_mode: LoadBalancing
    flags: list[str]
    kv_events_ports: list[int]  # by entry of `ranks`
    kv_events_endpoint: str  # vLLM adds each rank's number to this port


def plan_processes(deployment: Deployment) -> list[Process]:
    nodes = np.unique(np.concatenate([slots.node for slots in deployment.slots]))
    rpc_ports = list(_rpc_ports(deployment))
    kv_ports = _PortBlocks(set(rpc_ports))
    processes = []
    for worker, slots, rpc_port in zip(
        deployment.placement.workers, deployment.slots, rpc_ports, strict=True
    ):
        slots = slots._replace(node=np.searchsorted(nodes, slots.node))
        for gpu_ranks in np.split(
            np.arange(worker.gpus), np.flatnonzero(np.diff(slots.process)) + 1
        ):
            own = Slots(*(column[gpu_ranks] for column in slots))
            ranks, devices = np.unique(own.dp_rank).tolist(), own.device.tolist()
            flags = _sizes(deployment, worker) | _joining(deployment, worker, slots, own, rpc_port)
            visible = list(range(deployment.gpus_per_node))
            if deployment.placement.masked:
                visible = devices
            elif devices != visible:
                flags["device-ids"] = ",".join(map(str, devices))
            ports = kv_ports.take(len(ranks))
            processes.append(
                Process(
                    role=worker.role,
                    worker=worker.number,
                    node=int(own.node[0]),
                    domain=int(own.domain[0]) if deployment.fabric else None,
                    ranks=ranks,
                    gpu_ranks=gpu_ranks.tolist(),
                    devices=devices,
                    visible_devices=visible,
                    lb_mode=_lb_mode(flags),
                    flags=list(_spelled(flags)),
                    kv_events_ports=ports,
                    kv_events_endpoint=f"tcp://*:{ports[0] - ranks[0]}",
                )
            )
    return processes


def _sizes(deployment: Deployment, worker: Worker) -> _Flags:
    sizes = {
        "data-parallel-size": worker.dp,
        "tensor-parallel-size": worker.tp,
        "pipeline-parallel-size": worker.pp,
        "prefill-context-parallel-size": worker.cp,
    }
    flags: _Flags = {name: size for name, size in sizes.items() if size > 1}
    return flags | {"enable-expert-parallel": deployment.engines[worker.role].expert_parallel}


def _joining(
    deployment: Deployment, worker: Worker, slots: Slots, own: Slots, rpc_port: int
) -> _Flags:
    """The flags by which a process finds its place among the others of its worker."""
    leader, nodes = f"node{slots.node[0]}", int(slots.node[-1] - slots.node[0]) + 1
    meeting: _Flags = {}
    if worker.dp > 1 and not deployment.one_server:
        meeting = {"data-parallel-address": leader, "data-parallel-rpc-port": rpc_port}
    if not meeting or worker.replica_gpus > deployment.gpus_per_node:
        if nodes == 1:
            return {}
        node_rank = int(own.node[0] - slots.node[0])
        across: _Flags = {"master-addr": leader, "nnodes": nodes, "node-rank": node_rank}
        return across | meeting | {"headless": node_rank > 0}
    first, last = int(own.dp_rank[0]), int(own.dp_rank[-1])
    if deployment.placement.launch == "per-gpu":
        return {"data-parallel-rank": first, **meeting}
    return {
        # Always stated: older vLLM infers it from the start rank, but not from one of 0.
        "data-parallel-hybrid-lb": True,
        "data-parallel-size-local": last - first + 1,
        "data-parallel-start-rank": first,
        **meeting,
    }


def _lb_mode(flags: _Flags) -> LoadBalancing:
    """What vLLM makes of the flags, which is not always what they ask for."""
    local = flags.get("data-parallel-size-local")
    if "data-parallel-rank" in flags or local == 1:
        return "external"
    return "internal" if local in (None, flags.get("data-parallel-size")) else "hybrid"


def _spelled(flags: _Flags) -> Iterator[str]:
    for name, value in flags.items():
        if value is not False:
            yield f"--{name}"
        if not isinstance(value, bool):
            yield str(value)


def _rpc_ports(deployment: Deployment) -> Iterator[int]:
    """By worker. Those whose first ranks share a node need a port each."""
    taken: set[tuple[int, int]] = set()
    for worker, slots in zip(deployment.placement.workers, deployment.slots, strict=True):
        node, first = int(slots.node[0]), deployment.engines[worker.role].rpc_port
        port = next(port for port in count(first or _FIRST_RPC_PORT) if (node, port) not in taken)
        taken.add((node, port))
        yield _checked(port)


class _PortBlocks:
    """Runs of ports that no other process of the job has, on any node."""

    def __init__(self, avoided: set[int]) -> None:
        self._next, self._avoided = _FIRST_KV_EVENTS_PORT, avoided

    def take(self, size: int) -> list[int]:
        while not self._avoided.isdisjoint(block := range(self._next, self._next + size)):
            self._next += 1
        self._next = _checked(block[-1]) + 1
        return list(block)


def _checked(port: int) -> int:
    if port > _LAST_PORT:
        raise InputError(f"The launch needs ports past {_LAST_PORT:,}. Describe fewer workers.")
    return port
