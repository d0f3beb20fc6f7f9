"""Writes the CUDA source and the launch plan of a scheduled chain."""
