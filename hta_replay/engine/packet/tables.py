"""Arrays of records whose fields are declared, and type-checked, as a class.

numba passes a record as one pointer, and a record's fields share cache lines.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Protocol, TypeVar, cast, get_args, overload

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

Index = Annotated[int, np.uint32]  # unsigned, which spares the check for counting from the end
Small = Annotated[int, np.int32]
Tiny = Annotated[int, np.int8]

unsigned = cast(Callable[[int], int], np.uint64)
signed = cast(Callable[[int], int], np.int64)

_Record = TypeVar("_Record")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Table(Protocol[_Record]):
    """A structured array: compiled code takes its rows, and Python its columns."""

    @overload
    def __getitem__(self, row: int, /) -> _Record: ...
    @overload
    def __getitem__(self, column: str, /) -> NDArray[Any]: ...
    @overload
    def __setitem__(self, row: int, record: _Record, /) -> None: ...
    @overload
    def __setitem__(self, column: str, values: ArrayLike, /) -> None: ...
    def __len__(self) -> int: ...


def table(record: type[_Record], rows: int, **columns: ArrayLike) -> Table[_Record]:
    """The fields are the annotations of `record`. Those without a column are 0."""
    array = np.zeros(rows, _dtype(cast(type, record)))
    for name, values in columns.items():
        array[name] = values
    return cast(Table[_Record], array)


def doubled(rows: Table[_Record]) -> Table[_Record]:
    array = np.asarray(rows)
    longer = np.zeros(2 * len(array), array.dtype)
    longer[: len(array)] = array
    return cast(Table[_Record], longer)


@cache
def _dtype(record: type) -> np.dtype[np.void]:
    fields = record.__annotations__.items()
    return np.dtype([(name, (kind, *get_args(kind))[-1]) for name, kind in fields], align=True)


def called(function: _Function) -> _Function:
    """Like `inlined`, for what is seldom needed: it stays a call, which keeps the loop small."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(_nrt=False, error_model="numpy", **wrappers)(function))
