"""Mend the JSON that Kineto's string formatting gets wrong.

Known faults: bare quotes, line breaks and backslashes inside strings, invalid UTF-8, keys without
a value, and bare `inf` or `nan`.
"""

import json
import re
from typing import Any

from hta_replay.trace.limits import NESTING
from hta_replay.trace.schema import EVENT_KEYS

_OUTSIDE_STRINGS = re.compile(r'["{}\[\]]|:(?=\s*[,}])|-?(?i:infinity|inf|nan)\b')
_KEY = re.compile(r'"(?:[^"\\]++|\\.)*+"(?=\s*:)|".*?"(?=\s*:)')

# A quote ends a string only if what follows can continue the JSON at that place.
_ANY_KEY = r'\s*,\s*"[^"\n]*"\s*:'
_ENDS_EVENT_FIELD = re.compile(rf'"(?=\s*,\s*"(?:{EVENT_KEYS})"\s*:|\s*}}\s*$)')
_ENDS_VALUE = re.compile(rf'"(?={_ANY_KEY}|\s*}}(?:{_ANY_KEY}|\s*,\s*{{|\s*[}}\]]|\s*$))')
_ENDS_ITEM = re.compile(r'"(?=\s*,\s*["\[{\d]|\s*\]\s*[,}\]])')
_WELL_FORMED_VALUE = re.compile(rf'"(?:[^"\\]++|\\.)*+"(?={_ANY_KEY})', re.DOTALL)

# Python's decoders recurse, so lists and objects below this level are emptied.
_LEVELS_KEPT = 100


def repair_event(broken: bytes) -> bytes:
    """A best attempt at valid JSON. The caller finds out by decoding it."""
    return _repair(broken.decode(errors="replace")).encode()


def _repair(text: str) -> str:
    pieces: list[str] = []
    open_brackets: list[str] = []
    position, most_levels = 0, NESTING.most
    while token := _OUTSIDE_STRINGS.search(text, position):
        between, found = text[position : token.start()], token[0]
        position, level = token.end(), len(open_brackets)
        if level > most_levels:
            NESTING.check(level, "its JSON")
        if found == '"':
            in_object = open_brackets[-1:] == ["{"]
            is_key = in_object and not between.rstrip().endswith(":")
            if is_key and (key := _KEY.match(text, token.start())):
                position = key.end()
            else:
                position = _string_end(text, token.start(), in_object, len(open_brackets))
            found = _valid_string(text[token.start() : position])
        elif found in "{[":
            open_brackets.append(found)
        elif found in "}]":
            del open_brackets[-1:]
        else:
            found = ":null" if found == ":" else f'"{found}"'
        if level <= _LEVELS_KEPT:
            pieces += between, found
        elif len(open_brackets) == _LEVELS_KEPT:
            pieces.append(found)
    return "".join([*pieces, text[position:]])


def _string_end(text: str, start: int, in_object: bool, depth: int) -> int:
    if not in_object:
        closing = _ENDS_ITEM.search(text, start + 1)
    elif depth > 1:
        closing = _WELL_FORMED_VALUE.match(text, start) or _ENDS_VALUE.search(text, start + 1)
    else:
        closing = _WELL_FORMED_VALUE.match(text, start) or _ENDS_EVENT_FIELD.search(text, start + 1)
    return closing.end() if closing else len(text)


def _valid_string(quoted: str) -> str:
    try:
        content: str = json.loads(quoted, strict=False)
    except ValueError:
        content = quoted[1:-1]  # never escaped at all, so every character stands for itself
    return json.dumps(content.encode(errors="replace").decode())


def salvage_metadata(broken: bytes, keys: tuple[str, ...]) -> dict[str, Any]:
    """The values of those `keys` that can still be read in text that is no valid JSON."""
    text = broken.decode(errors="replace")
    decoder = json.JSONDecoder(strict=False)
    found = {}
    for key in keys:
        if match := re.search(rf'"{key}"\s*:\s*', text):
            for attempt in (str, _repair):
                try:
                    value = decoder.raw_decode(attempt(text[match.end() :]))[0]
                    whole_pairs = json.dumps(value, ensure_ascii=False).encode(errors="replace")
                    found[key] = json.loads(whole_pairs)
                    break
                except (ValueError, RecursionError):
                    continue
    return found
