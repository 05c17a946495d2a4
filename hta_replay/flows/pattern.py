"""`Pattern`: the flows of one algorithm among one set of ranks, whatever the buffer's size."""

from enum import IntEnum
from typing import NamedTuple

from hta_replay.arrays import Floats, Ints

SIMAI_OPS = {"reduce_scatter": 1, "all_gather": 2, "all_reduce": 3, "all_to_all": 4}  # others: 0


class Connection(IntEnum):
    """SimAI's `conn_type`."""

    RING = 0
    PXN_INIT = 1
    PXN = 2
    NVLS = 3
    NVLS_TREE = 4
    TREE_INIT = 5


class Pattern(NamedTuple):
    # By flow, parents before their children
    source: Ints  # a node of the fabric: a GPU, or an NVSwitch
    destination: Ints
    share: Floats  # of the full buffer
    channel: Ints
    step: Ints
    connection: Ints
    # By dependency: the flow `child` is sent once the flow `parent` has arrived
    parent: Ints
    child: Ints
