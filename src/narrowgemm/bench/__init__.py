"""Benchmarks: each result is checked against float64, then timed beside the plain product."""
