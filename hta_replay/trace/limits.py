"""Bounds on one trace file, so that a damaged or hostile one can't take all memory or time."""

from hta_replay.limits import Limit

EVENT_BYTES = Limit("HTA_REPLAY_MAX_EVENT_BYTES", 16 * 10**6, "bytes")
METADATA_BYTES = Limit("HTA_REPLAY_MAX_METADATA_BYTES", 64 * 10**6, "bytes")
NESTING = Limit("HTA_REPLAY_MAX_NESTING", 1000, "levels of nesting")
TRACE_BYTES = Limit("HTA_REPLAY_MAX_TRACE_BYTES", 100 * 10**9, "bytes of JSON")
EXPANSION = Limit("HTA_REPLAY_MAX_EXPANSION", 200, "bytes of JSON for each compressed byte")

_ANY_EXPANSION_BELOW = 500 * 10**6


def check_size(json_bytes: int, stored_bytes: int | None) -> None:
    """With what has been read so far. `stored_bytes` is None where that can't be told."""
    TRACE_BYTES.check(json_bytes, "it")
    if stored_bytes and json_bytes > _ANY_EXPANSION_BELOW:
        EXPANSION.check(json_bytes / stored_bytes, "it")
