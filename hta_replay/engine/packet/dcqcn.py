"""DCQCN: marked ACKs cut a sender's rate, and timers restore it.

The timers wake nothing, so they are no events: a sender catches up when it is next looked at.
"""

from hta_replay.compiled import inlined
from hta_replay.engine.packet.sender import set_rate
from hta_replay.engine.packet.state import NEVER, Globals, Sender
from hta_replay.engine.packet.tables import called


@called
def hear_mark(run: Globals, sender: Sender) -> None:
    interval_ns = 1000 * run.decrease_interval_us
    if sender.ever_marked:
        catch_up(run, sender)
        _age_alpha(run, sender, run.now)
        sender.marked_since_tick = True
        ticks_past = max(0, (run.now - sender.first_decrease_ns) // interval_ns + 1)
        sender.decrease_ns = sender.first_decrease_ns + ticks_past * interval_ns
    else:
        sender.ever_marked = True
        sender.alpha = 1.0
        sender.alpha_tick_ns = run.now
        sender.decrease_ns = sender.first_decrease_ns = run.now + interval_ns + 1
    sender.timer_ns = min(sender.decrease_ns, sender.increase_ns)


@called
def catch_up(run: Globals, sender: Sender) -> None:
    while sender.timer_ns <= run.now:
        increases, old_rate = sender.increase_ns <= sender.decrease_ns, sender.rate
        if increases:
            _increase(run, sender)
        else:
            _decrease(run, sender)
        sender.increase_ns = sender.timer_ns + 1000 * run.increase_interval_us
        if increases and sender.rate == old_rate and sender.target_rate == sender.nic_rate:
            sender.increase_ns = NEVER  # fully recovered
        sender.timer_ns = min(sender.decrease_ns, sender.increase_ns)


@inlined
def _age_alpha(run: Globals, sender: Sender, until_ns: int) -> None:
    interval_ns, kept = 1000 * run.alpha_interval_us, 1 - run.alpha_gain
    ticks = (until_ns - sender.alpha_tick_ns) // interval_ns
    if ticks > 0:
        after_first = kept * sender.alpha + run.alpha_gain * sender.marked_since_tick
        sender.alpha = after_first * kept ** (ticks - 1.0)
        sender.marked_since_tick = False
        sender.alpha_tick_ns += ticks * interval_ns


@inlined
def _decrease(run: Globals, sender: Sender) -> None:
    _age_alpha(run, sender, sender.decrease_ns)
    if sender.stage > 0 or run.clamp_target_rate:
        sender.target_rate = sender.rate
    set_rate(run, sender, sender.rate * (1 - sender.alpha / 2))
    sender.stage = 0
    sender.decrease_ns = NEVER


@inlined
def _increase(run: Globals, sender: Sender) -> None:
    if sender.stage == run.fast_recovery_stages:
        sender.target_rate += run.increase_bits_per_s
    elif sender.stage > run.fast_recovery_stages:
        sender.target_rate += run.hyper_increase_bits_per_s
    sender.target_rate = min(sender.target_rate, sender.nic_rate)
    set_rate(run, sender, float(sender.rate // 2 + sender.target_rate // 2))
    sender.stage += 1
