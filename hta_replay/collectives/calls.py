"""One rank's collective calls: communication kernels and Gloo calls, with what is known of each."""

import re
from typing import Any

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats, Ints
from hta_replay.collectives.groups import Group, named_group, whole_job
from hta_replay.collectives.names import (
    UNKNOWN,
    element_bytes,
    first_input_bytes,
    operation_named,
    per_distinct,
)
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import call_with, enclosing
from hta_replay.trace.model import ProcessEvents

_LABEL = re.compile(r"(nccl|xccl|hccl):(?!:)")
_CUSTOM_OPERATOR = re.compile(r"(vllm|sglang)::\w*all_(reduce|gather)")
_PEER_IN_LABEL = re.compile(r"(?:->|<-)(\d{1,9})$")


def find_calls(
    events: ProcessEvents, frame: pd.DataFrame, world_size: int, groups: dict[Group, int]
) -> pd.DataFrame:
    """A row for each call, in program order. `groups` hands out group numbers, and grows.

    `size_bytes` is the full buffer, as nccl-tests counts it, or NaN. `peer` is the other rank
    of a send or receive, or -1.
    """
    rows = events.of_kind(Kind.COMMUNICATION, Kind.FUSED, Kind.HOST_COMMUNICATION)
    launch = call_with(events, events.correlation[rows])
    on_host = events.kind[rows] == Kind.HOST_COMMUNICATION
    label = np.where(on_host, rows, _label_around(events, launch))
    args = events.sparse_args.reindex(rows)
    calls = pd.DataFrame(
        {
            "process": events.index,
            "rank": events.process.rank,
            "row": rows,
            "kind": events.kind[rows],
            "start_ns": events.start[rows],
            "end_ns": events.end(rows),
            "launched": on_host | (launch >= 0),
            "operation": _operations(events, rows, label, args),
        }
    )
    calls["group"] = _groups(events, calls, args, world_size, groups)
    group_size = np.array([group.size for group in groups], dtype=np.int64)[calls["group"]]
    shapes = frame[["input_dims", "input_types"]].iloc[events.rows.start + np.maximum(label, 0)]
    from_shapes = np.where(label >= 0, per_distinct(first_input_bytes, *_texts(shapes)), np.nan)
    calls["size_bytes"] = _sizes(calls["operation"], group_size, args, from_shapes)
    calls["peer"] = _peers(events, calls, label, args, list(groups))
    issued = np.where(launch >= 0, events.start[launch], _issue_without_launch(calls))
    return calls.take(np.lexsort((calls["start_ns"], issued)))


def _texts(columns: pd.DataFrame) -> list[pd.Series]:
    return [columns[name].astype(object).fillna("") for name in columns]


def _names(events: ProcessEvents, rows: Ints) -> pd.Index:
    return events.names[events.name[rows]].where(rows >= 0, "")


def _label_around(events: ProcessEvents, launch: Ints) -> Ints:
    """The `nccl:*` annotation, or a serving library's operator, that a launch stands in."""
    label = enclosing(events, events.named(_LABEL.match, Kind.ANNOTATION, Kind.OPERATOR), launch)
    operator = enclosing(events, events.named(_CUSTOM_OPERATOR.match, Kind.OPERATOR), launch)
    return np.where(label >= 0, label, operator)


def _operations(events: ProcessEvents, rows: Ints, label: Ints, args: pd.DataFrame) -> Any:
    def first_known(*names: str) -> str:
        return next((op for op in map(operation_named, names) if op != UNKNOWN), UNKNOWN)

    stated = _texts(args[["collective"]])
    return per_distinct(first_known, *stated, _names(events, label), _names(events, rows))


def _groups(
    events: ProcessEvents,
    calls: pd.DataFrame,
    args: pd.DataFrame,
    world_size: int,
    groups: dict[Group, int],
) -> Ints:
    def number(kind: int, name: str, ranks: str, size: float) -> int:
        if name or size > 0:
            group = named_group(name, ranks, int(size), events.process.metadata, world_size)
        else:
            group = whole_job(world_size, "gloo" if kind == Kind.HOST_COMMUNICATION else "gpu")
        return groups.setdefault(group, len(groups))

    named = _texts(args[["group_name", "group_ranks"]])
    group = pd.Series(per_distinct(number, calls["kind"], *named, args["group_size"].fillna(-1)))
    # Kernels launched before the recording have no arguments; a stream serves one group.
    stream = events.stream[calls["row"].to_numpy()]
    by_stream = group.where(calls["launched"]).groupby(stream)
    only_group = by_stream.transform("first").where(by_stream.transform("nunique") == 1)
    inherits = ~calls["launched"] & args["group_size"].isna().to_numpy() & only_group.notna()
    return group.mask(inherits, only_group).to_numpy(dtype=np.int64)


def _sizes(
    operation: pd.Series, group_size: Ints, args: pd.DataFrame, from_shapes: Floats
) -> Floats:
    elements_in, elements_out = (args[c].to_numpy(float) for c in ("in_elements", "out_elements"))
    gathers = operation.isin(["all_gather", "gather"]).to_numpy()
    elements = np.where(gathers, np.fmax(elements_out, elements_in), elements_in)
    stated = np.where(elements >= 0, elements, np.nan) * per_distinct(
        element_bytes, *_texts(args[["dtype"]])
    )
    # Shapes are those of the input, which in a gather is one rank's share.
    shaped = from_shapes * np.where(gathers, np.where(group_size > 0, group_size, np.nan), 1)
    return np.where(operation == "barrier", 0, np.where(np.isnan(stated), shaped, stated))


def _peers(
    events: ProcessEvents, calls: pd.DataFrame, label: Ints, args: pd.DataFrame, groups: list[Group]
) -> Ints:
    def peer(operation: str, source: float, destination: float, name: str, group: int) -> int:
        stated = {"send": destination, "recv": source}.get(operation)
        if stated is None or stated >= 0:
            return -1 if stated is None else int(stated)
        # The annotation counts ranks within the group.
        local, ranks = _PEER_IN_LABEL.search(name), groups[group].ranks
        return ranks[int(local[1])] if local and int(local[1]) < len(ranks) else -1

    stated = args[["src_rank", "dst_rank"]].fillna(-1)
    columns = stated["src_rank"], stated["dst_rank"], _names(events, label), calls["group"]
    return np.asarray(per_distinct(peer, calls["operation"], *columns))


def _issue_without_launch(calls: pd.DataFrame) -> Ints:
    """A kernel's start stands in for its launch, unless it was launched before the recording."""
    start = calls["start_ns"].to_numpy()
    leads = start < start.min(where=calls["launched"].to_numpy(), initial=2**63 - 1)
    return np.where(leads, -(2**63), start)
