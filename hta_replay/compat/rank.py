"""One rank's events in HTA's terms: its labels, its clock and its steps."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hta_replay.arrays import Ints
from hta_replay.compat.symbols import TraceSymbolTable
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import STEP_NAME, call_with, device_work, pick
from hta_replay.trace.model import ProcessEvents, Trace


class Rank:
    """Arrays are by row of `events`, and times in nanoseconds until `us` or `ts` converts them."""

    def __init__(
        self, trace: Trace, events: ProcessEvents, symbols: TraceSymbolTable, origin_ns: int
    ) -> None:
        self.number = events.process.rank
        self.events = events
        self.table = trace.events.iloc[events.rows]
        self.symbols = symbols
        self.origin_ns = origin_ns
        self.position: Ints = self.table["position"].to_numpy()
        self.work = device_work(events)
        self.launch = np.full(len(events.start), -1)  # of a device event, the row of its call
        on_device = np.flatnonzero(events.kind <= Kind.DEVICE_SYNC)
        self.launch[on_device] = call_with(events, events.correlation[on_device])
        self.stream = np.where(events.kind <= Kind.DEVICE_SYNC, events.stream, -1)
        self._whole_us = not (((events.start - origin_ns) % 1000) | (events.duration % 1000)).any()

    def us(self, ns: Any) -> Any:
        """Integers where the trace has whole microseconds."""
        return ns // 1000 if self._whole_us else ns / 1000

    def ts(self, ns: Ints) -> Any:
        return self.us(ns - self.origin_ns)

    def in_file_order(self, rows: Ints) -> Ints:
        return rows[np.argsort(self.position[rows], kind="stable")]

    def names(self, rows: Ints) -> NDArray[Any]:
        return self.symbols.texts(self.events.name[rows])

    def ids(self, column: str, rows: Ints) -> NDArray[Any]:
        """The `pid` or `tid` of rows, as numbers where they are."""
        place, present = pd.factorize(getattr(self.events, column)[rows])
        labels = self.table[column].cat.categories[present].tolist()
        values = [int(text) if text.removeprefix("-").isdecimal() else text for text in labels]
        return np.asarray(pd.Series(values, dtype=None if values else np.int64).take(place))

    def numbers(self, column: str, rows: Ints, default: float) -> NDArray[Any]:
        """One of the arguments that `file_details` reads, in the type of `default`."""
        values = self.table[column].to_numpy()[rows]
        return np.where(np.abs(values) < 2**63, values, default).astype(type(default))

    def of_category(self, category: str) -> Ints:
        return np.flatnonzero(self.category == self.symbols.sym_index.get(category, -1))

    @cached_property
    def duration(self) -> Any:
        """From the first start to the last start."""
        return self.us(int(np.ptp(self.events.start)) if len(self.position) else 0)

    @cached_property
    def launched(self) -> Ints:
        """The device work whose launch was recorded, in the file's order of those launches."""
        work = self.work[self.launch[self.work] >= 0]
        return work[np.argsort(self.position[self.launch[work]], kind="stable")]

    @cached_property
    def category(self) -> Ints:
        column = self.table["category"].cat
        ids = np.array([self.symbols.sym_index[name] for name in column.categories])
        return np.asarray(ids[column.codes])

    @cached_property
    def steps(self) -> Ints:
        """The rows of the host's `ProfilerStep` annotations."""
        return self.events.named(STEP_NAME.match, Kind.ANNOTATION)

    def step_numbers(self, rows: Ints) -> Ints:
        return np.array([int(name.rpartition("#")[2]) for name in self.names(rows)], dtype=np.int64)

    @cached_property
    def iteration(self) -> Ints:
        """The step in which an event started or, on the device, was launched; else -1."""
        events = self.events
        step = np.searchsorted(events.start[self.steps], events.start, side="right") - 1
        inside = events.start < pick(events.end(self.steps), step)
        number = np.where(inside, pick(self.step_numbers(self.steps), step), -1)
        return np.where(self.stream >= 0, pick(number, self.launch), number)
