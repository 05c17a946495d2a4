"""The agenda's distant events. `heapq` needs a list, which can't outlast a compiled call."""

from hta_replay.compiled import inlined
from hta_replay.engine.packet.state import NEVER, Distant, Globals
from hta_replay.engine.packet.tables import Table, called


@called
def push(run: Globals, heap: Table[Distant], event: int, time_ns: int) -> None:
    place = run.distant_count
    while place and heap[(place - 1) >> 1].time_ns > time_ns:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    entry = heap[place]
    entry.time_ns, entry.order, entry.event = time_ns, run.distant_order, event
    run.distant_count += 1
    run.distant_order += 1
    run.next_distant_ns = heap[0].time_ns


@called
def drop_first(run: Globals, heap: Table[Distant]) -> None:
    run.distant_count -= 1
    count = run.distant_count
    place, child = 0, 1
    while child < count:
        if child + 1 < count and _is_before(heap[child + 1], heap[child]):
            child += 1
        if _is_before(heap[count], heap[child]):
            break
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    heap[place] = heap[count]
    run.next_distant_ns = heap[0].time_ns if count else NEVER


@inlined
def _is_before(one: Distant, other: Distant) -> bool:
    return one.time_ns < other.time_ns or (one.time_ns == other.time_ns and one.order < other.order)
