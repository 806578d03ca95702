"""Measurements for docs/benchmarks.md. Run `python -m benchmarks.compare` or `python -m benchmarks.scale`."""
