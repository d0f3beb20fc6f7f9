"""Runs unchanged CUDA source on the CPU, checking what a GPU lets pass in silence."""

from .errors import EmulatorError
from .kernel import EmulatedKernel, build

__all__ = ["EmulatedKernel", "EmulatorError", "build"]
