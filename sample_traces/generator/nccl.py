"""Process groups: the host calls that PyTorch makes for a collective, and its rendezvous."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from .cuda import COMPUTE_STREAM, CudaEvent, Thread
from .timeline import Event, Moment

_FLOAT_BYTES = 4


class _Names(NamedTuple):
    operator: str
    collective: str
    annotation: str
    kernel: str


_NAMES = {
    "all_reduce": _Names("allreduce_", "allreduce", "all_reduce", "AllReduce_Sum_f32_RING_LL"),
    "all_gather": _Names(
        "_allgather_base_", "_allgather_base", "_all_gather_base", "AllGather_RING_LL"
    ),
    "reduce_scatter": _Names(
        "_reduce_scatter_base_",
        "_reduce_scatter_base",
        "_reduce_scatter_base",
        "ReduceScatter_Sum_f32_RING_LL",
    ),
    "broadcast": _Names("broadcast_", "broadcast", "broadcast", "Broadcast_RING_LL"),
    "all_to_all": _Names("alltoall_base_", "all_to_allv", "all_to_all", "SendRecv"),
    "send": _Names("send", "send", "send {me}->{peer}", "SendRecv"),
    "recv": _Names("recv_", "recv", "recv {me}<-{peer}", "SendRecv"),
}
# How often the buffer goes round, less a rank's own share. The others send it whole, once.
_RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


@dataclass
class Rendezvous:
    """One collective, or one send with its receive."""

    operation: str
    size_bytes: int
    ranks: tuple[int, ...]
    end: Moment  # the transfer time after the start of the last kernel
    kernels: dict[int, Event] = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    done: CudaEvent

    def wait(self, thread: Thread, stream: int = COMPUTE_STREAM, recorded: bool = True) -> None:
        """Holds back `stream`. A wait through a future leaves no `wait` record, only the call."""
        if not recorded:
            return thread.wait_event(self.done, stream)
        with thread.operator("record_param_comms") as record:
            record.collective_args = _size_args("wait", 0, 0, "Byte", group_size=1)
            thread.wait_event(self.done, stream)


@dataclass
class Group:
    name: str
    ranks: tuple[int, ...]
    bus_gb_per_s: float
    latency_us: float
    free_streams: Iterator[int]
    rendezvous: dict[tuple[tuple[int, ...], int], Rendezvous] = field(default_factory=dict)
    _streams: dict[frozenset[int] | None, int] = field(default_factory=dict)
    _calls: Counter[tuple[tuple[int, ...], int]] = field(default_factory=Counter)

    @property
    def description(self) -> str:
        return "default_pg" if self.name == "0" else "undefined"

    def call(
        self,
        thread: Thread,
        operation: str,
        size_bytes: int,
        peer: int | None = None,
        asynchronous: bool = True,
    ) -> Work:
        """Launches this rank's part, on the group's own stream or else on the compute stream.

        `size_bytes` is the full buffer, as nccl-tests counts it. `peer` is a global rank: the other
        end of a send or recv, or the root of a broadcast (by default the group's first).
        """
        names = _NAMES[operation]
        peer = self.ranks[0] if peer is None else peer
        pair = {"send": (thread.rank, peer), "recv": (peer, thread.rank)}.get(operation, ())
        label = names.annotation.format(
            me=self.ranks.index(thread.rank), peer=self.ranks.index(peer)
        )
        # PyTorch gives each pair that sends a communicator and a stream of its own.
        if (communicator := frozenset(pair) or None) not in self._streams:
            self._streams[communicator] = next(self.free_streams)
        stream = self._streams[communicator] if asynchronous else COMPUTE_STREAM
        # NCCL orders a communicator's kernels through a stream that runs nothing itself.
        ordering_stream = self._streams[communicator] + 1
        with (
            thread.operator(f"c10d::{names.operator}"),
            thread.operator("record_param_comms") as record,
        ):
            record.collective_args = self._args(thread.rank, operation, size_bytes, peer)
            if asynchronous:
                thread.wait_event(thread.record(COMPUTE_STREAM), stream)
            with thread.annotation(f"nccl:{label}") as annotation:
                elements = record.collective_args["In msg nelems"]
                annotation.shape_args = {"Input type": ["float"], "Input Dims": [[elements]]}
                thread.wait_event(thread.record(ordering_stream), stream)
                name = f"ncclDevKernel_{names.kernel}(ncclDevKernelArgsStorage<4096ul>)"
                kernel = thread.launch(name, 0, stream, api="cudaLaunchKernelExC")
                self._join(thread.rank, kernel, "send" if pair else operation, size_bytes, pair)
                thread.wait_event(thread.record(stream), ordering_stream)
                thread.record(stream)
                return Work(thread.record(stream))

    def _join(
        self, rank: int, kernel: Event, operation: str, size_bytes: int, pair: tuple[int, ...]
    ) -> None:
        key = (pair, self._calls[pair, rank])
        self._calls[pair, rank] += 1
        if key not in self.rendezvous:
            end = Moment(delay_us=self._transfer_us(operation, size_bytes))
            self.rendezvous[key] = Rendezvous(operation, size_bytes, pair or self.ranks, end)
        meeting = self.rendezvous[key]
        if (meeting.operation, meeting.size_bytes) != (operation, size_bytes):
            raise ValueError(f"rank {rank} disagrees on call {key[1]} of group {self.name}")
        meeting.kernels[rank] = kernel
        meeting.end.causes.append(kernel.start)
        kernel.end.causes.append(meeting.end)

    def _transfer_us(self, operation: str, size_bytes: int) -> float:
        passes, n = _RING_PASSES.get(operation), len(self.ranks)
        edge_bytes = size_bytes * passes * (n - 1) / n if passes else size_bytes
        return self.latency_us + edge_bytes / self.bus_gb_per_s / 1000

    def _args(self, rank: int, operation: str, size_bytes: int, peer: int) -> dict[str, Any]:
        whole, n = size_bytes // _FLOAT_BYTES, len(self.ranks)
        elements_in = whole // n if operation == "all_gather" else whole
        elements_out = whole // n if operation == "reduce_scatter" else whole
        args = _size_args(_NAMES[operation].collective, elements_in, elements_out, "Float", n)
        args["Process Group Name"] = self.name
        args["Process Group Description"] = self.description
        if len({b - a for a, b in pairwise(self.ranks)}) <= 1:
            args["Process Group Ranks"] = str(list(self.ranks))
        args["Rank"] = self.ranks.index(rank if operation in _RING_PASSES else peer)
        if operation in ("send", "recv"):
            args["Dst Rank" if operation == "send" else "Src Rank"] = peer
        return args


def _size_args(
    name: str, elements_in: int, elements_out: int, dtype: str, group_size: int
) -> dict[str, Any]:
    return {
        "Collective name": name,
        "In msg nelems": elements_in,
        "Out msg nelems": elements_out,
        "dtype": dtype,
        "Group size": group_size,
        "In split size": "[]",
        "Out split size": "[]",
        "Process Group Ranks": "[]",
    }
