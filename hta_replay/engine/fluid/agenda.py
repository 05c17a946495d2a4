"""Each flow's next event, by time and then by flow: a four-way heap that knows where a flow is."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Ints, Records, records
from hta_replay.compiled import inlined

NEVER_NS = 2**63 - 1

_ABSENT = -1
_WAYS = 4


class Agenda(NamedTuple):
    heap: Records
    place: Ints  # by flow
    size: Ints  # one number


def empty_agenda(flows: int) -> Agenda:
    heap = records(flows, time_ns=np.int64, flow=np.int64)
    return Agenda(heap, np.full(flows, _ABSENT, dtype=np.int64), np.zeros(1, dtype=np.int64))


@inlined
def next_time_ns(agenda: Agenda) -> int:
    return int(agenda.heap[0].time_ns) if agenda.size[0] else NEVER_NS


@inlined
def call_by(agenda: Agenda, flow: int, time_ns: int) -> None:
    """Enter the flow, or bring its entry forward."""
    place = agenda.place[flow]
    if place == _ABSENT:
        place = agenda.size[0]
        agenda.size[0] += 1
    while place:
        above = (place - 1) // _WAYS
        parent = agenda.heap[above]
        if (parent.time_ns, parent.flow) < (time_ns, flow):
            break
        _put(agenda, place, parent.time_ns, parent.flow)
        place = above
    _put(agenda, place, time_ns, flow)


@inlined
def take_next(agenda: Agenda) -> int:
    heap, taken = agenda.heap, int(agenda.heap[0].flow)
    agenda.size[0] -= 1
    size, place = agenda.size[0], 0
    time_ns, flow = heap[size].time_ns, heap[size].flow
    while place * _WAYS + 1 < size:
        least = place * _WAYS + 1
        for other in range(least + 1, min(least + _WAYS, size)):
            if (heap[other].time_ns, heap[other].flow) < (heap[least].time_ns, heap[least].flow):
                least = other
        if (time_ns, flow) < (heap[least].time_ns, heap[least].flow):
            break
        _put(agenda, place, heap[least].time_ns, heap[least].flow)
        place = least
    _put(agenda, place, time_ns, flow)
    agenda.place[taken] = _ABSENT
    return taken


@inlined
def _put(agenda: Agenda, place: int, time_ns: int, flow: int) -> None:
    agenda.heap[place].time_ns, agenda.heap[place].flow = time_ns, flow
    agenda.place[flow] = place
