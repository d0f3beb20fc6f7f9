"""Context managers that change where launches run, or watch them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from cupy_kernels.runtime.device import emulation, standing_for
from cupy_kernels.runtime.geometry import Triple
from cupy_kernels.runtime.kernel import Kernel


class Launch(NamedTuple):
    """The record of one kernel launch. ``sizes`` has each argument's bytes, 0 but for tensors."""

    name: str
    kernel: Kernel
    grid: Triple
    block: Triple
    shared_mem: int
    device: torch.device
    sizes: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The size of all its tensors."""
        return sum(self.sizes)

    def __repr__(self) -> str:
        return f"{self.name}<<<{self.grid}, {self.block}, {self.shared_mem}>>> on {self.device}"


class Issued(NamedTuple):
    """A launch with its arguments, and the checked values that the kernel got for them."""

    kernel: Kernel
    grid: Triple
    block: Triple
    shared_mem: int
    values: Sequence[Any]
    args: Sequence[Any]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.emulating = False
        self.recorded: list[Issued] | None = None

    @property
    def card(self) -> str | None:
        """The card that ``emulate`` has named. Whatever caches a plan has it in its key."""
        return emulation.card


state = _ThreadState()

# Called after each launch. Shared by all threads, since autograd launches from its own.
observers: list[Callable[[Launch], None]] = []


def runs_kernels(tensor: torch.Tensor) -> bool:
    """Tell whether an op on ``tensor`` runs CUDA source, rather than its torch formula."""
    return tensor.is_cuda or (state.emulating and tensor.device.type == "cpu")


@contextmanager
def emulate(card: str | None = None) -> Iterator[None]:
    """In this thread, run the real CUDA source on CPU tensors, in the emulator.

    With ``card``, plans are made for that card and launches are held to its limits. It is one of
    "T4", "RTX4090", "A100", "H100" and "B200"; without, an enclosing call's card stays.
    """
    before, state.emulating = state.emulating, True
    try:
        with standing_for(state.card if card is None else card):
            yield
    finally:
        state.emulating = before


def emulate_if_cpu(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """For backward passes and compiled graphs, which may run after ``emulate()`` was left."""
    return nullcontext() if tensor.is_cuda else emulate()


@contextmanager
def trace() -> Iterator[list[Launch]]:
    """Yield a list that gains one record for each kernel launch, from any thread."""
    launches: list[Launch] = []
    observers.append(launches.append)
    try:
        yield launches
    finally:
        observers.remove(launches.append)
