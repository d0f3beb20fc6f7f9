"""Chooses by measuring, once: for the kernels of `bridge.tune`, and for the convs of `fuse`."""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from . import winners
from .internals import sleep

Choice = TypeVar("Choice")

# A batch of calls lasts about this long, so that its two synchronisations hardly count.
BATCH_SECONDS = 2e-3
# More than the host needs for one checked launch.
LAUNCH_SECONDS = 40e-6
# One sample is enough of a candidate that takes this many times as long as the best.
_HOPELESS = 1.5
# No card's clock is faster, so a spin counted at this rate lasts at least as long as asked.
_FASTEST_CLOCK_HZ = 3e9


class Measured(NamedTuple):
    """The winner of a search, and the record to remember it by; None if it may not hold."""

    choice: Any
    record: dict[str, Any] | None


def autotune(
    key: str | None,
    restore: Callable[[dict[str, Any]], Choice | None],
    search: Callable[[], Measured],
) -> Any:
    """The choice that is remembered under `key`, or else that of a search, which then is.

    `restore` makes the choice of a record, or gives None if that no longer serves.
    """
    if key and (record := winners.recall(key)) and (choice := restore(record)):
        return choice
    measured = search()
    if key and measured.record:
        winners.remember(key, measured.record)
    return measured.choice


def device_microseconds(
    call: Callable[[], object],
    prepare: Callable[[], object] | None = None,
    cold: bool = False,
    best: float = math.inf,
    host: float = LAUNCH_SECONDS,
) -> float:
    """A candidate's median time on the GPU. `prepare` runs before each call, and is not timed.

    The host may take `host` seconds to launch a call before that shows in the time.
    """

    def sample(calls: int) -> float:
        if prepare:
            prepare()
        return device_seconds(call, calls, host, cold)

    estimate = sample(1)
    if estimate * 1e6 > _HOPELESS * best:
        return estimate * 1e6
    calls = 1 if prepare or cold else clamp(BATCH_SECONDS / 4 / estimate, 1, 20)
    count = clamp(3 * BATCH_SECONDS / (calls * (estimate + host)), 3, 15)
    return statistics.median(sample(calls) for _ in range(count)) * 1e6


def device_seconds(
    call: Callable[[], object], calls: int, host: float, cold: bool = False
) -> float:
    """Queue the calls while the GPU spins, so that the events see no gaps left by the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if cold:
        _evict_l2()
    spin(calls * host + 100e-6)
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def _evict_l2() -> None:
    # Reading leaves clean lines. After a write, the timed call would pay for the write-back.
    size = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    torch.empty(size, dtype=torch.float32, device="cuda").sum()


def clamp(value: float, low: int, high: int) -> int:
    return max(low, min(high, round(value)))


def spin(seconds: float) -> None:
    """Keep the current stream busy for at least `seconds`."""
    sleep(int(seconds * _FASTEST_CLOCK_HZ))
