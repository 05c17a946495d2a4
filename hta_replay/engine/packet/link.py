"""Putting a packet on the wire, and counting what each link carries."""

from hta_replay.compiled import inlined
from hta_replay.engine.packet.agenda import schedule
from hta_replay.engine.packet.state import Globals, Network, Port, Use
from hta_replay.engine.packet.tables import Table, called, signed, unsigned

FIRST_PORT_EVENT = 1  # each link has its own `PORT_FREE` event, from here on


@inlined
def wire_ns(size: int, rate: int) -> int:
    """Rounded down, as ns-3 has it."""
    return signed(unsigned(size * 8_000_000_000) // unsigned(rate))


@inlined
def transmit(net: Network, link: int, packet: int) -> None:
    run, port, size = net.globals[0], net.ports[link], net.events[packet].size
    end_ns = _trunk_end_ns(run, port, size) if port.is_trunk else run.now + wire_ns(size, port.rate)
    port.busy = True
    port.sent_bytes += size
    schedule(net, unsigned(FIRST_PORT_EVENT + link), end_ns)
    schedule(net, packet, end_ns + port.latency_ns)
    if run.bin_ns:
        _count_use(run, net.use, port, link, size, end_ns)


@called
def _trunk_end_ns(run: Globals, port: Port, size: int) -> int:
    """While packets follow each other closely, each makes up for the rounding of the one before."""
    owed = port.trunk_owed if run.now == port.trunk_free_ns else 0
    time_ns, port.trunk_owed = divmod(size * 8_000_000_000 + owed, port.rate)
    port.trunk_free_ns = run.now + time_ns
    return port.trunk_free_ns


@called
def _count_use(
    run: Globals, use: Table[Use], port: Port, link: int, size: int, end_ns: int
) -> None:
    """Spread the packet over the bins in which it is on the wire."""
    end_ns = max(end_ns, run.now + 1)
    for number in range(run.now // run.bin_ns, (end_ns - 1) // run.bin_ns + 1):
        if port.use_row < 0 or use[port.use_row].bin != number:
            port.use_row = run.use_rows
            run.use_rows += 1
            use[port.use_row].link = link
            use[port.use_row].bin = number
        within_ns = min(end_ns, (number + 1) * run.bin_ns) - max(run.now, number * run.bin_ns)
        use[port.use_row].wire_bytes += size * within_ns / (end_ns - run.now)
