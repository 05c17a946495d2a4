"""How far a batch is: a bar on a terminal, and a line now and then in a log."""

import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from hta_replay.archive.feed import Feed
from hta_replay.archive.shelf import Rows

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0
_RATE_SAMPLES = 300


class Progress:
    def __init__(self, table: str, noun: str, enabled: bool) -> None:
        self._table, self._noun = table, noun
        self._console = Console(stderr=True)
        self._live: Live | None = None
        self._done = self._failed = 0
        self._due = time.monotonic() + _QUIET_SECONDS if enabled else float("inf")
        self._samples = deque([(time.monotonic(), 0)], _RATE_SAMPLES)

    def show(self, rows: Rows, feed: Feed, slots: int) -> None:
        if rows:
            self._done += len(rows[self._table])
            self._failed += len(rows[self._table]) - rows[self._table]["cause"].null_count
        if (now := time.monotonic()) < self._due or (slots and not self._done and not feed.listed):
            return
        watched = self._console.is_terminal or self._console.is_jupyter
        if not watched and slots and not self._done and now < self._samples[0][0] + _LOG_SECONDS:
            return  # the first line is to have a rate
        self._samples.append((now, self._done))
        self._due = now + (_REDRAW_SECONDS if watched else _LOG_SECONDS)
        text = self._text(feed) if slots else "Waiting for a worker to join the scheduler"
        if not watched:
            self._console.print(text, highlight=False, soft_wrap=True)
            return
        if self._live is None:
            self._live = Live(console=self._console, transient=True, auto_refresh=False)
            self._live.start()
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(feed.listed if feed.ended else None, self._done, width=20), text)
        self._live.update(line, refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _text(self, feed: Feed) -> str:
        (since, before), (now, done) = self._samples[0], self._samples[-1]
        rate, more = (done - before) / (now - since), "" if feed.ended else "+"
        left = f"{timedelta(seconds=round((feed.listed - done) / rate))}{more}" if rate else "?"
        return (
            f"{done:,} of {feed.listed:,}{more} {self._noun}, {self._failed:,} failed, "
            f"{rate:,.1f}/s, ETA {left}"
        )
