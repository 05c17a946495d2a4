"""Put the flows' ends on a fabric, and refuse those that don't fit it."""

import os
from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric, NodeKind
from hta_replay.fabric.presets import PRESETS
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
    meant_as_gpu: Flags
    rows: Ints  # by flow
    origin: Origin

    def error(self, place: int, problem: str) -> InputError:
        flow, end = divmod(place, 2)
        which = f"its {('src', 'dst')[end]}, node {self.node[flow, end]},"
        return self.origin.error(self.rows[flow], f"{which} {problem}")


def place_flows(records: FlowRecords, rows: Ints, spec: FabricSpec) -> Placed:
    """`rows` are those of the flows. A preset gets as many GPUs as they need."""
    ends = _read_ends(records, rows)
    warnings: tuple[str, ...] = ()
    if isinstance(spec, str) and spec.partition(":")[0].strip().lower() in PRESETS:
        fabric = _preset_to_fit(spec, ends)
        ends, warnings = _renumber_nvswitches(ends, fabric)
    else:
        fabric = spec if isinstance(spec, Fabric) else _file_to_fit(spec, ends)
    _check_kinds(ends, fabric)
    source, destination = ends.node.T
    if (flow := first_set(hop_counts(build_router(fabric, source, destination)) == 0)) is not None:
        raise ends.origin.error(
            rows[flow],
            f"{fabric.name} has no path from node {source[flow]} to node {destination[flow]}. "
            "Look for missing or failed links; a GPU does not forward.",
        )
    return Placed(fabric, ends.node, warnings)


def _read_ends(records: FlowRecords, rows: Ints) -> _Ends:
    """NVSwitches are numbered after the GPUs, so an NVLS flow's is its larger end."""
    node = np.column_stack([records.numbers(end)[rows] for end in ("src", "dst")])
    is_nvls = labelled = np.zeros(len(rows), dtype=bool)
    if "conn_type" in records.table:
        label = records.table["conn_type"]
        is_nvls, labelled = label.isin(_NVLS).to_numpy()[rows], label.notna().to_numpy()[rows]
    meant = is_nvls[:, np.newaxis] & (node > node[:, ::-1])
    return _Ends(node, meant, (labelled & ~is_nvls)[:, np.newaxis], rows, records.origin)


def _gpu_ends(ends: _Ends) -> Ints:
    return np.where(ends.meant_as_nvswitch, 0, ends.node)


def _preset_to_fit(spec: str, ends: _Ends) -> Fabric:
    gpus = _gpu_ends(ends)
    try:
        return open_fabric(spec, int(gpus.max(initial=0)) + 1)
    except InputError as error:
        open_fabric(spec, 1)  # raises if the fault is in the preset's options
        raise ends.error(int(gpus.argmax()), f"is not a GPU of the fabric. {error}") from error


def _file_to_fit(spec: str | os.PathLike[str], ends: _Ends) -> Fabric:
    try:
        return open_fabric(spec, int(_gpu_ends(ends).max(initial=0)) + 1)
    except InputError:
        return open_fabric(spec)  # if it is too small, the checks name a line


def _renumber_nvswitches(ends: _Ends, fabric: Fabric) -> tuple[_Ends, tuple[str, ...]]:
    """A preset's NVSwitch ids depend on its size, so each recorded one becomes its GPUs' own."""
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


def _check_kinds(ends: _Ends, fabric: Fabric) -> None:
    nodes = len(fabric.node_kind)
    kind = np.append(fabric.node_kind, -1)[np.minimum(ends.node, nodes)]
    remedy = f"That fabric has {len(fabric.gpu_nodes):,} GPUs; take one that fits the flows."
    faults = {
        f"is not in {fabric.name}": kind < 0,
        f"is a switch of {fabric.name}, where no flow can end": kind == NodeKind.SWITCH,
        f"is the NVSwitch of an NVLS flow, but a GPU of {fabric.name}": (
            ends.meant_as_nvswitch & (kind == NodeKind.GPU).all(axis=1, keepdims=True)
        ),
        f"is an NVSwitch of {fabric.name}, but the flow's conn_type is not NVLS": (
            ends.meant_as_gpu & (kind == NodeKind.NVSWITCH)
        ),
    }
    if (place := first_set(np.any(list(faults.values()), axis=0).ravel())) is not None:
        problem = next(text for text, found in faults.items() if found.flat[place])
        raise ends.error(place, f"{problem}. {remedy}")
