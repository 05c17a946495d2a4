"""The text around the events: where their array begins, and the keys before and after it."""

import codecs
import re
from typing import Any, NamedTuple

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
_INTERVAL = re.compile(rb'"ph"\s*:\s*"X"')
_STRING = re.compile(rb'"(?:[^"\\\n]|\\.)*+"')
_ADVICE = "Expected the JSON that torch.profiler's export_chrome_trace writes."


class NotATraceError(InputError):
    """Sound JSON of another kind, which a folder of traces may well hold too."""


class Head(NamedTuple):
    rest: bytes  # what was read past the events' opening bracket
    offset: int  # of `rest` in the file
    bare: bool  # the file is the array alone, without an object around it


def read_head(reader: TraceReader, builder: ColumnBuilder, block_bytes: int) -> Head:
    """Take in what stands before the events."""
    text = b""
    while len(text) < MAX_HEAD_BYTES and (more := reader.read(max(block_bytes, len(text), 4))):
        text += more
        content = text.removeprefix(codecs.BOM_UTF8).lstrip()
        skipped = len(text) - len(content)
        if content.startswith(b"["):
            return Head(content[1:], skipped + 1, bare=True)
        if content and not content.startswith(b"{"):
            raise InputError(f"is not JSON: at byte {skipped} stands {content[:12]!r}. {_ADVICE}")
        for key in _EVENTS_KEY.finditer(content):
            if not _is_nested(content[: key.start()]):
                _add_metadata(content[: key.end()] + b"]}", builder)
                return Head(content[key.end() :], skipped + key.end(), bare=False)
    raise _why_no_events(text.removeprefix(codecs.BOM_UTF8))


def read_tail(tail: bytes, offset: int, head: Head, builder: ColumnBuilder) -> None:
    """Take in what follows the events' closing bracket, from byte `offset` of the file."""
    for key in _EVENTS_KEY.finditer(tail):
        if _braces_opened(tail[: key.start()]) <= head.bare:
            raise InputError(
                f"holds a second traceEvents list, at byte {offset + key.start():,}. "
                "If traces were joined, give them as separate files."
            )
    if head.bare and not tail.strip():
        return
    sound = _add_metadata(b'{"traceEvents":[]' + tail, builder)
    # Damage can close the array early, and leave events outside it.
    if not sound and (outside := _INTERVAL.search(tail)):
        builder.damage.count_unreadable(len(_INTERVAL.findall(tail)), offset + outside.start())


def _is_nested(before: bytes) -> bool:
    """Whether a key after this text is an inner object's. In damaged text, braces prove nothing."""
    if _braces_opened(before) <= 1:
        return False
    try:
        orjson.loads(before)
    except orjson.JSONDecodeError as error:
        return error.pos >= len(error.doc.rstrip()) - 1
    return False


def _braces_opened(text: bytes) -> int:
    structure = _STRING.sub(b"", text)
    return structure.count(b"{") - structure.count(b"}")


def _add_metadata(text: bytes, builder: ColumnBuilder) -> bool:
    """Returns whether the text was valid."""
    try:
        builder.metadata |= msgspec.json.decode(text, type=dict[str, Any])
    except DECODE_ERRORS:
        builder.metadata |= salvage_metadata(text, METADATA_KEYS)
        builder.damage.broken_metadata = True
        return False
    return True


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
