"""Passes torch tensors to CuPy and to CUDA C, with no copy and with every argument checked."""

from .dlpack import to_cupy, to_torch, torch_stream
from .launch import kernel, strided
from .modes import emulate, trace
from .workbench.benching import bench
from .workbench.checking import check, check_median, check_tensors

__all__ = [
    "bench",
    "check",
    "check_median",
    "check_tensors",
    "emulate",
    "kernel",
    "strided",
    "to_cupy",
    "to_torch",
    "torch_stream",
    "trace",
]
