"""Benchmarks of `castiron serve`."""
