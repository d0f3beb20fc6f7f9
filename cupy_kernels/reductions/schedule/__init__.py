"""Cuts a chain into kernels, and lays each over threads and blocks."""
