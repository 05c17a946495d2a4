"""The two ends of a flow: cutting it into packets, answering them, and hearing the answers."""

from hta_replay.compiled import inlined
from hta_replay.engine.packet import dcqcn, hpcc
from hta_replay.engine.packet.agenda import discard, new_event, schedule
from hta_replay.engine.packet.link import wire_ns
from hta_replay.engine.packet.roster import NOBODY, enlist, next_sender, wake_up_ns
from hta_replay.engine.packet.sender import next_payload, wait_for_cap
from hta_replay.engine.packet.state import (
    ACK,
    CAP_ALLOWS,
    DATA,
    LONG_AGO,
    NEVER,
    NO_EVENT,
    WAKE_UP,
    Event,
    Network,
    Sender,
)
from hta_replay.engine.packet.tables import called, unsigned


@inlined
def start(net: Network, flow: int) -> None:
    run, sender = net.globals[0], net.senders[flow]
    port = net.ports[sender.link]
    sender.rate = sender.target_rate = sender.nic_rate = port.rate
    enlist(run, net.slots, net.senders, port, flow)
    if sender.cap_ns_per_byte:
        sender.cap_due_ns = run.now
        _hold_to_cap(net, sender)


@inlined
def next_data(net: Network, link: int) -> int:
    """A packet of the sender whose turn it is. If none can send: `NO_EVENT`, and a wake-up."""
    run, port = net.globals[0], net.ports[link]
    flow = next_sender(net, port)
    if flow == NOBODY:
        if port.wake_up == NO_EVENT:
            _set_wake_up(net, link, wake_up_ns(net, port))
        return NO_EVENT
    sender, packet = net.senders[unsigned(flow)], new_event(net, DATA, flow)
    payload, event = next_payload(run, sender), net.events[packet]
    event.size = sender.last_packet_size = payload + run.header_bytes
    event.place, event.marked = sender.first_place, False
    sender.sent += payload
    sender.next_send_ns = run.now + wire_ns(event.size, sender.rate if run.paced else port.rate)
    if sender.cap_ns_per_byte and sender.sent < sender.size:
        _hold_to_cap(net, sender)
    return packet


@inlined
def answer(net: Network, event: Event) -> None:
    """Turn a packet into its ACK, which keeps its mark and its stamps."""
    event.kind, event.size = ACK, net.globals[0].ack_bytes
    event.place += 1


@inlined
def hear_ack(net: Network, ack: int) -> None:
    run, flow = net.globals[0], net.events[ack].subject
    sender = net.senders[flow]
    payload = min(run.payload_bytes, sender.size - sender.acknowledged)  # none is lost or overtaken
    sender.acknowledged += payload
    run.delivered_bytes += payload
    net.slots[sender.slot].check_ns = LONG_AGO
    if run.hpcc:
        _hear_stamps(net, flow, ack)
    elif net.events[ack].marked:
        dcqcn.hear_mark(run, sender)
    discard(net, ack)


@called
def _hear_stamps(net: Network, flow: int, ack: int) -> None:
    sender = net.senders[flow]
    port = net.ports[sender.link]
    steered = hpcc.hear_ack(net, flow, ack)
    if steered and port.wake_up != NO_EVENT and sender.next_send_ns < port.wake_up_ns:
        _set_wake_up(net, sender.link, max(sender.next_send_ns, net.globals[0].now))


@inlined
def _set_wake_up(net: Network, link: int, time_ns: int) -> None:
    """Any earlier one stays in the agenda, and is known there by not being the port's."""
    if time_ns != NEVER:
        port = net.ports[link]
        port.wake_up, port.wake_up_ns = new_event(net, WAKE_UP, link), time_ns
        schedule(net, port.wake_up, time_ns)


@called
def _hold_to_cap(net: Network, sender: Sender) -> None:
    """By an event of its own: ns-3's wake-up can leave a sender waiting for another's ACK."""
    wait_for_cap(net.globals[0], sender)
    schedule(net, new_event(net, CAP_ALLOWS, sender.link), sender.cap_due_ns)
