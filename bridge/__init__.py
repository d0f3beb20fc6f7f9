"""Passes torch tensors to CuPy and to CUDA C, with no copy and with every argument checked."""

from typing import TYPE_CHECKING, Any

from .dlpack import to_cupy, to_torch, torch_stream
from .inline.loading import load_inline, patch_load_inline
from .launch import kernel, strided
from .modes import emulate, trace
from .op.user import op
from .workbench.benching import bench
from .workbench.checking import check, check_median, check_tensors
from .workbench.debugging import debug
from .workbench.extension import load_ipython_extension as load_ipython_extension
from .workbench.extension import unload_ipython_extension as unload_ipython_extension
from .workbench.profiling import profile
from .workbench.tuning import tune

if TYPE_CHECKING:
    from .ops.elementwise import elementwise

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


def __getattr__(name: str) -> Any:
    """Chains import torch's compiler, which takes seconds, so they wait for their first use."""
    if name != "elementwise":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .ops.elementwise import elementwise

    return elementwise
