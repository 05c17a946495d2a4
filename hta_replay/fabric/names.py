"""Nodes by name: a role and a number from 0 within it, such as `gpu12` or `spine3`."""

import re

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.errors import InputError
from hta_replay.fabric.model import Role

_NAME = re.compile(r"([a-z]+) ?(\d{0,9})", re.ASCII)


class NodeNames:
    def __init__(self, node_role: Ints) -> None:
        self._role = node_role
        self.nodes_by_role = {
            Role(role): np.flatnonzero(node_role == role) for role in np.unique(node_role)
        }

    def name(self, node: int) -> str:
        role = Role(self._role[node])
        return f"{role.name.lower()}{np.searchsorted(self.nodes_by_role[role], node)}"

    def nodes(self, name: str) -> Ints:
        """Without a number, all nodes of the role."""
        match = _NAME.fullmatch(name.lower())
        for role, nodes in self.nodes_by_role.items():
            if match and match[1] == role.name.lower() and int(match[2] or 0) < len(nodes):
                return nodes[[int(match[2])]] if match[2] else nodes
        known = ", ".join(self.span(role) for role in self.nodes_by_role)
        raise InputError(f"There is no node {name!r:.40}. The fabric has {known}.")

    def span(self, role: Role) -> str:
        nodes = self.nodes_by_role[role]
        return " to ".join(self.name(node) for node in np.unique(nodes[[0, -1]]))
