"""`Plan` + `Fabric` -> `Schedule`. Knows nothing of traces."""
