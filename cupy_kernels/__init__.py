"""CUDA C and its run-time compiler. Works with CuPy arrays alone, and never imports torch."""

from .runtime.arguments import Strided as strided
from .runtime.kernel import Kernel
from .runtime.nvrtc import CompileError

__all__ = ["CompileError", "Kernel", "strided"]
