"""Collectives by process group: bytes, bus bandwidth, and how long each rank waited."""

import pandas as pd

from hta_replay.analysis import collective_calls as each
from hta_replay.analysis.steps import rank_keys
from hta_replay.collectives.groups import Group
from hta_replay.collectives.match import Collectives
from hta_replay.trace.model import Trace


def collective_groups(trace: Trace, *, by_step: bool = False) -> pd.DataFrame:
    """A row for each rank, `group` and `operation`, with sums over its `count` calls.

    `wait_us` runs from the rank's arrival to the last rank's (NaN if no other rank was seen), and
    `transfer_us` from there to the first rank's end. `total_bytes` and `busbw_gbps` (GB/s) count as
    nccl-tests does, over the calls that have a size.
    """
    keys, runs = rank_keys(trace, by_step), each.matched_runs(trace)
    calls = pd.concat([each.calls_of(run, by_step) for run in runs], ignore_index=True)
    each.check_sizes(calls, "count only for times", needed=False)
    totals = each.summed(calls, [*keys, "group", "group_size", "operation"])
    described = pd.concat(map(_described, runs))
    totals = totals.merge(described, on=["run", "group"], how="left")
    totals["group"] = totals.pop("label")
    totals.attrs["assumptions"] = (
        *each.group_assumptions(runs),
        *each.bandwidth_assumptions(trace, calls),
    )
    return totals


def _described(run: Collectives) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "run": run.processes[0].process.run,
            "group": range(len(run.groups)),
            "label": [_label(group) for group in run.groups],
            "group_ranks": [_spelled(group) for group in run.groups],
            "group_assumed": [group.assumed for group in run.groups],
        }
    )


def _label(group: Group) -> str:
    if group.assumed:
        return f"({group.name})"
    return f"{group.name or 'unnamed'} {group.role}".rstrip()


def _spelled(group: Group) -> str:
    ranks = group.ranks
    if isinstance(ranks, range) and len(ranks) > 2:
        return f"{ranks[0]} to {ranks[-1]}" + f" by {ranks.step}" * (ranks.step != 1)
    return " ".join(map(str, ranks))
