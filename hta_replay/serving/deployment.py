"""`Deployment`: vLLM workers on a cluster, from a recipe or from a few sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hta_replay.fabric.placement import Launch, Placement, Slots
from hta_replay.fabric.resolve import open_fabric


class Engine(NamedTuple):
    """The settings of one role's workers that bear on their launch, besides their sizes."""

    expert_parallel: bool = False
    all2all_backend: str = ""
    rpc_port: int | None = None


@dataclass(frozen=True)
class Deployment:
    name: str
    placement: Placement
    engines: Mapping[str, Engine]  # by role
    fabric: str | None = None  # None where nothing says how far NVLink reaches
    one_server: bool = False  # plain `vllm serve`, with an API server on the first node only
    launch_key: str = ""  # the recipe's, where it decides the launch
    problems: tuple[str, ...] = ()  # that only the recipe shows
    warnings: tuple[str, ...] = ()

    @cached_property
    def _machines(self) -> tuple[int, int]:
        """The GPUs of a host and of an NVLink domain."""
        if self.fabric is None:
            return (self.placement.gpus_per_node or 1,) * 2
        hardware = open_fabric(self.fabric).hardware
        return hardware.gpus_per_host, hardware.gpus_per_domain

    @property
    def gpus_per_node(self) -> int:
        return self.placement.gpus_per_node or self._machines[0]

    @property
    def nodes_per_domain(self) -> int:
        return max(self._machines[1] // self._machines[0], 1)

    @cached_property
    def slots(self) -> list[Slots]:
        return self.placement.slots(*self._machines)

    def launched(self, launch: Launch) -> "Deployment":
        """As `--launch` means it: per GPU, the devices are masked."""
        placement = replace(self.placement, launch=launch, masked=launch == "per-gpu")
        return replace(self, placement=placement, one_server=False, launch_key="")


def one_worker(placement: Placement, fabric: str | None = None) -> Deployment:
    """Data parallelism is taken to come with expert parallelism."""
    worker = placement.worker
    return Deployment("", placement, {worker.role: Engine(worker.dp > 1)}, fabric)
