"""`Limit`: a bound on the size of an input, which an environment variable can raise."""

import math
import os
from typing import NamedTuple

from hta_replay.errors import InputError


class Limit(NamedTuple):
    variable: str
    default: int
    unit: str  # plural

    @property
    def most(self) -> int:
        text = os.environ.get(self.variable, "").strip() or str(self.default)
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 1 <= value < 2**62:
            raise InputError(f"{self.variable} is {text!r:.40}. Give a number, such as 5e9.")
        return int(value)

    def check(self, count: float, subject: str = "It") -> None:
        """`count` may be of what has been seen so far."""
        if count > self.most:
            raise InputError(
                f"{subject} has more than the limit of {self.most:,} {self.unit}. "
                f"To allow more, set {self.variable}."
            )
