"""Finds out whether a call leaves work on a stream that the current one does not wait for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bridge.autotune import spin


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

    `side` is held up first, so even the shortest work on it would end long after the rest.
    """
    home_done, side_done = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    delay = 2 * seconds + 5e-3
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        spin(delay)
    call()
    home_done.record()
    side_done.record(side)
    torch.cuda.synchronize()
    return float(home_done.elapsed_time(side_done)) / 1e3 > delay / 4
