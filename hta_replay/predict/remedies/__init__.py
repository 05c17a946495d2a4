"""Edits of a scenario that take one kind of lost time out of it."""
