"""Turn the uncalibrated replay into flow records that give the same times again."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.flows.records import NUMBER_COLUMNS, FlowRecords, Listed
from hta_replay.predict.export.gates import handover_times, layers, relative_delays
from hta_replay.predict.export.parents import find_parents
from hta_replay.predict.export.rows import flow_rows, kernel_rows
from hta_replay.predict.export.uncalibrated import Replay

_SIMAI_LABELS = ("channel", "chunk_id", "chunk_count", "group_type", "op", "loopstate")
_TEXTS = ("conn_type", "name", "algorithm", "group")
_NUMBERS_IF_KNOWN = ("collective", "step", "stream")


def build_records(replay: Replay, with_kernels: bool) -> tuple[FlowRecords, int]:
    """The records, numbered by start, and the time at which the job's last work ends."""
    flows, kernels = flow_rows(replay), kernel_rows(replay)
    origin_ns = _origin_ns(replay, kernels)
    end_ns = np.r_[flows["finish_ns"], kernels["finish_ns"]].max(initial=origin_ns) - origin_ns
    rows = pd.concat([flows, kernels], ignore_index=True) if with_kernels else flows
    parents = find_parents(replay, rows)

    start, finish = (
        rows[name].to_numpy(np.int64) - origin_ns for name in ("start_ns", "finish_ns")
    )
    is_flow = np.arange(len(rows)) < len(flows)
    layer, unlock = np.zeros((2, len(rows)), dtype=np.int64)
    layer[is_flow], unlock[is_flow] = layers(
        flows["step"].to_numpy(), start[is_flow], finish[is_flow]
    )
    handover = np.where(is_flow, finish, handover_times(start, finish, parents))
    rows = rows.assign(
        layer=layer,
        relative_delay_ns=relative_delays(start, handover, unlock, parents),
        duration_ns=np.where(is_flow, 0, handover - start),
        start_ns=start,
        finish_ns=finish,
    )
    return _numbered_by_start(rows, parents), int(end_ns)


def _origin_ns(replay: Replay, kernels: pd.DataFrame) -> int:
    """Time 0 is the start of the first device work or, in a job without any, of the trace."""
    starts = [replay.schedule.start_ns[tasks.item_first_task] for tasks in replay.graph.processes]
    on_devices = (kernels["collective"] < 0).any()
    return int((np.concatenate(starts) if on_devices else replay.schedule.start_ns).min())


def _numbered_by_start(rows: pd.DataFrame, parents: Listed) -> FlowRecords:
    order = np.argsort(rows["start_ns"].to_numpy(), kind="stable")
    number: Ints = np.argsort(order)
    child, parent = number[parents.row], number[parents.value]
    by_child = np.lexsort((parent, child))
    listed = Listed(child[by_child], parent[by_child])
    return FlowRecords(_typed(rows.assign(flow_id=number).take(order)), listed, listed)


def _typed(rows: pd.DataFrame) -> pd.DataFrame:
    always, maybe = [*NUMBER_COLUMNS, *_SIMAI_LABELS], list(_NUMBERS_IF_KNOWN)
    table = rows.reindex(columns=["kind", *always, *_TEXTS, *maybe, "start_ns", "finish_ns"])
    table[always] = table[always].fillna(0).astype(np.int64)
    table[maybe] = table[maybe].where(table[maybe] >= 0).astype("Int64")
    table[["kind", *_TEXTS]] = table[["kind", *_TEXTS]].astype("str").astype("category")
    return table[["flow_id", *table.columns.drop("flow_id")]].reset_index(drop=True)
