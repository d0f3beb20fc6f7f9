"""A whole flow in one kernel: its description, its compiler, and the kernels that run it."""
