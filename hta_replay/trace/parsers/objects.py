"""The `json` and `ijson` parsers, which go through Python objects.

They read sound files only. On anything else they raise `UnsoundError`, and the loader hands the
file to the batched parser, so that repair and error messages exist once.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import ijson
import msgspec
import orjson

from hta_replay.trace.columns import ColumnBuilder
from hta_replay.trace.files import TraceReader
from hta_replay.trace.schema import DECODE_ERRORS, quote_long_times

_EVENTS_PER_BATCH = 256
_encode = msgspec.json.Encoder(decimal_format="number").encode
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class UnsoundError(Exception):
    """The file is not one valid JSON document that holds a list of valid events."""


def parse_whole(reader: TraceReader, builder: ColumnBuilder) -> None:
    """The whole file at once, with orjson."""
    try:
        document = orjson.loads(quote_long_times(reader.read(2**62)))
    except orjson.JSONDecodeError as error:
        raise UnsoundError from error
    if isinstance(document, dict):
        builder.metadata = document
        document = document.pop("traceEvents", None)
    if not isinstance(document, list):
        raise UnsoundError
    _add_events(document, builder)


def parse_streaming(reader: TraceReader, builder: ColumnBuilder) -> None:
    """One event at a time, with ijson."""
    try:
        tokens = ijson.basic_parse(_WithoutSurrogates(reader))
        _add_events(ijson.items(ijson.parse(_event_tokens(tokens, builder)), "item"), builder)
    except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:
        raise UnsoundError from error


class _WithoutSurrogates:
    """ijson turns half a surrogate pair into `?` and says nothing; such files need a warning."""

    def __init__(self, reader: TraceReader) -> None:
        self._reader = reader
        self._overlap = b""

    def read(self, size: int) -> bytes:
        text = self._reader.read(size)
        if _SURROGATE.search(self._overlap + text):
            raise UnsoundError
        self._overlap = text[-3:]
        return text


def _event_tokens(
    tokens: Iterator[tuple[str, Any]], builder: ColumnBuilder
) -> Iterator[tuple[str, Any]]:
    """The tokens of the array of events. All others are built into the metadata."""
    around = ijson.ObjectBuilder()
    depth = arrays = 0
    events_follow = True  # true at the start, for a file that is a bare array
    for token in tokens:
        if events_follow and token[0] == "start_array":
            arrays += 1
            yield token
            yield from _rest_of_array(tokens)
        else:
            around.event(*token)
            depth += (token[0] == "start_map") - (token[0] == "end_map")
        events_follow = depth == 1 and token == ("map_key", "traceEvents")
    if arrays != 1:
        raise UnsoundError
    builder.metadata = getattr(around, "value", None) or {}


def _rest_of_array(tokens: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    depth = 1
    for token in tokens:
        yield token
        depth += (token[0] == "start_array") - (token[0] == "end_array")
        if not depth:
            return


def _add_events(objects: Iterable[Any], builder: ColumnBuilder) -> None:
    remaining = iter(objects)
    while batch := list(islice(remaining, _EVENTS_PER_BATCH)):
        try:
            events = builder.decoder.decode(_encode(batch))
        except DECODE_ERRORS as error:
            raise UnsoundError from error
        builder.add(events)
