"""HPCC: switches stamp their load on each packet, and the sender steers by the busiest."""

from hta_replay.compiled import inlined
from hta_replay.engine.packet.link import wire_ns
from hta_replay.engine.packet.sender import set_rate
from hta_replay.engine.packet.state import PATH_END, Globals, Network, Port, Sender, Stamp

# What ns-3's header can hold
PORT_RATES = 25e9, 50e9, 100e9, 200e9, 400e9
MAX_SWITCHES = 5
_TIME_MASK, _SENT_MASK, _QUEUED_MASK = 2**24 - 1, 2**20 - 1, 2**17 - 1
_SENT_UNIT_BYTES, _QUEUED_UNIT_BYTES = 128, 80


@inlined
def stamp(net: Network, port: Port, packet: int) -> None:
    run, event = net.globals[0], net.events[packet]
    hop = event.place - net.senders[event.subject].first_place
    entry = net.stamps[packet * run.stamps_per_packet + hop]
    entry.time = run.now & _TIME_MASK
    entry.sent = port.sent_bytes // _SENT_UNIT_BYTES & _SENT_MASK
    entry.queued = port.queue_bytes // _QUEUED_UNIT_BYTES & _QUEUED_MASK


@inlined
def hear_ack(net: Network, flow: int, ack: int) -> bool:
    """Returns whether the sender's rate was set anew."""
    run, sender = net.globals[0], net.senders[flow]
    is_first, ends_round = sender.round_ends_at == 0, sender.acknowledged > sender.round_ends_at
    if ends_round:
        sender.round_ends_at = sender.sent
    elif not run.fast_react:
        return False
    load, step_ns = _busiest_hop(net, flow, ack)
    if is_first or step_ns < 0:
        return False
    step_ns, rtt_ns = min(step_ns, run.base_rtt_ns), run.base_rtt_ns
    sender.utilization = (sender.utilization * (rtt_ns - step_ns) + load * step_ns) / rtt_ns
    _steer(run, sender, ends_round)
    return True


@inlined
def _busiest_hop(net: Network, flow: int, ack: int) -> tuple[float, int]:
    """Its load, and the time over which that was measured: -1 if the path has no switch."""
    run, sender = net.globals[0], net.senders[flow]
    most, its_step_ns, hop = 0.0, -1, 1
    while net.routes[sender.first_place + hop] != PATH_END:
        port = net.ports[net.routes[sender.first_place + hop]]
        if port.at_switch:
            new, old = ack * run.stamps_per_packet + hop, flow * run.stamps_per_packet + hop
            load, step_ns = _load(run, sender, port, net.stamps[new], net.last_stamps[old])
            net.last_stamps[old] = net.stamps[new]
            its_step_ns = step_ns if load > most else max(its_step_ns, 0)
            most = max(most, load)
        hop += 1
    return most, its_step_ns


@inlined
def _load(run: Globals, sender: Sender, port: Port, new: Stamp, old: Stamp) -> tuple[float, int]:
    step_ns = (new.time - old.time) & _TIME_MASK
    sent_bits = ((new.sent - old.sent) & _SENT_MASK) * _SENT_UNIT_BYTES * 8
    sending = sent_bits / (step_ns * 1e-9) / port.rate if step_ns else 0.0
    queued_bytes = float(min(new.queued, old.queued) * _QUEUED_UNIT_BYTES)
    return sending + queued_bytes * sender.nic_rate / port.rate / run.window_bytes, step_ns


@inlined
def _steer(run: Globals, sender: Sender, ends_round: bool) -> None:
    excess = sender.utilization / run.target_utilization
    scales = excess >= 1 or sender.stage >= run.additive_rounds
    base = int(min(sender.target_rate / excess, sender.nic_rate)) if scales else sender.target_rate
    old_gap_ns = wire_ns(sender.last_packet_size, sender.rate)
    set_rate(run, sender, float(base + run.increase_bits_per_s))
    sender.next_send_ns += wire_ns(sender.last_packet_size, sender.rate) - old_gap_ns
    if ends_round:
        sender.target_rate = sender.rate
        sender.stage = 0 if scales else sender.stage + 1
