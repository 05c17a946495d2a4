"""The event loop. A flow is released, enters the network after its send latency, and leaves it."""

from typing import NamedTuple

from hta_replay.arrays import Ints
from hta_replay.compiled import inlined, lean
from hta_replay.engine.fluid.agenda import NEVER_NS, Agenda, call_by, next_time_ns, take_next
from hta_replay.engine.fluid.meter import Meter, close_bins
from hta_replay.engine.fluid.network import Network, last_byte_ns, path_of
from hta_replay.engine.fluid.queues import Queues, estimate_queue, note_entry, note_exit
from hta_replay.engine.fluid.sharing import enter, leave, settle_next
from hta_replay.engine.framing import Framing, time_alone
from hta_replay.engine.tasks import Tasks, free_after, free_first
from hta_replay.fabric.routing import Router, route_flow


class Run(NamedTuple):
    tasks: Tasks
    agenda: Agenda
    network: Network
    # By flow
    send_latency_ns: Ints
    sending_ns: Ints  # had it been alone
    tail_ns: Ints  # from its last byte to its end


class Transport(NamedTuple):
    """What a run over ns-3's kind of network has, and one over plain pipes has not."""

    router: Router
    framing: Framing
    hop_ack_link: Ints
    queues: Queues


@lean
def begin(run: Run) -> None:
    _call_freed(run, free_first(run.tasks))


@lean
def advance(run: Run, transport: Transport | None, meter: Meter, until_work: int) -> bool:
    """Run on, until that much work is done or the meter is full. True once nothing is left."""
    network, state = run.network, run.network.state
    while state.work < until_work:
        state.work += 1
        next_ns = next_time_ns(run.agenda)
        # A negative delay can put a flow's start in the past; its bytes then leave now.
        if next_ns <= state.now_ns:
            _attend(run, transport, take_next(run.agenda))
        elif state.unsettled:
            link = settle_next(network)
            if transport is not None:
                estimate_queue(transport.queues, network, run.tail_ns, link)
        elif state.retimed:
            _call_retimed(run)
        elif next_ns == NEVER_NS:
            return True
        elif meter.state.bin_ns > 0 and not close_bins(meter, network, next_ns):
            break
        else:
            state.now_ns = next_ns
    return False


@inlined
def _attend(run: Run, transport: Transport | None, number: int) -> None:
    network, flow, now = run.network, run.network.flows[number], run.network.state.now_ns
    if transport is not None and not flow.routed:
        _release(run, transport, number)
        call_by(run.agenda, number, _entry_ns(run, number))
    elif flow.rate == 0:
        enter(network, number)
        if transport is not None:
            note_entry(transport.queues, network, transport.hop_ack_link, number)
    elif last_byte_ns(flow) > now:  # it has slowed since this call was entered
        call_by(run.agenda, number, last_byte_ns(flow))
    else:
        leave(network, number)
        if transport is not None:
            note_exit(transport.queues, network, transport.hop_ack_link, number)
        _call_freed(run, free_after(run.tasks, number, now + run.tail_ns[number]))


@inlined
def _release(run: Run, transport: Transport, number: int) -> None:
    flow = run.network.flows[number]
    links = path_of(run.network, flow)
    ack_links = transport.hop_ack_link[flow.first_hop : flow.first_hop + flow.hops]
    route_flow(transport.router, number, links, ack_links)
    times = time_alone(transport.framing, number, links, ack_links)
    run.sending_ns[number], run.tail_ns[number] = times
    flow.routed = True


@inlined
def _call_freed(run: Run, count: int) -> None:
    for number in run.tasks.freed[:count]:
        release_ns = run.tasks.start_ns[run.tasks.flow_task[number]]
        routed = run.network.flows[number].routed
        call_by(run.agenda, number, _entry_ns(run, number) if routed else release_ns)


@inlined
def _call_retimed(run: Run) -> None:
    for number in run.network.retimed[: run.network.state.retimed]:
        flow = run.network.flows[number]
        flow.retimed = False
        if flow.rate > 0:
            call_by(run.agenda, int(number), last_byte_ns(flow))
    run.network.state.retimed = 0


@inlined
def _entry_ns(run: Run, number: int) -> int:
    return int(run.tasks.start_ns[run.tasks.flow_task[number]] + run.send_latency_ns[number])
