"""Defaults that the command line shows, without importing anything heavy."""

MAX_FLOWS = 2_000_000
