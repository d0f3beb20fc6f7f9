"""Time one callable on the GPU: the whole call, the host's part and the device's part."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bridge.autotune import BATCH_SECONDS, LAUNCH_SECONDS, clamp, device_seconds
from bridge.workbench.side_streams import leaves_behind, streams_entered

# The driver queues about a thousand launches; past that the host waits for the device.
_LONGEST_BATCH = 200
_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 50
# Beside a call this long, the wait for its first launch is not worth another set of samples.
_LONG_CALL_SECONDS = 10e-3
# The GPU sets the pace when it needs this many times as long as the host.
_PACE = 1.25
# The share of a batch for which its first and last call may keep host and GPU from overlapping.
_NEGLIGIBLE = 0.03
# An idle device synchronises in a few microseconds.
_IDLE_SYNC_SECONDS = 50e-6


@dataclass(frozen=True)
class Timing:
    """The cost of one call. Times are medians in microseconds.

    Attributes:
        median: The figure to quote: `device` when the GPU sets the pace or the L2 was cold,
            otherwise `wall`.
        spread: The interquartile range of the samples behind `median`, as a share of it.
        wall: Wall clock for each of many calls in a row, in which host and GPU overlap.
        host: Time until the call returns, without waiting for the GPU.
        device: Time between CUDA events, with the launches queued in advance.
        other_stream: The call returned with work pending on a stream that the current one does
            not wait for. Events miss that work, so `median` is `wall`.
        bandwidth: Bytes moved per second as a share of a device-to-device copy's, if known.
    """

    median: float
    spread: float
    wall: float
    host: float
    device: float
    other_stream: bool
    bandwidth: float | None = None


def require_gpu(what: str) -> None:
    """Raise unless there is a GPU to time on."""
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"{what} needs a GPU, and torch sees none. The emulator shows whether a kernel is "
            "right, not how fast it is. `python -m bridge doctor` looks for the cause."
        )


def measure(call: Callable[[], object], seconds: float, cold: bool = False) -> Timing:
    """Time a call that is already warm, on the current device, for about `seconds`."""
    with streams_entered() as side_streams:
        estimate = _run_batch(call, 1).wall
    if estimate < BATCH_SECONDS / 10:  # One short call is mostly its synchronisation.
        estimate = _run_batch(call, 10).wall
    calls = clamp(BATCH_SECONDS / estimate, 1, _LONGEST_BATCH)
    count = clamp(seconds / 2 / (calls * estimate), _FEWEST_SAMPLES, _MOST_SAMPLES)
    batches = [_run_batch(call, calls) for _ in range(count)]
    walls = [batch.wall for batch in batches]
    wall = statistics.median(walls)
    host = statistics.median(batch.host for batch in batches)
    # A stream that torch never saw, such as one of CuPy's, shows as a wait after every batch.
    leftover = min(batch.leftover for batch in batches)
    other_stream = leftover > max(_IDLE_SYNC_SECONDS, 0.02 * wall * calls) or any(
        leaves_behind(call, stream, wall) for stream in side_streams
    )

    if min(wall - host, host / calls) > _NEGLIGIBLE * wall:
        # A batch begins with the GPU idle and ends with the host idle, so in a short one their
        # times add up. What a second batch adds to it is free of that.
        longer = [_run_batch(call, 2 * calls).wall for _ in range(count)]
        walls = [min(max(2 * each - wall, host), wall) for each in longer]
        wall = statistics.median(walls)

    if cold:
        count = clamp(seconds / 2 / (wall + 1e-3), _FEWEST_SAMPLES, _MOST_SAMPLES)
        devices = [device_seconds(call, 1, host, cold=True) for _ in range(count)]
    elif wall > _LONG_CALL_SECONDS and host < wall / 10:
        devices = [batch.events for batch in batches]
    else:
        calls = min(calls, 20)
        count = clamp(seconds / 4 / (calls * wall), _FEWEST_SAMPLES, 15)
        devices = [device_seconds(call, calls, host) for _ in range(count)]
    device = statistics.median(devices)

    samples = devices if (cold or device > _PACE * host) and not other_stream else walls
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    spread = (high - low) / median if median else 0.0
    return Timing(median * 1e6, spread, wall * 1e6, host * 1e6, device * 1e6, other_stream)


@functools.cache
def copy_bandwidth(device: int) -> float:
    """Bytes read plus bytes written per second by a large copy, measured once per process."""
    with torch.cuda.device(device):
        free, _ = torch.cuda.mem_get_info()
        # A generator of its own, so that timing leaves the caller's random numbers alone.
        generator = torch.Generator("cuda")
        source = torch.rand(min(1 << 27, free // 32), device="cuda", generator=generator)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        copy()
        seconds = statistics.median(device_seconds(copy, 3, LAUNCH_SECONDS) for _ in range(5))
    return 2 * source.nbytes / seconds


@dataclass(frozen=True)
class _Batch:
    """Seconds per call, but for `leftover`: the wait for other streams after the whole batch."""

    wall: float
    host: float
    events: float
    leftover: float


def _run_batch(call: Callable[[], object], calls: int) -> _Batch:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream()
    end.record(stream)  # The first record creates the event, which must not be timed.
    torch.cuda.synchronize()
    start.record(stream)
    began = time.perf_counter()
    for _ in range(calls):
        call()
    queued = time.perf_counter()
    end.record(stream)
    end.synchronize()
    stream_done = time.perf_counter()
    torch.cuda.synchronize()
    device_done = time.perf_counter()
    torch.cuda.synchronize()
    idle_sync = time.perf_counter() - device_done
    leftover = max(device_done - stream_done - idle_sync, 0.0)
    return _Batch(
        wall=(stream_done - began + leftover) / calls,
        host=(queued - began) / calls,
        events=start.elapsed_time(end) / 1e3 / calls,
        leftover=leftover,
    )
