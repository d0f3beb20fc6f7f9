"""Loads, compiles and launches CUDA C."""
