"""Put the flows' ends on a fabric, and refuse those that don't fit it."""

import os
from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.errors import InputError
from hta_replay.fabric.health import why_no_path
from hta_replay.fabric.model import Fabric, NodeKind
from hta_replay.fabric.resolve import open_fabric
from hta_replay.fabric.routing import build_router, hop_counts
from hta_replay.flows.records import FlowRecords, Origin, first_set

FabricSpec = Fabric | str | os.PathLike[str]
_NVLS = ("NVLS", "NVLS_TREE")


class Placed(NamedTuple):
    fabric: Fabric
    ends: Ints  # [flow, 0 for the source or 1 for the destination]
    warnings: tuple[str, ...]


class _Ends(NamedTuple):
    """By flow and end, as the file has them."""

    node: Ints
    meant_as_nvswitch: Flags
    rows: Ints  # by flow
    origin: Origin

    def error(self, place: int, problem: str) -> InputError:
        flow, end = divmod(place, 2)
        which = f"its {('src', 'dst')[end]}, node {self.node[flow, end]},"
        return self.origin.error(self.rows[flow], f"{which} {problem}")


def place_flows(records: FlowRecords, rows: Ints, spec: FabricSpec) -> Placed:
    """`rows` are those of the flows. A preset gets as many GPUs as they need."""
    ends = _read_ends(records, rows)
    fabric = spec if isinstance(spec, Fabric) else _fabric_to_fit(spec, ends)
    ends = _check_gpus(ends, fabric)
    ends, warnings = _renumber_nvswitches(ends, fabric)
    source, destination = ends.node.T
    if (flow := first_set(hop_counts(build_router(fabric, source, destination)) == 0)) is not None:
        raise ends.origin.error(rows[flow], why_no_path(fabric, *ends.node[flow]))
    return Placed(fabric, ends.node, warnings)


def _read_ends(records: FlowRecords, rows: Ints) -> _Ends:
    """NVSwitches are numbered after the GPUs, so an NVLS flow's is its larger end."""
    node = np.column_stack([records.numbers(end)[rows] for end in ("src", "dst")])
    is_nvls = np.zeros(len(rows), dtype=bool)
    if "conn_type" in records.table:
        is_nvls = records.table["conn_type"].isin(_NVLS).to_numpy()[rows]
    return _Ends(node, is_nvls[:, np.newaxis] & (node > node[:, ::-1]), rows, records.origin)


def _fabric_to_fit(spec: str | os.PathLike[str], ends: _Ends) -> Fabric:
    gpus = np.where(ends.meant_as_nvswitch, 0, ends.node)
    last = int(gpus.max(initial=0))
    try:
        return open_fabric(spec, last + 1)
    except InputError as error:
        fabric = open_fabric(spec, 1)  # raises if the fault is the fabric's own
        if last <= fabric.gpu_nodes[-1]:  # a file that numbers switches before GPUs
            return fabric
        raise ends.error(int(gpus.argmax()), f"is not a GPU of the fabric. {error}") from error


def _check_gpus(ends: _Ends, fabric: Fabric) -> _Ends:
    """Also turns NVLS flows round, on a fabric that numbers its NVSwitches first."""
    kind = np.append(fabric.node_kind, -1)[np.minimum(ends.node, len(fabric.node_kind))]
    meant = ends.meant_as_nvswitch
    meant = meant ^ (meant[:, ::-1] & (kind == NodeKind.NVSWITCH)).any(axis=1, keepdims=True)
    if (place := first_set((~meant & (kind != NodeKind.GPU)).ravel())) is None:
        return ends._replace(meant_as_nvswitch=meant)
    problem = {
        NodeKind.SWITCH: f"is a switch of {fabric.name}, where no flow can end",
        NodeKind.NVSWITCH: f"is an NVSwitch of {fabric.name}, but the flow's conn_type is not NVLS",
    }.get(kind.flat[place], f"is not in {fabric.name}")
    remedy = f"That fabric has {len(fabric.gpu_nodes):,} GPUs; take one that fits the flows."
    raise ends.error(place, f"{problem}. {remedy}")


def _renumber_nvswitches(ends: _Ends, fabric: Fabric) -> tuple[_Ends, tuple[str, ...]]:
    """NVSwitch ids depend on a fabric's size, so each recorded one becomes its GPUs' own."""
    places = np.flatnonzero(ends.meant_as_nvswitch)
    node = ends.node.flatten()
    recorded, gpu = node[places], node[places ^ 1]
    to_nvswitch = fabric.node_kind[fabric.link_to] == NodeKind.NVSWITCH
    linked = fabric.link_from[to_nvswitch], fabric.link_to[to_nvswitch]
    if pd.MultiIndex.from_arrays((gpu, recorded)).isin(pd.MultiIndex.from_arrays(linked)).all():
        return ends, ()
    nvswitch_of = np.full(len(fabric.node_kind), -1)
    nvswitch_of[linked[0]] = linked[1]
    own = node[places] = nvswitch_of[gpu]
    _, first, same = np.unique(recorded, return_index=True, return_inverse=True)
    if (bad := first_set((own < 0) | (own != own[first][same]))) is not None:
        raise ends.error(
            int(places[bad]),
            f"is the NVSwitch of an NVLS flow, but on {fabric.name} the GPUs that use it share "
            "none. Take a fabric with NVSwitches and as many GPUs to a host as were recorded.",
        )
    moved = np.argmax(own != recorded)
    notice = (
        f"The NVSwitches of NVLS flows were renumbered to those of their GPUs on {fabric.name}, "
        f"such as node {recorded[moved]} to node {own[moved]}."
    )
    return ends._replace(node=node.reshape(-1, 2)), (notice,)
