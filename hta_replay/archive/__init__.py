"""Batch runs over archives of traces, and statistics of a fleet."""
