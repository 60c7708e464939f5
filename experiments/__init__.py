"""Reproductions and benchmarks, built on the public API: `python -m experiments NAME`."""
