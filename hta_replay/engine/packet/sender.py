"""What holds one flow back: its window, its rate, and any cap of its own."""

import math

from hta_replay.compiled import inlined
from hta_replay.engine.packet.state import NEVER, Globals, Sender


@inlined
def set_rate(run: Globals, sender: Sender, rate: float) -> None:
    sender.rate = int(min(max(rate, run.min_bits_per_s), sender.nic_rate))
    if run.has_window and run.window_follows_rate:
        sender.window = max(1, int(float(run.window_bytes) * sender.rate / sender.nic_rate))


@inlined
def ready_ns(sender: Sender) -> int:
    """The earliest that it could send, if no ACK comes."""
    if sender.sent == sender.size:
        return NEVER
    if sender.sent - sender.acknowledged >= sender.window:
        return sender.timer_ns  # a higher rate widens the window
    return max(sender.next_send_ns, sender.cap_due_ns)


@inlined
def next_payload(run: Globals, sender: Sender) -> int:
    return min(run.payload_bytes, sender.size - sender.sent)


@inlined
def wait_for_cap(run: Globals, sender: Sender) -> None:
    """A capped flow's next packet is due once its bytes could have been made at that rate.

    One that has fallen behind may catch up by one packet.
    """
    making_ns = next_payload(run, sender) * sender.cap_ns_per_byte - sender.cap_lead_ns
    whole_ns = math.ceil(making_ns)
    sender.cap_due_ns = max(sender.cap_due_ns + whole_ns, run.now)
    sender.cap_lead_ns = whole_ns - making_ns
