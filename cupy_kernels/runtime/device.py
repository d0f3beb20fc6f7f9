"""What a launch plan needs to know about the card."""

import functools
import os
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


CPU = -1

# Few multiprocessors, so that small tests reach the second round of a grid-stride loop.
EMULATED = Device(CPU, "emulator", 90, 2, 227 * 1024, 50 * 2**20)

_started_in: int | None = None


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


@functools.cache
def get_device(index: int) -> Device:
    """Describe GPU ``index``, or the emulator for ``CPU``."""
    if index == CPU:
        return EMULATED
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
