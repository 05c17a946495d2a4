"""The event loop. A flow is released, enters the network after its send latency, and leaves it."""

from typing import NamedTuple

from hta_replay.arrays import Ints
from hta_replay.compiled import inlined, lean
from hta_replay.engine.fluid.agenda import NEVER_NS, Agenda, call_by, next_time_ns, take_next
from hta_replay.engine.fluid.meter import Meter, close_bins
from hta_replay.engine.fluid.network import Network, last_byte_ns, path_of
from hta_replay.engine.fluid.queues import (
    Queues,
    estimate_queues,
    note_entry,
    note_exit,
    note_settled,
)
from hta_replay.engine.fluid.sharing import enter, leave, settle_next
from hta_replay.engine.framing import Framing, time_alone
from hta_replay.engine.tasks import Tasks, free_after
from hta_replay.fabric.routing import Router, route_flow

_STEP_WORK = 8


class Run(NamedTuple):
    tasks: Tasks
    agenda: Agenda
    network: Network
    # Flows that wait for no other, by start. They join the agenda late, which keeps it small.
    firsts: Ints
    least_latency_ns: int  # flows are routed this long after their release, in the same order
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
def advance(run: Run, transport: Transport | None, meter: Meter, until_work: int) -> bool:
    """Run on, until that much work is done or the meter is full. True once nothing is left."""
    network, state = run.network, run.network.state
    while state.work < until_work:
        state.work += _STEP_WORK
        next_ns = _next_call_ns(run)
        # A negative delay can put a flow's start in the past; its bytes then leave now.
        if next_ns <= state.now_ns:
            _attend(run, transport, take_next(run.agenda))
        elif state.settled < state.queued:
            link = settle_next(network)
            if transport is not None:
                note_settled(transport.queues, link)
        elif state.retimed:
            _call_retimed(run)
        elif next_ns == NEVER_NS:
            return True
        elif meter.state.bin_ns > 0 and not close_bins(meter, network, next_ns):
            state.work -= _STEP_WORK  # the step is taken again
            break
        else:
            if transport is not None:
                estimate_queues(transport.queues, network, run.tail_ns)
            state.now_ns = next_ns
    return False


@inlined
def _attend(run: Run, transport: Transport | None, number: int) -> None:
    network, flow, now = run.network, run.network.flows[number], run.network.state.now_ns
    if transport is not None and not flow.routed:
        _route(run, transport, number)
    if flow.rate > 0 and last_byte_ns(flow) > now:
        _call(run, number, last_byte_ns(flow))
    elif flow.rate > 0:
        leave(network, number)
        if transport is not None:
            note_exit(transport.queues, network, transport.hop_ack_link, number)
        for freed in run.tasks.freed[: free_after(run.tasks, number, now + run.tail_ns[number])]:
            _call(run, freed, _release_ns(run, freed) + run.least_latency_ns)
    elif _release_ns(run, number) + run.send_latency_ns[number] > now:
        _call(run, number, _release_ns(run, number) + run.send_latency_ns[number])
    else:
        enter(network, number)
        if transport is not None:
            note_entry(transport.queues, network, transport.hop_ack_link, number)


@inlined
def _route(run: Run, transport: Transport, number: int) -> None:
    flow = run.network.flows[number]
    links = path_of(run.network, flow)
    ack_links = transport.hop_ack_link[flow.first_hop : flow.first_hop + flow.hops]
    route_flow(transport.router, number, links, ack_links)
    times = time_alone(transport.framing, number, links, ack_links)
    run.sending_ns[number], run.tail_ns[number] = times
    flow.routed = True


@inlined
def _next_call_ns(run: Run) -> int:
    state = run.network.state
    while state.firsts_called < len(run.firsts):
        first = run.firsts[state.firsts_called]
        time_ns = _release_ns(run, first) + run.least_latency_ns
        if time_ns > next_time_ns(run.agenda):
            break
        _call(run, first, time_ns)
        state.firsts_called += 1
    return next_time_ns(run.agenda)


@inlined
def _call_retimed(run: Run) -> None:
    """A flow that has sped up may well again, so it is called early and looked at afresh."""
    state = run.network.state
    for number in run.network.retimed[: state.retimed]:
        flow = run.network.flows[number]
        flow.retimed = False
        end_ns = last_byte_ns(flow) if flow.rate > 0 else NEVER_NS
        if end_ns < flow.due_ns:
            early_ns = 0 if flow.due_ns == NEVER_NS else (end_ns - state.now_ns) // 2
            _call(run, number, end_ns - early_ns)
    state.retimed = 0


@inlined
def _call(run: Run, number: int, time_ns: int) -> None:
    run.network.flows[number].due_ns = time_ns
    call_by(run.agenda, number, time_ns)


@inlined
def _release_ns(run: Run, number: int) -> int:
    return int(run.tasks.start_ns[run.tasks.flow_task[number]])
