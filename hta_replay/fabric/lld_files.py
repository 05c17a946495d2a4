"""The two files of an optical fabric: the inventory (`lld.json`) and its cross-connects."""

import re
from collections import defaultdict
from collections.abc import Container
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from hta_replay.errors import InputError
from hta_replay.fabric.files import errors_about, read_text

_OXC_INDEX = re.compile(r"\(\d+\)$")
_Document = TypeVar("_Document")

End = tuple[str, str]  # a node and one of its ports
Cross = tuple[End, End]


class Port(Struct):
    port_id: str | int


class Node(Struct):
    node_id: str
    chassis_topo: str = ""
    port_id_list: list[Port] = []


class Edge(Struct):
    a_node_id: str
    b_node_id: str
    a_node_port_id: str | int = ""
    b_node_port_id: str | int = ""

    @property
    def ends(self) -> tuple[End, End]:
        return _end(self.a_node_id, self.a_node_port_id), _end(self.b_node_id, self.b_node_port_id)


class Inventory(Struct):
    server_nodes: list[Node]
    leaf_nodes: list[Node]
    edges: list[Edge]
    spine_nodes: list[Node] = []
    oxc_nodes: list[Node] = []


class _InventoryFile(Struct):
    topology: Inventory


class _Order(Struct):
    node_ip: str
    a_port_id: str | int
    b_port_id: str | int


class _Orders(Struct):
    del_oper_info_list: list[_Order] = []
    add_oper_info_list: list[_Order] = []


class _Response(Struct):
    oxc_oper_orders: _Orders | None = None


class _CrossesFile(_Response):
    """The controller's response, bare or beside the cross-connects that resulted."""

    crosses: list[tuple[str, str | int, str | int]] = []
    raw_response: _Response = msgspec.field(default_factory=_Response)


class Wiring:
    """The edges between listed nodes, as look-ups in the order of the file."""

    def __init__(self, inventory: Inventory) -> None:
        self.servers, self.leaves, self.spines, self.oxcs = kinds = [
            _by_number(nodes)
            for nodes in (
                inventory.server_nodes,
                inventory.leaf_nodes,
                inventory.spine_nodes,
                inventory.oxc_nodes,
            )
        ]
        listed = set(chain(*kinds))
        self._next_to: defaultdict[str, list[str]] = defaultdict(list)
        self._at_port: defaultdict[End, list[str]] = defaultdict(list)
        self.stray_edges = 0
        for one, other in (edge.ends for edge in inventory.edges):
            if one[0] not in listed or other[0] not in listed:
                self.stray_edges += 1
                continue
            for near, (far, _) in (one, other), (other, one):
                self._next_to[near[0]].append(far)
                self._at_port[near].append(far)

    def next_to(self, node: str, among: Container[str]) -> list[str]:
        return [other for other in self._next_to[node] if other in among]

    def behind(self, port: End, leaves: Container[str]) -> set[str]:
        """The leaves that an OXC's port reaches, directly or through a spine."""
        near = self._at_port[port]
        beyond = (self.next_to(node, leaves) for node in near if node in self.spines)
        return {node for node in chain(near, *beyond) if node in leaves}


def read_inventory(path: Path) -> Wiring:
    return Wiring(_decode(path, _InventoryFile, "an lld.json inventory").topology)


def read_crosses(path: Path) -> set[Cross]:
    file = _decode(path, _CrossesFile, "a file of cross-connects")
    orders = file.oxc_oper_orders or file.raw_response.oxc_oper_orders or _Orders()
    deleted, added = (
        {_cross(order.node_ip, order.a_port_id, order.b_port_id) for order in listed}
        for listed in (orders.del_oper_info_list, orders.add_oper_info_list)
    )
    return {_cross(*cross) for cross in file.crosses} - deleted | added


def _by_number(nodes: list[Node]) -> dict[str, Node]:
    """So that `server#2` comes before `server#10`, and 10.0.0.9 before 10.0.0.10."""
    by_id = {_bare_id(node.node_id): node for node in nodes}
    order = sorted(by_id, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return {name: by_id[name] for name in order}


def _bare_id(node_id: str) -> str:
    return _OXC_INDEX.sub("", node_id)


def _end(node_id: str, port: str | int) -> End:
    return _bare_id(node_id), str(port)


def _cross(oxc: str, *ports: str | int) -> Cross:
    one, other = sorted(_end(oxc, port) for port in ports)
    return one, other


def _decode(path: Path, kind: type[_Document], what: str) -> _Document:
    with errors_about(path):
        try:
            return msgspec.json.decode(read_text(path), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"It is not {what}: {error}.") from error
