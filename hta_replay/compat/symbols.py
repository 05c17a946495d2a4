"""The table behind the integers in the `name` and `cat` columns."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hta_replay.arrays import Ints

_INNERMOST_BRACKETS = re.compile(r"<[^<>()]*>|\([^<>()]*\)")
_COPY_PREFIXES = ("Memcpy", "Memset", "hipMemcpy", "hipMemset", "dma")
_MOST_NESTING = 200


def shorten_name(name: str) -> str:
    """A function's name without return type, template arguments and parameters."""
    if name.startswith(_COPY_PREFIXES) or not ("<" in name or "(" in name):
        return name
    name = name.replace("->", "")
    for _ in range(_MOST_NESTING):
        name, removed = _INNERMOST_BRACKETS.subn("", name)
        if not removed:
            break
    return name.rpartition(" ")[2]


class TraceSymbolTable:
    def __init__(self, symbols: Iterable[str] = ()) -> None:
        self.sym_table = list(dict.fromkeys(symbols))
        self.sym_index = {symbol: number for number, symbol in enumerate(self.sym_table)}

    def get_sym_table(self) -> list[str]:
        return self.sym_table

    def get_sym_id_map(self) -> dict[str, int]:
        return self.sym_index

    get_sym_index = get_sym_id_map

    def get_sym_table_series(self) -> pd.Series:
        return pd.Series(self.sym_table)

    def get_sym_index_series(self) -> pd.Series:
        return pd.Series(self.sym_index)

    def find_matched_symbols(self, patterns: list[str]) -> list[str]:
        """The symbols that contain one of these texts."""
        return [symbol for symbol in self.sym_table if any(text in symbol for text in patterns)]

    def find_matches(self, patterns: list[str]) -> list[int]:
        return [self.sym_index[symbol] for symbol in self.find_matched_symbols(patterns)]

    def add_symbols_to_trace_df(self, trace_df: pd.DataFrame, col: str) -> None:
        """Replace the ids in a column by their text."""
        trace_df[col] = self.texts(trace_df[col].to_numpy())

    def decode_df(self, df: pd.DataFrame, create_new_columns: bool = True) -> None:
        for column in _coded(df, "name", "cat"):
            df[f"s_{column}" if create_new_columns else column] = self.texts(df[column].to_numpy())

    def add_text_columns(self, frame: pd.DataFrame, shorten: bool) -> None:
        for column in _coded(frame, "name", "cat", "user_annotation"):
            frame[f"s_{column}"] = self.texts(frame[column].to_numpy(), shorten)

    def texts(self, ids: Ints, shorten: bool = False) -> NDArray[Any]:
        """An id of -1 gives the empty text."""
        place, present = pd.factorize(ids)
        names = [self.sym_table[number] if number >= 0 else "" for number in present.tolist()]
        return np.array(list(map(shorten_name, names)) if shorten else names, dtype=object)[place]


def _coded(frame: pd.DataFrame, *columns: str) -> list[str]:
    return [name for name in columns if name in frame and frame[name].dtype.kind == "i"]
