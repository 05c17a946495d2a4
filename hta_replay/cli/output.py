"""Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from hta_replay.report.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_WARNINGS = 8


def print_summary(
    summary: dict[str, Any],
    screen: Callable[[dict[str, Any]], Iterable["RenderableType"]],
    as_json: bool,
) -> None:
    for warning in summary["warnings"][:_MOST_WARNINGS]:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if more := len(summary["warnings"][_MOST_WARNINGS:]):
        print(f"warning: {more:,} more; --json lists them all.", file=sys.stderr)
    if as_json:
        print(json.dumps(summary, indent=2, allow_nan=False))
        return
    from rich.console import Console, Group

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    Console().print(Group(*screen(summary)))


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
