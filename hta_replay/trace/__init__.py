"""Trace files in, one clean `Trace` out."""
