"""What pandas' `groupby(...).describe()` gives, without its Python call for each group."""

from typing import Any

import numpy as np
import pandas as pd


def describe(table: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
    groups = table[column].astype(np.float64).groupby([table[key] for key in keys])
    quartiles = {f"{percent}%": groups.quantile(percent / 100) for percent in (25, 50, 75)}
    moments = {"count": groups.count(), "mean": groups.mean(), "std": groups.std()}
    columns: dict[str, Any] = {**moments, "min": groups.min(), **quartiles, "max": groups.max()}
    values = {name: each.to_numpy(np.float64) for name, each in columns.items()}
    return pd.DataFrame(values, index=columns["count"].index)
