"""Reads CuPy and NumPy arrays for a checked launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .device import CPU
from .installation import load_cupy


def describe(array: Any) -> tuple[int, str, int, bool]:
    """Return address, dtype, device index and whether ``array`` is contiguous."""
    if isinstance(array, np.ndarray):
        address, device = array.ctypes.data, CPU
    elif isinstance(array, load_cupy().ndarray):
        address, device = array.data.ptr, array.device.id
    else:
        raise TypeError(f"expected a CuPy or NumPy array, got {type(array).__name__}")
    if not array.dtype.isnative:
        raise TypeError("the array is not in this machine's byte order")
    return address, array.dtype.name, device, array.flags.c_contiguous


def strides(array: Any) -> Sequence[int]:
    """Return the strides of ``array`` in elements."""
    if any(stride % array.itemsize for stride in array.strides):
        raise ValueError(f"the strides {array.strides} are not whole elements")
    return [stride // array.itemsize for stride in array.strides]
