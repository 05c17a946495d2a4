"""A trace's collectives, matched once for all the analyses that ask."""

from weakref import WeakKeyDictionary

from hta_replay.collectives.match import Collectives, match_collectives
from hta_replay.trace.model import Trace

_KEPT: WeakKeyDictionary[Trace, list[Collectives]] = WeakKeyDictionary()


def matched(trace: Trace) -> list[Collectives]:
    """Kept as long as the trace is, so it must not be changed."""
    if trace not in _KEPT:
        _KEPT[trace] = match_collectives(trace)
    return _KEPT[trace]
