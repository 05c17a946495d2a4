"""A frame's rows as Python's own types, for JSON and templates."""

from typing import Any

import numpy as np
import pandas as pd


def records(frame: pd.DataFrame) -> list[Any]:
    """With None for what is missing."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def finite_records(frame: pd.DataFrame) -> list[Any]:
    """With None for what is endless too."""
    numbers = frame.select_dtypes(np.floating).items()
    return records(frame.assign(**{str(n): own.mask(np.isinf(own)) for n, own in numbers}))
