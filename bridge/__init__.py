"""Passes torch tensors to CuPy and to CUDA C, with no copy and with every argument checked."""

from .dlpack import to_cupy, to_torch, torch_stream
from .inline.loading import load_inline, patch_load_inline
from .launch import kernel, strided
from .modes import emulate, trace
from .op.user import op
from .ops.elementwise import elementwise
from .workbench.benching import bench
from .workbench.checking import check, check_median, check_tensors
from .workbench.debugging import debug
from .workbench.extension import load_ipython_extension as load_ipython_extension
from .workbench.extension import unload_ipython_extension as unload_ipython_extension
from .workbench.profiling import profile
from .workbench.tuning import tune

__all__ = [
    "bench",
    "check",
    "check_median",
    "check_tensors",
    "debug",
    "elementwise",
    "emulate",
    "kernel",
    "load_inline",
    "op",
    "patch_load_inline",
    "profile",
    "strided",
    "to_cupy",
    "to_torch",
    "torch_stream",
    "trace",
    "tune",
]
