"""Thin torch modules and functions over the fused kernels."""
