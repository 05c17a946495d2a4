"""Shrink a replayed plan to some of its tasks, keeping what each one waited for."""

import numpy as np

from hta_replay.arrays import Flags, Ints, by_key, spread
from hta_replay.engine.plan import Plan, Schedule

NONE = -1


def binding_predecessors(plan: Plan, schedule: Schedule) -> Ints:
    """For each task, the predecessor that decided its start, or `NONE`."""
    before, after, delay_ns = plan.edges
    order = np.lexsort((schedule.end_ns[before] + delay_ns, after))
    latest = order[np.diff(after[order], append=NONE) != 0]
    binding = np.full(len(plan.duration_ns), NONE)
    binding[after[latest]] = before[latest]
    return binding


def nearest_kept(kept: Flags, binding: Ints) -> Ints:
    """For each task, the first kept one in the chain of itself and its binding predecessors."""
    nearest = np.append(np.where(kept, np.arange(len(kept)), binding), NONE)
    while not np.array_equal(farther := nearest[nearest], nearest):
        nearest = farther
    return nearest[:-1]


def predecessors(plan: Plan, tasks: Ints) -> tuple[Ints, Ints]:
    """Pairs of a place in `tasks` and a predecessor of the task there."""
    first, order = by_key(plan.edges.after, len(plan.duration_ns))
    place, nth = spread(first[tasks + 1] - first[tasks])
    return place, plan.edges.before[order[first[tasks[place]] + nth]]
