"""What produces the figures in docs/. Run a module from the repository root with `python -m`."""
