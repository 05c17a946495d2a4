"""A frame as an Arrow table and back, with its exact types and categories.

pandas' own conversion costs more than reading a small trace does, and its metadata is pandas' to
change.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa


@dataclass(frozen=True)
class Layout:
    """What an Arrow table doesn't say about the frame that it came from."""

    dtypes: dict[str, str]
    categories: dict[str, str]  # the dtype of each categorical column's categories
    indexed: bool  # the table's last column is the index


def to_table(frame: pd.DataFrame) -> tuple[pa.Table, Layout]:
    arrays = [_to_array(column) for _, column in frame.items()]
    dtypes = {str(name): dtype for name, dtype in frame.dtypes.items()}
    categories = {
        name: str(dtype.categories.dtype)
        for name, dtype in dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype)
    }
    plain_index = isinstance(frame.index, pd.RangeIndex) and frame.index.equals(
        pd.RangeIndex(len(frame))
    )
    index = [] if plain_index else [pa.array(frame.index)]
    table = pa.table([*arrays, *index], names=[*dtypes, *["__index__"] * len(index)])
    return table, Layout({n: str(d) for n, d in dtypes.items()}, categories, not plain_index)


def _to_array(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.CategoricalDtype) and not len(column.dtype.categories):
        return pa.nulls(len(column), pa.dictionary(pa.int8(), pa.string()))
    return pa.array(column, from_pandas=True)


def to_frame(table: pa.Table, layout: Layout) -> pd.DataFrame:
    arrays = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    index = pd.Index(_owned(arrays.pop())) if layout.indexed else pd.RangeIndex(len(table))
    columns = {
        name: _categorical(array, layout.categories[name])
        if name in layout.categories
        else _values(array, dtype)
        for (name, dtype), array in zip(layout.dtypes.items(), arrays, strict=True)
    }
    return pd.DataFrame(columns, index=index, copy=False)


def _owned(array: pa.Array) -> Any:
    return array.to_numpy(zero_copy_only=False, writable=True)


def _values(array: pa.Array, dtype_name: str) -> Any:
    dtype = _dtype(dtype_name)
    if isinstance(dtype, np.dtype):
        return _owned(array).astype(dtype, copy=False)
    return dtype.__from_arrow__(array)


def _categorical(array: pa.Array, dtype_name: str) -> Any:
    if not pa.types.is_dictionary(array.type):  # Parquet gives only text back as a dictionary
        array = array.dictionary_encode()
    codes = _owned(array.indices.fill_null(-1) if array.null_count else array.indices)
    if len(array.dictionary):
        categories = pd.Index(_values(array.dictionary, dtype_name), dtype=_dtype(dtype_name))
        dtype = pd.CategoricalDtype(categories)
    else:
        dtype = _no_categories(dtype_name)
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


@lru_cache
def _no_categories(dtype_name: str) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index([], dtype=dtype_name))


@lru_cache
def _dtype(name: str) -> Any:
    return pd.api.types.pandas_dtype(name)
