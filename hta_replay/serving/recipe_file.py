"""An srt-slurm file as plain values, with one of its variants applied."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hta_replay.errors import InputError
from hta_replay.fabric.yaml_text import entries, line_of, read_yaml

Values = dict[str, Any]  # text, None, lists and more of these

_NULLS = ("", "~", "null", "Null", "NULL")
_ZIPPED = re.compile(r"(zip_override_.*?)(?:\[(\d{1,9})\])?", re.ASCII)
_MOST_VARIANTS_NAMED = 8


def read_values(path: Path, variant: str | None) -> tuple[Values, list[str]]:
    """Also warnings."""
    if not isinstance(root := read_yaml(path), yaml.MappingNode):
        raise InputError("A recipe holds keys and values, among them resources and backend.")
    warnings: dict[str, None] = {}
    values = _plain(root, warnings)
    if "base" not in values:
        if variant:
            raise InputError(f"It has no variant {variant!r:.60}, as it has no key base.")
        return values, list(warnings)
    names = [name for name in values if name.startswith(("override_", "zip_override_"))]
    known = ", ".join(["base", *names[:_MOST_VARIANTS_NAMED]])
    known += ", ..." * (len(names) > _MOST_VARIANTS_NAMED)
    if names and not variant:
        warnings[f"Its base is described. Name a variant as in FILE:{names[0]} ({known})."] = None
    zipped = _ZIPPED.fullmatch(variant or "")
    name = zipped[1] if zipped else variant or "base"
    if name not in ("base", *names):
        raise InputError(f"It has no variant {name!r:.60}. Choose from {known}.")
    for key in "base", name:
        if not isinstance(values[key] or {}, dict):
            raise InputError(f"{key} must hold keys and values.")
    changes = {} if name == "base" else values[name] or {}
    if zipped:
        changes = _unzipped(changes, name, zipped[2])
    return _merged(values["base"] or {}, changes), list(warnings)


def _plain(node: yaml.Node, warnings: dict[str, None]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.value in _NULLS and not node.style else node.value
    if not isinstance(node, yaml.MappingNode):
        return [_plain(item, warnings) for item in node.value]
    own: Values = {}
    inherited: Values = {}
    for key, value in entries(node):
        plain = _plain(value, warnings)
        if key.value == "<<":
            for source in plain if isinstance(plain, list) else [plain]:
                if not isinstance(source, dict):
                    raise InputError(f"The << on line {line_of(key)} must name keys and values.")
                inherited = source | inherited
            continue
        if own.get(key.value, plain) != plain:
            warnings[f"{key.value:.60} is given again on line {line_of(key)}, which holds."] = None
        own[key.value] = plain
    return inherited | own


def _merged(base: Values, changes: Values) -> Values:
    """A null removes its key."""
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], value)
        else:
            merged[key] = value
    return merged


def _unzipped(changes: Values, name: str, index: str | None) -> Any:
    """Each list gives way to its item at `index`; a list of one holds for all."""
    lengths = set(_list_lengths(changes)) - {1} or {1}
    if len(lengths) > 1 or 0 in lengths:
        raise InputError(f"The lists in {name} must have one length, not {sorted(lengths)}.")
    (length,) = lengths
    if (index is None and length > 1) or int(index or 0) >= length:
        raise InputError(f"Choose from {name}[0] to {name}[{length - 1}].")

    def picked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: picked(item) for key, item in value.items()}
        return value[int(index or 0) % len(value)] if isinstance(value, list) else value

    return picked(changes)


def _list_lengths(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        yield len(value)
    elif isinstance(value, dict):
        for item in value.values():
            yield from _list_lengths(item)
