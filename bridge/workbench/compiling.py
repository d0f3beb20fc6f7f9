"""Compile several kernels at once, ahead of their first launch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from cupy_kernels.runtime.device import CPU
from cupy_kernels.runtime.kernel import Kernel

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `work(item)` in order. Threads will do, since the compilers run without the GIL."""
    device = default_device()

    def on_callers_device(item: Item) -> Result:
        if device != CPU:
            torch.cuda.set_device(device)
        return work(item)

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        yield from pool.map(on_callers_device, items)
    finally:
        pool.shutdown(cancel_futures=True)  # An error or an interrupt waits for no more work.


def default_device() -> int:
    """Return the index of torch's current GPU, or `CPU` if there is none."""
    return torch.cuda.current_device() if torch.cuda.is_available() else CPU


def prepare(kernel: Kernel, device: int) -> None:
    """Read the kernel's signature and, for a GPU, load it. Raises `CompileError`."""
    build = kernel.build
    if device != CPU:
        build.raw(device)
