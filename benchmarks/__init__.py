"""Measurements behind the figures in docs/benchmarks.md. Each runs as `python -m benchmarks.NAME`."""
