"""A `Trace` as one Parquet file."""
