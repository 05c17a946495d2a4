"""Read a block event by event: keep the sound ones, repair the broken ones, count the rest."""

import json
import re
from contextlib import suppress
from itertools import islice

from hta_replay.trace.columns import ColumnBuilder
from hta_replay.trace.repair import repair_event
from hta_replay.trace.schema import DECODE_ERRORS, EVENT_KEYS, Event

_SEPARATOR = re.compile(r"[ \t\r\n,]*")
# Neither can stand inside a valid string, whose quotes are escaped.
_NEXT_EVENT = re.compile(rf'\}}(?=\s*,\s*(\{{\s*"(?:{EVENT_KEYS})"\s*:))')
_LAST_EVENT = re.compile(r'\}(?=\s*+,?\s*+\]\s*+(,\s*"[^"]*"\s*:|\}?\s*$))')
_ENDS_TO_TRY = 8

# Only to find where a value ends, so numbers of any size pass.
_scan = json.JSONDecoder(strict=False, parse_int=len, parse_float=len).raw_decode


def salvage_events(
    block: bytes, offset: int, builder: ColumnBuilder, at_end_of_file: bool
) -> tuple[int, bool]:
    """Returns the bytes used, and whether the last of them closed the array of events."""
    text = block.decode("latin-1")  # one character a byte, so that positions agree
    found: list[tuple[bytes, list[Event]]] = []
    start = _skip_separators(text, 0)
    while start < len(text) and text[start] != "]":
        ends = _possible_ends(text, start, at_end_of_file)
        if not ends:
            break
        end = _decode_event(block, start, ends, offset, builder, found)
        start = _skip_separators(text, end)
    events = [event for _, decoded in found for event in decoded]
    builder.add(events, [b"[%b]" % source for source, _ in found])
    if text[start : start + 1] == "]":
        return start + 1, True
    if at_end_of_file:
        builder.damage.cut_off_at = offset + len(block)
        if start < len(text):
            _count_unreadable(block[start:], offset + start, builder)
    return start, False


def _skip_separators(text: str, position: int) -> int:
    separator = _SEPARATOR.match(text, position)
    return separator.end() if separator else position


def _possible_ends(text: str, start: int, at_end_of_file: bool) -> list[int]:
    """Where the event at `start` may end, likeliest first. None at all if more text is needed."""
    broken_at = start
    if text[start] == "{":
        try:
            return [_scan(text, start)[1]]
        except json.JSONDecodeError as error:
            broken_at = error.pos
        except RecursionError:
            pass
    following = (m for m in _NEXT_EVENT.finditer(text, start) if m.end(1) > broken_at)
    ends = [match.end() for match in islice(following, _ENDS_TO_TRY)]
    if len(ends) < _ENDS_TO_TRY:
        if not at_end_of_file:
            return []
        last = _LAST_EVENT.finditer(text, max(start, broken_at - 1))
        ends += [match.end() for match in islice(last, _ENDS_TO_TRY)]
    if not ends and text[start] != "{":
        with suppress(json.JSONDecodeError, RecursionError):  # a whole list, of other values
            return [start + _scan("[" + text[start:])[1] - len("[]")]
    return sorted(ends)


def _decode_event(
    block: bytes,
    start: int,
    ends: list[int],
    offset: int,
    builder: ColumnBuilder,
    found: list[tuple[bytes, list[Event]]],
) -> int:
    """Append the event that begins at `start` to `found`, with its text, if it can be had.

    Returns its end.
    """
    damage = builder.damage
    if decoded := _decode(block[start : ends[0]], builder):
        found.append((block[start : ends[0]], decoded))
        return ends[0]
    for end in ends:
        text = block[start:end]
        # A repair that spans two events would pass one off as part of the other's name.
        repaired = repair_event(text) if text.count(b'"ph"') <= 1 else b""
        decoded = _decode(repaired, builder)
        if decoded and all(map(_is_plausible, decoded)):
            found.append((repaired, decoded))
            damage.first_repaired_at = damage.first_repaired_at or offset + start
            damage.repaired += 1
            return end
    _count_unreadable(block[start : ends[0]], offset + start, builder)
    return ends[0]


def _is_plausible(event: Event) -> bool:
    """False if a repair made other fields a part of the phase or the category."""
    return len(str(event.ph)) == 1 and '"' not in str(event.cat)


def _decode(text: bytes, builder: ColumnBuilder) -> list[Event]:
    try:
        return builder.decoder.decode(b"[" + text + b"]")
    except DECODE_ERRORS:
        return []


def _count_unreadable(text: bytes, offset: int, builder: ColumnBuilder) -> None:
    builder.damage.count_unreadable(max(1, text.count(b'"ph"')), offset)
