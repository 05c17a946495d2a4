"""Replay a trace, as it was or with changes: graph -> `Plan` -> `Schedule` -> `Trace`."""
