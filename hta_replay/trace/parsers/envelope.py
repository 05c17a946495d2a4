"""The text around the events: where their array begins, and the keys before and after it."""

import codecs
import re
from typing import Any

import msgspec
import orjson

from hta_replay.errors import InputError
from hta_replay.trace.columns import ColumnBuilder
from hta_replay.trace.files import TraceReader
from hta_replay.trace.metadata import METADATA_KEYS
from hta_replay.trace.repair import salvage_metadata
from hta_replay.trace.schema import DECODE_ERRORS

MAX_HEAD_BYTES = 256 << 20

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_STRING = re.compile(rb'"(?:[^"\\\n]|\\.)*+"')
_ADVICE = "Expected the JSON that torch.profiler's export_chrome_trace writes."


class NotATraceError(InputError):
    """Sound JSON of another kind, which a folder of traces may well hold too."""


def read_head(reader: TraceReader, builder: ColumnBuilder, block_bytes: int) -> tuple[bytes, int]:
    """Read up to the events' opening bracket. Returns what was read past it, and its offset."""
    text = b""
    while len(text) < MAX_HEAD_BYTES and (more := reader.read(max(block_bytes, len(text), 4))):
        text += more
        content = text.removeprefix(codecs.BOM_UTF8).lstrip()
        skipped = len(text) - len(content)
        if content.startswith(b"["):
            return content[1:], skipped + 1
        if content and not content.startswith(b"{"):
            raise InputError(f"is not JSON: at byte {skipped} stands {content[:12]!r}. {_ADVICE}")
        for key in _EVENTS_KEY.finditer(content):
            if _is_top_level(content[: key.start()]):
                _add_metadata(content[: key.end()] + b"]}", builder)
                return content[key.end() :], skipped + key.end()
    raise _why_no_events(text.removeprefix(codecs.BOM_UTF8))


def read_tail(tail: bytes, builder: ColumnBuilder) -> None:
    """Take in what follows the events' closing bracket."""
    if place := _EVENTS_KEY.search(tail):
        raise InputError(
            f"holds a second traceEvents list, {place.start():,} bytes after the first one's end. "
            "If traces were joined, give them as separate files."
        )
    if tail.strip():
        _add_metadata(b'{"traceEvents":[]' + tail, builder)


def _is_top_level(before: bytes) -> bool:
    structure = _STRING.sub(b"", before)
    return structure.count(b"{") - structure.count(b"}") <= 1


def _add_metadata(text: bytes, builder: ColumnBuilder) -> None:
    try:
        builder.metadata |= msgspec.json.decode(text, type=dict[str, Any])
    except DECODE_ERRORS:
        builder.metadata |= salvage_metadata(text, METADATA_KEYS)
        builder.damage.broken_metadata = True


def _why_no_events(text: bytes) -> InputError:
    if not text.strip():
        return InputError("is empty (0 bytes of JSON). The job may have ended before it wrote it.")
    if len(text) >= MAX_HEAD_BYTES:
        return InputError(f"has no traceEvents in its first {MAX_HEAD_BYTES >> 20} MB. {_ADVICE}")
    try:
        keys = ", ".join(list(orjson.loads(text))[:5])[:200] or "none"
    except orjson.JSONDecodeError as error:
        return InputError(
            f"breaks at line {error.lineno}, column {error.colno} ({error.msg}) "
            f"and has no traceEvents list. {_ADVICE}"
        )
    return NotATraceError(f"has no traceEvents list (its keys: {keys}). {_ADVICE}")
