"""Lists the launches that calls would make on a GPU, without compiling or running anything."""

import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import bridge
from bridge.launch import launch
from cupy_kernels.runtime.geometry import check_block, check_grid
from cupy_kernels.runtime.kernel import Kernel


class Planned(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_mem: int


@contextmanager
def dry_run():
    """Yield a list that gains each launch on CPU tensors. Their outputs are left unwritten."""
    planned = []

    def note(kernel, grid, block, args, shared_mem=0):
        planned.append(Planned(kernel, check_grid(grid), check_block(block), shared_mem))

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(("bridge.", "models.")) and vars(module).get("launch") is launch:
                stack.enter_context(mock.patch.object(module, "launch", note))
        stack.enter_context(bridge.emulate())
        stack.enter_context(bridge.trace())  # A watched launch is neither recorded nor replayed.
        yield planned
