"""Kernels of normalizing flows, each beside its launch plan."""
