"""The two ways to time a call, and its capture in a CUDA graph."""

import gc
import statistics
import time
from collections.abc import Mapping

import torch

import bridge

from .harness import Call, Row

# The job of a side that is captured whole in a CUDA graph.
GPU = "GPU time"

# A side's first calls after another's find the caches cold, which no training loop does.
_BATCH_SECONDS = 0.04
_SIDE_SECONDS = 0.25
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 11


def warmed(call: Call, times: int = 3) -> Call:
    """Call until whatever compiles or records in the first calls has done so."""
    for _ in range(times):
        call()
    return call


def captured(call: Call) -> Call:
    """The replay of a CUDA graph of the whole call."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    gc.collect()  # An old autograd graph would tie the parameters' gradients to the old stream.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        with torch.cuda.graph(graph, stream=stream):
            call()
    return warmed(graph.replay, 1)


def by_events(sides: Mapping[str, Call]) -> Row:
    """For large calls: `bridge.bench`, which uses the clock where the host sets the pace."""
    timings = bridge.bench(sides, warmup=2, seconds=0.02)
    return {f"{name} ms": timings[name].median / 1e3 for name in sides}


def by_clock(sides: Mapping[str, Call], fewest_calls: int = 1) -> Row:
    """Medians over batches of calls that follow each other without a wait.

    The sides take turns, since the host's speed drifts. A long call gets only three batches.
    """
    batch = {
        name: max(fewest_calls, int(_BATCH_SECONDS / _seconds(call, 1)))
        for name, call in sides.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(_MOST_ROUNDS):
        for name, call in sides.items():
            if turn < _FEWEST_ROUNDS or batch[name] * sum(samples[name]) < _SIDE_SECONDS:
                samples[name].append(_seconds(call, batch[name]))
    return {f"{name} ms": 1e3 * statistics.median(times) for name, times in samples.items()}


def by_size(sides: Mapping[str, Call], is_small: bool) -> Row:
    """Small calls by the clock, and large ones by events."""
    return by_clock(sides) if is_small else by_events(sides)


def _seconds(call: Call, times: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(times):
        call()
    wait()
    return (time.perf_counter() - start) / times
