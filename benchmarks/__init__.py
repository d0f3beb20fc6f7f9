"""Checks and times the kernels beside their peers: ``python -m benchmarks``."""
