"""One collective, step by step, as flow records."""

import numpy as np
import pandas as pd

from hta_replay.flows.algorithms import pattern
from hta_replay.flows.pattern import SIMAI_OPS, Connection, Pattern
from hta_replay.flows.records import FlowRecords, Listed
from hta_replay.flows.sweep import Sweep
from hta_replay.flows.tuning import choose


def stepwise_records(sweep: Sweep) -> FlowRecords:
    """Of the sweep's first size."""
    operation, ranks, fabric = sweep.operation, sweep.ranks, sweep.fabric
    size = sweep.size_bytes[:1].astype(np.float64)
    name = str(choose(operation, ranks, size, fabric, algorithm=sweep.algorithm).algorithm[0])
    made = pattern(
        operation, name, ranks, fabric, stepwise=True, splits=sweep.splits, size_bytes=size[0]
    )
    order = np.argsort(made.child, kind="stable")
    parents = Listed(made.child[order], made.parent[order])
    return FlowRecords(_table(made, size[0], SIMAI_OPS.get(operation, 0)), parents, parents)


def _table(made: Pattern, size_bytes: float, op: int) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "flow_id": np.arange(len(made.source)),
            "kind": "flow",
            "src": made.source,
            "dst": made.destination,
            "size_bytes": np.maximum(np.rint(made.share * size_bytes), 1).astype(np.int64),
            "layer": 0,
            "relative_delay_ns": 0,
            "duration_ns": 0,
            "channel": made.channel,
            "chunk_id": made.step,
            "chunk_count": made.step.max(initial=0) + 1,
            "conn_type": np.array([each.name for each in Connection])[made.connection],
            "op": op,
        }
    )
