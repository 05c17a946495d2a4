"""Process groups: which ranks take part in a collective."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hta_replay.trace.metadata import Metadata

_WHOLE_LIST = re.compile(r"\[\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]")
_CUT_LIST = re.compile(r"\[\s*(\d{1,9})\s*,\s*(\d{1,9})\s*,.*\.\.\.")
# By the descriptions that Megatron and DeviceMesh give. The first pattern found decides.
_ROLES = {
    r"expert_data|(^|_)(edp|dp_ep|ep_dp)(_|$)": "ep_dp",
    r"data_parallel|(^|_)(dp|ddp|fsdp|hsdp|replicate)(_|$)": "dp",
    r"tensor_(model_)?parallel|(^|_)tp(_|$)": "tp",
    r"pipeline|(^|_)pp(_|$)": "pp",
    r"expert|(^|_)ep(_|$)": "ep",
}


class Group(NamedTuple):
    name: str
    ranks: Sequence[int]  # empty if not known
    size: int
    assumed: bool  # the trace names no group, so it is taken to be the whole job
    role: str = ""  # the kind of parallelism that its description names


def whole_job(world_size: int, backend: str) -> Group:
    return Group(backend, range(world_size), world_size, assumed=True)


def named_group(name: str, ranks: str, size: int, metadata: Metadata, world_size: int) -> Group:
    """The group behind a kernel's arguments, any of which may be missing or cut short."""
    members: Sequence[int] = metadata.groups.get(name, ())
    if not members and _WHOLE_LIST.fullmatch(ranks):
        members = tuple(map(int, ranks[1:-1].split(",")))
    if not members and size > 0 and (cut := _CUT_LIST.match(ranks)):
        # Kineto writes the list only for evenly spaced ranks.
        first, stride = int(cut[1]), max(1, int(cut[2]) - int(cut[1]))
        members = range(first, first + min(size, world_size) * stride, stride)
    if not members and size == world_size:
        members = range(world_size)
    role = _role(metadata.group_descriptions.get(name, ""))
    return Group(name, _canonical(members), len(members) or max(size, 0), False, role)


def _role(description: str) -> str:
    return next((role for text, role in _ROLES.items() if re.search(text, description.lower())), "")


def _canonical(ranks: Sequence[int]) -> Sequence[int]:
    """A range where one fits, so that ranks which spell a group differently agree on it."""
    if isinstance(ranks, range) or not ranks:
        return ranks
    even = range(ranks[0], ranks[-1] + 1, max(1, ranks[1] - ranks[0]) if len(ranks) > 1 else 1)
    return even if len(even) == len(ranks) and tuple(even) == ranks else ranks
