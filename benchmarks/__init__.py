"""Benchmarks: `python -m benchmarks.NAME --help`. Their results are in docs/."""
