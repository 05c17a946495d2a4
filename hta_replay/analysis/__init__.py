"""Questions asked of a `Trace`, measured or replayed, one to a file."""
