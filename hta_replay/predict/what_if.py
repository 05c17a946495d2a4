"""`WhatIf`: the changes asked of a replay, and which events they apply to."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.errors import InputError
from hta_replay.trace.kinds import LAST_DEVICE_WORK, Kind, name_pattern
from hta_replay.trace.model import ProcessEvents

_KERNELS = (*(kind for kind in Kind if kind <= LAST_DEVICE_WORK), Kind.HOST_COMMUNICATION)
_KINDS_BY_PREFIX = {"kernel": _KERNELS, "op": (Kind.OPERATOR,), "": (*_KERNELS, Kind.OPERATOR)}
_PREFIXED = re.compile(r"(?:(kernel|op):(?!:))?(.*)", re.DOTALL)


class Scaling(NamedTuple):
    text: str
    pattern: re.Pattern[str]
    kinds: tuple[Kind, ...]
    factor: float

    def rows(self, events: ProcessEvents) -> Ints:
        return events.named(self.pattern.search, *self.kinds)


@dataclass(frozen=True)
class WhatIf:
    bandwidth: float
    scalings: tuple[Scaling, ...]

    @property
    def changes_nothing(self) -> bool:
        return self.bandwidth == 1 and all(scaling.factor == 1 for scaling in self.scalings)

    def factors(self, events: ProcessEvents, rows: Ints) -> Floats:
        """What each row's duration is multiplied by. Several patterns in one name all apply."""
        factors = np.ones(len(rows))
        for scaling in self.scalings:
            factors[np.isin(rows, scaling.rows(events))] *= scaling.factor
        return factors


def read_what_if(bandwidth: float, scale: Mapping[str, float]) -> WhatIf:
    if not isinstance(bandwidth, Real) or not 0 < bandwidth < math.inf:
        raise InputError(f"The bandwidth factor must be a number above 0, not {bandwidth!r}.")
    scalings = []
    for text, factor in scale.items():
        if not isinstance(factor, Real) or not 0 <= factor < math.inf:
            raise InputError(f"The factor for {text!r} must be a number from 0 up, not {factor!r}.")
        prefix, pattern = _PREFIXED.findall(text)[0]
        kinds = _KINDS_BY_PREFIX[prefix]
        scalings.append(Scaling(text, name_pattern(pattern), kinds, float(factor)))
    return WhatIf(float(bandwidth), tuple(scalings))
