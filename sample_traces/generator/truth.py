"""What really happened in a simulated job, over the part of it that was recorded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from .cuda import Process
from .nccl import Group
from .timeline import DEVICE_WORK, Event


@dataclass(frozen=True)
class RankTruth:
    steps_us: dict[int, float]  # by step number
    span_us: float
    compute_us: float
    comm_us: float
    exposed_comm_us: float
    memory_us: float


@dataclass(frozen=True)
class CollectiveTruth:
    end_us: float  # since the job began, on the true clock
    operation: str  # a send and its receive are one "send"
    group: str
    ranks: tuple[int, ...]  # of a send: source, then destination
    size_bytes: int
    transfer_us: float
    waiting_us: dict[int, float]  # by rank, for those whose trace holds the kernel


@dataclass(frozen=True)
class Truth:
    ranks: list[RankTruth]
    collectives: list[CollectiveTruth]  # in the order of their ends

    @property
    def span_us(self) -> float:
        """The longest rank's."""
        return max(rank.span_us for rank in self.ranks)

    @property
    def step_us(self) -> float:
        """The median over all steps of all ranks."""
        return median(us for rank in self.ranks for us in rank.steps_us.values())


def measure(processes: Sequence[Process], groups: Iterable[Group]) -> Truth:
    recorded = {event for process in processes for event in process.recorded()}
    communication: set[Event] = set()
    collectives = []
    for group in groups:
        for meeting in group.rendezvous.values():
            communication.update(meeting.kernels.values())
            end_ns, transfer_ns = meeting.end.ns, meeting.end.delay_ns
            waiting_us = {
                rank: (end_ns - transfer_ns - kernel.start.ns) / 1000
                for rank, kernel in meeting.kernels.items()
                if kernel in recorded
            }
            if waiting_us:
                what = (meeting.operation, group.name, meeting.ranks, meeting.size_bytes)
                collectives += [
                    CollectiveTruth(end_ns / 1000, *what, transfer_ns / 1000, waiting_us)
                ]
    ranks = [_measure_rank(process.recorded(), communication) for process in processes]
    return Truth(ranks, sorted(collectives, key=lambda collective: collective.end_us))


def _measure_rank(events: list[Event], communication: set[Event]) -> RankTruth:
    steps = [event for event in events if event.name.startswith("ProfilerStep#")]
    work = [event for event in events if event.category in DEVICE_WORK]
    kernels = [event for event in work if event.category == "kernel"]
    compute_ns = _covered_ns(kernel for kernel in kernels if kernel not in communication)
    span_ns = max(e.end.ns for e in work) - min(e.start.ns for e in work) if work else 0
    return RankTruth(
        steps_us={int(s.name.partition("#")[2]): (s.end.ns - s.start.ns) / 1000 for s in steps},
        span_us=span_ns / 1000,
        compute_us=compute_ns / 1000,
        comm_us=_covered_ns(kernel for kernel in kernels if kernel in communication) / 1000,
        exposed_comm_us=(_covered_ns(kernels) - compute_ns) / 1000,
        memory_us=(_covered_ns(work) - _covered_ns(kernels)) / 1000,
    )


def _covered_ns(events: Iterable[Event]) -> int:
    total = reached = 0
    for start, end in sorted((event.start.ns, event.end.ns) for event in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
