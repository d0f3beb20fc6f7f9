"""What a launch plan needs to know about the card."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .installation import load_cupy


class Device(NamedTuple):
    """A GPU, or the emulator. ``arch`` is the compute capability, as in ``90``."""

    index: int  # type: ignore[assignment]  # Hides tuple.index, which nobody needs here.
    name: str
    arch: int
    multiprocessors: int
    shared_per_block: int
    l2_bytes: int

    @property
    def has_clusters(self) -> bool:
        """The emulator runs one block at a time, whatever card it stands for."""
        return self.arch >= 90 and self.index != CPU


CPU = -1

# Few multiprocessors, so that small tests reach the second round of a grid-stride loop.
EMULATED = Device(CPU, "emulator", 90, 2, 227 * 1024, 50 * 2**20)

CARDS = {
    name: Device(CPU, name, arch, multiprocessors, shared_kib * 2**10, l2_mib * 2**20)
    for name, arch, multiprocessors, shared_kib, l2_mib in (
        ("T4", 75, 40, 64, 4),
        ("RTX4090", 89, 128, 99, 72),
        ("A100", 80, 108, 163, 40),
        ("H100", 90, 132, 227, 50),
        ("B200", 100, 148, 227, 126),
    )
}
# Names one of CARDS, to whose limits the whole process is held, on a GPU too.
CARD_VARIABLE = "CUPY_KERNELS_CARD"


class _Emulation(threading.local):
    card: str | None = None


emulation = _Emulation()
_started_in: int | None = None


def find_card(name: str) -> Device:
    """Return the card of that name."""
    if not isinstance(name, str) or name not in CARDS:
        raise ValueError(f"unknown card {name!r}; there are {', '.join(CARDS)}")
    return CARDS[name]


@contextmanager
def standing_for(card: str | None) -> Iterator[None]:
    """In this thread, give the emulator the limits of ``card``, or for ``None`` its own."""
    if card is not None:
        find_card(card)
    before, emulation.card = emulation.card, card
    try:
        yield
    finally:
        emulation.card = before


def check_process() -> None:
    """Note that CUDA is about to be used; refuse if it was started before a fork."""
    global _started_in
    if _started_in is None:
        _started_in = os.getpid()
    elif _started_in != os.getpid():
        raise RuntimeError(
            "CUDA cannot be used in a process that was forked after CUDA started. Use the 'spawn' "
            "start method, as in DataLoader(..., multiprocessing_context='spawn')"
        )


def get_device(index: int) -> Device:
    """Describe GPU ``index``, or the emulator for ``CPU``, as plans and launches must see it."""
    return _held_to(index, emulation.card if index == CPU else None)


@functools.cache
def _held_to(index: int, card: str | None) -> Device:
    real = EMULATED if index == CPU else describe_gpu(index)
    card = card or os.environ.get(CARD_VARIABLE)
    if not card:
        return real
    held = find_card(card)._replace(index=index, name=f"{real.name} as {card}")
    if index == CPU:
        return held
    shared = min(real.shared_per_block, held.shared_per_block)
    return held._replace(arch=min(real.arch, held.arch), shared_per_block=shared)


@functools.cache
def describe_gpu(index: int) -> Device:
    """Describe GPU ``index`` as it is, whatever card its plans are held to."""
    check_process()
    card = load_cupy().cuda.runtime.getDeviceProperties(index)
    return Device(
        index,
        card["name"].decode(),
        10 * card["major"] + card["minor"],
        card["multiProcessorCount"],
        card["sharedMemPerBlockOptin"],
        card["l2CacheSize"],
    )


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Make GPU ``index`` current, with a context, and make no context on any other.

    A new thread starts on GPU 0, and going back there would take memory on it for a context. So a
    thread that has none yet stays on ``index``.
    """
    cuda = load_cupy().cuda
    before = cuda.runtime.getDevice()
    goes_back = before != index and cuda.driver.ctxGetCurrent()
    cuda.runtime.setDevice(index)
    try:
        yield
    finally:
        if goes_back:
            cuda.runtime.setDevice(before)
