"""The names of operations and algorithms, however a user spells them."""

import re
from collections.abc import Sequence

from hta_replay.errors import InputError
from hta_replay.flows.algorithms import ALGORITHMS


def operation_spelled(text: str) -> str:
    """One that nccl-tests could time, also by its program's name, such as `alltoall_perf`."""
    timed = [operation for operation in ALGORITHMS if operation not in ("barrier", "recv")]
    return _spelled(text.lower().removesuffix("_perf"), timed, "There is no collective")


def algorithm_spelled(text: str, operation: str) -> str:
    """Also as `NCCL_ALGO` has it, such as `NVLSTree`."""
    return _spelled(text, ALGORITHMS[operation], f"{operation} has no algorithm")


def _spelled(text: str, names: Sequence[str], problem: str) -> str:
    plain = re.sub(r"[-_\s]", "", text.lower())
    for name in names:
        if name.replace("_", "") == plain:
            return name
    raise InputError(f"{problem} {text!r:.60}. Choose from {', '.join(names)}.")
