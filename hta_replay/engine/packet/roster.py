"""A NIC's list of senders, and whose turn it is.

ns-3 removes finished senders only when its scan passes one, and does not always correct its place
in the list. Both decide who sends next, so both are kept.
"""

from hta_replay.compiled import inlined
from hta_replay.engine.packet import dcqcn
from hta_replay.engine.packet.sender import ready_ns
from hta_replay.engine.packet.state import LONG_AGO, NEVER, Globals, Network, Port, Sender, Slot
from hta_replay.engine.packet.tables import Table, called, unsigned

NOBODY = -1
_SLOTS_PER_WORK = 16  # scanning them takes about as long as an event
SLOTS_PER_FLOW = 4  # a list moves to twice the room when it is full, and the old room is lost


@called
def enlist(run: Globals, slots: Table[Slot], senders: Table[Sender], port: Port, flow: int) -> None:
    if port.listed == port.slots:
        for place in range(port.listed):
            _move(slots, senders, port.first_slot + place, run.slots_taken + place)
        port.first_slot, port.slots = run.slots_taken, max(1, 2 * port.slots)
        run.slots_taken += port.slots
    slot = port.first_slot + port.listed
    slots[slot].flow, slots[slot].check_ns, senders[flow].slot = flow, LONG_AGO, slot
    port.listed += 1


@inlined
def next_sender(net: Network, port: Port) -> int:
    """The flow that sends now, or `NOBODY`."""
    count = port.listed
    after = port.last_served + 1
    place = after if after < count else after % count
    chosen, first_finished = NOBODY, count
    for _ in range(count):
        slot = net.slots[unsigned(port.first_slot + place)]
        if slot.check_ns <= net.globals[0].now:
            sender = net.senders[slot.flow]
            if sender.acknowledged == sender.size:
                first_finished = min(first_finished, place)
            elif not port.paused and _is_ready(net.globals[0], sender, slot):
                chosen = place
                break
        place = place + 1 if place + 1 < count else 0
    if chosen == NOBODY:
        net.globals[0].work_left -= count // _SLOTS_PER_WORK
    if first_finished < count:
        chosen = _remove_finished(net.slots, net.senders, port, first_finished, chosen)
    if chosen == NOBODY:
        return NOBODY
    port.last_served = chosen
    return net.slots[unsigned(port.first_slot + chosen)].flow


@inlined
def wake_up_ns(net: Network, port: Port) -> int:
    """When the first sender's pacing ends; `NEVER` if that of any, even a blocked one, is over."""
    now, earliest_ns = net.globals[0].now, NEVER
    for place in range(port.listed):
        sender = net.senders[net.slots[unsigned(port.first_slot + place)].flow]
        if sender.cap_due_ns > now:  # it has an event of its own
            continue
        if sender.next_send_ns <= now:
            return NEVER
        earliest_ns = min(earliest_ns, sender.next_send_ns)
    return earliest_ns


@inlined
def _is_ready(run: Globals, sender: Sender, slot: Slot) -> bool:
    if sender.timer_ns <= run.now:
        dcqcn.catch_up(run, sender)
    slot.check_ns = ready_ns(sender)
    return slot.check_ns <= run.now


@called
def _remove_finished(
    slots: Table[Slot], senders: Table[Sender], port: Port, first: int, chosen: int
) -> int:
    """Those from the place `first` on. Returns the new place of `chosen`."""
    kept = first
    for place in range(first, port.listed):
        sender = senders[slots[port.first_slot + place].flow]
        if sender.acknowledged < sender.size:
            _move(slots, senders, port.first_slot + place, port.first_slot + kept)
            chosen = kept if place == chosen else chosen
            kept += 1
    port.listed = kept
    return chosen


@inlined
def _move(slots: Table[Slot], senders: Table[Sender], old: int, new: int) -> None:
    slots[new] = slots[old]
    senders[slots[new].flow].slot = new
