"""The decorator for functions that numba compiles, and the notice that it is doing so."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compile on first call. numba caches beside the source, or else in the user's cache folder."""
    try:
        return cast(_Function, numba.njit(cache=True)(function))
    except RuntimeError:  # neither place can be written
        return cast(_Function, numba.njit(function))


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """numba sends this event only when it finds nothing in its cache."""

    given = False

    def on_start(self, compilation: Any) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if not self.given and module.startswith("hta_replay."):
            self.given = True
            logging.getLogger("hta_replay").warning(
                "Compiling the replay engine, which takes up to 30 s. Later runs use the cache."
            )

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
