"""An inventory with optical circuit switches (OXCs) as a fabric, by SimAI's rules.

Ids run NPUs, leaves and, if unfolded, spines and one OXC; each kind in the order of its numbers.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from hta_replay.errors import InputError
from hta_replay.fabric.files import errors_about
from hta_replay.fabric.infer import infer_hardware
from hta_replay.fabric.lld_files import Cross, Wiring, read_crosses, read_inventory
from hta_replay.fabric.model import (
    NETWORK_LATENCY_NS,
    Cables,
    Fabric,
    Hardware,
    Role,
    check_size,
    meshes,
    wire_roles,
)
from hta_replay.fabric.options import Count

_NPUS_PER_SERVER = 8
_MESH_GBIT = {"A2": 200, "A3": 400, "A5": 400, "A6": 400, "A100": 2400, "H100": 2880, "H800": 2880}
_OTHER_MESH_GBIT = 2400
_OTHER_PORT_GBIT = 100


class LldOptions(msgspec.Struct, forbid_unknown_fields=True):
    crosses: str | None = None
    hosts: Count | None = None


class _Upper(NamedTuple):
    """The part above the leaves."""

    roles: list[Role]
    pairs: list[tuple[int, int]]
    notices: list[str]


def read_lld(path: Path, options: LldOptions) -> Fabric:
    """Folded if the options name cross-connects, and unfolded if not."""
    crosses_path = None if options.crosses is None else Path(options.crosses)
    wiring = read_inventory(path)
    crosses = read_crosses(crosses_path) if crosses_path else None
    with errors_about(path):
        fabric = _convert(wiring, options.hosts, crosses)
    return replace(
        fabric,
        name=path.name,
        hardware=infer_hardware(fabric),
        notices=tuple(f"{path}: {notice}" for notice in fabric.notices),
        sources=(crosses_path,) if crosses_path else (),
    )


def _convert(wiring: Wiring, hosts: int | None, crosses: set[Cross] | None) -> Fabric:
    if (hosts or 0) > len(wiring.servers):
        raise InputError(f"It lists only {len(wiring.servers):,} servers.")
    leaves_of = [set(wiring.next_to(each, wiring.leaves)) for each in list(wiring.servers)[:hosts]]
    npus, used = len(leaves_of) * _NPUS_PER_SERVER, set(chain(*leaves_of))
    if not used:
        raise InputError("No edge joins a server and a leaf.")
    leaves = _numbered((leaf for leaf in wiring.leaves if leaf in used), npus)
    first = npus + len(leaves)
    upper = _unfold(wiring, leaves, first) if crosses is None else _fold(wiring, leaves, crosses)
    lower = sum(map(len, leaves_of)) * _NPUS_PER_SERVER + npus * (_NPUS_PER_SERVER - 1) // 2
    check_size(npus, first + len(upper.roles), lower + len(upper.pairs))
    npu, mesh_gbit, port_gbit, guesses = _rates(wiring)
    pairs = sorted(
        (node, leaves[leaf]) for node in range(npus) for leaf in leaves_of[node // _NPUS_PER_SERVER]
    )
    one_end, other_end = np.array(pairs + upper.pairs).T
    fabric = wire_roles(
        "",
        Hardware(npu, _NPUS_PER_SERVER, 0, 0, 0, "roce"),
        np.array([Role.GPU] * npus + [Role.LEAF] * len(leaves) + upper.roles),
        meshes(npus, _NPUS_PER_SERVER, mesh_gbit * 1e9),
        Cables(one_end, other_end, port_gbit * 1e9, NETWORK_LATENCY_NS),
    )
    stray = _counted("Edges that name a node that is not listed, left out", wiring.stray_edges)
    return replace(fabric, notices=(*stray, *guesses, *upper.notices))


def _unfold(wiring: Wiring, leaves: dict[str, int], first: int) -> _Upper:
    spines = _numbered(wiring.spines, first)
    uplinks = {node: wiring.next_to(leaf, spines) for leaf, node in leaves.items()}
    pairs = [(leaf, spines[its[-1]]) for leaf, its in uplinks.items() if its]
    remedy = "Name its cross-connects, as in lld.json:crosses=FILE, to fold it instead."
    if not pairs:
        raise InputError(f"Unfolding yields no link between a leaf and a spine. {remedy}")
    several = sum(len(its) > 1 for its in uplinks.values())
    notices = _counted("Leaves with several edges to spines, of which the last is kept", several)
    roles = [Role.SPINE] * len(spines)
    if oxc := next(iter(wiring.oxcs), None):
        joined = sorted({spines[spine] for spine in wiring.next_to(oxc, spines)})
        if not joined:
            raise InputError(f"Unfolding yields no link between a spine and {oxc:.40}. {remedy}")
        roles.append(Role.OXC)
        pairs += [(spine, first + len(spines)) for spine in joined]
        notices.append(
            f"Unfolded: the first OXC of {len(wiring.oxcs)} acts as a packet switch. "
            "Add :crosses=FILE to apply cross-connects."
        )
    return _Upper(roles, pairs, notices)


def _fold(wiring: Wiring, leaves: dict[str, int], crosses: set[Cross]) -> _Upper:
    sides = [
        tuple(frozenset(leaves[leaf] for leaf in wiring.behind(port, leaves)) for port in cross)
        for cross in crosses
    ]
    check_size(0, cables=sum(len(ones) * len(others) for ones, others in set(sides)))
    pairs = {(min(p), max(p)) for both in set(sides) for p in product(*both) if p[0] != p[1]}
    if not pairs:
        raise InputError(
            f"None of the {len(crosses):,} cross-connects joins two of its leaves. "
            "Check that the two files belong together."
        )
    idle = sum(not all(both) for both in sides)
    notices = _counted("Cross-connects with a port that reaches no leaf, left out", idle)
    if len(pairs) > len(crosses) - idle:
        notices.append(
            f"Folded: {len(pairs):,} links at full rate stand for {len(crosses) - idle:,} "
            "cross-connects, so traffic that would share a circuit does not."
        )
    return _Upper([], sorted(pairs), notices)


def _rates(wiring: Wiring) -> tuple[str, int, int, list[str]]:
    """The NPU's type, the rates of its mesh and of all other links, and what was guessed."""
    types = [server.chassis_topo.partition("_")[0] for server in wiring.servers.values()]
    npu = re.sub(r"\W", "", types[0])[:40]
    ports = (str(port.port_id) for leaf in wiring.leaves.values() for port in leaf.port_id_list)
    named = re.match(r"([1-9]\d{0,5})GE", next(ports, ""), re.ASCII)
    guesses = {
        f"The NPU type {npu!r} is unknown: its mesh gets {_OTHER_MESH_GBIT} Gbit/s.": (
            npu not in _MESH_GBIT
        ),
        f"The servers differ in type: all are taken to be {npu}.": len(set(types)) > 1,
        f"The first leaf port names no rate: links get {_OTHER_PORT_GBIT} Gbit/s.": not named,
    }
    port_gbit = int(named[1]) if named else _OTHER_PORT_GBIT
    return npu, _MESH_GBIT.get(npu, _OTHER_MESH_GBIT), port_gbit, [g for g in guesses if guesses[g]]


def _numbered(names: Iterable[str], first: int) -> dict[str, int]:
    return {name: node for node, name in enumerate(names, first)}


def _counted(what: str, count: int) -> list[str]:
    return [f"{what}: {count:,}."] if count else []
