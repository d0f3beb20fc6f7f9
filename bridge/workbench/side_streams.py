"""Finds out whether a call leaves work on a stream that the current one does not wait for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bridge.autotune import spin

# Seconds for which other processes may keep a call from the processor or the GPU.
_LONGEST_STALL = 0.25


@contextmanager
def streams_entered() -> Iterator[set[torch.cuda.Stream]]:
    """Yield a set that gains each other stream of this device that torch switches to."""
    home = torch.cuda.current_stream()
    entered: set[torch.cuda.Stream] = set()
    switch = torch._C._cuda_setStream

    def noting(*args: Any, **kwargs: Any) -> None:
        switch(*args, **kwargs)
        stream = torch.cuda.current_stream()
        if stream != home and stream.device == home.device:
            entered.add(stream)

    # torch has no hook for this, and a dispatch mode would change how compiled code runs.
    torch._C._cuda_setStream = noting
    try:
        yield entered
    finally:
        torch._C._cuda_setStream = switch


def leaves_behind(call: Callable[[], object], side: torch.cuda.Stream, seconds: float) -> bool:
    """Tell whether `call`, which takes about `seconds`, returns without joining `side`.

    `side` is held up first, so a call that joins it cannot end before the hold does.
    """
    home_done, released = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        spin(2 * seconds + _LONGEST_STALL)
    released.record(side)
    call()
    home_done.record()
    torch.cuda.synchronize()
    return float(home_done.elapsed_time(released)) > 0
