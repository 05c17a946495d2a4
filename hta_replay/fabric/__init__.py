"""The cluster network: its links, presets of common machines, and routes."""
