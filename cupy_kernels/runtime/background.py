"""Compiles kernels in the background, side by side."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from .device import Device
from .kernel import Kernel

_compiling: dict[tuple[Kernel, int], Future[object]] = {}


def start_compiling(kernels: Iterable[Kernel], device: Device) -> None:
    """Begins with those that were not begun before."""
    for kernel in kernels:
        if (kernel, device.index) not in _compiling:
            _compiling[kernel, device.index] = _compilers().submit(kernel.raw, device.index)


def finish_compiling(kernels: Iterable[Kernel], device: Device) -> None:
    """Waits for those that were started. One that failed fails again, aloud, at its launch."""
    keys = [(kernel, device.index) for kernel in kernels]
    wait([_compiling[key] for key in keys if key in _compiling])


def finish_all() -> None:
    """Waits for every kernel that was started."""
    wait(list(_compiling.values()))


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), thread_name_prefix="nvrtc")
