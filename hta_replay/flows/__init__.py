"""Collectives as flow records: who sends how many bytes to whom."""
