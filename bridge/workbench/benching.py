"""`bridge.bench`: how fast is it, beside the alternatives?"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import torch
from torch import Tensor

from bridge.workbench.leaves import named_tensors
from bridge.workbench.stopwatch import copy_bandwidth, measure, require_gpu
from bridge.workbench.timings import Sweep, Timings
from bridge.workbench.trial import cuda_devices

Function = Callable[..., Any]
Candidates = Function | Sequence[Function] | Mapping[str, Function]


@overload
def bench(
    candidates: Candidates,
    *inputs: Any,
    bytes_moved: int | None = None,
    cold: bool = False,
    warmup: int = 3,
    seconds: float = 0.03,
) -> Timings: ...


@overload
def bench(
    candidates: Candidates,
    *inputs: Any,
    sizes: Iterable[Any],
    bytes_moved: Callable[[Any], int] | None = None,
    cold: bool = False,
    warmup: int = 3,
    seconds: float = 0.03,
) -> Sweep: ...


def bench(
    candidates: Candidates,
    *inputs: Any,
    sizes: Iterable[Any] | None = None,
    bytes_moved: int | Callable[[Any], int] | None = None,
    cold: bool = False,
    warmup: int = 3,
    seconds: float = 0.03,
) -> Timings | Sweep:
    """Time `candidate(*inputs)` for each candidate, side by side.

    Args:
        candidates: A dict from names to callables, a list of callables, or one callable.
        inputs: Their arguments. With `sizes`, one function from a size to the arguments.
        sizes: Repeat for each size, and return a `Sweep`, which can plot itself.
        bytes_moved: The fewest bytes the job must move (with `sizes`, a function of the size).
            By default, the size of the input tensors plus the first candidate's outputs.
        cold: Evict the L2 cache before each call.
        warmup: Untimed calls of each candidate, which absorb compilation.
        seconds: Roughly how long to time each candidate. A slow one takes seven to thirteen calls.

    Returns:
        A mapping from names to `Timing`, which prints as a table.
    """
    named = _name_candidates(candidates)
    if warmup < 1 or seconds <= 0:
        raise ValueError(f"warmup must be at least 1 and seconds positive: got {warmup}, {seconds}")
    if sizes is None:
        if callable(bytes_moved):
            raise TypeError("bytes_moved is a number; it is a function only with sizes=")
        if inputs and inspect.isroutine(inputs[0]):
            raise TypeError("put the candidates in a list or a dict, ahead of their inputs")
        require_gpu("bridge.bench")
        return _bench_once(named, inputs, bytes_moved, cold, warmup, seconds)

    if len(inputs) != 1 or not callable(inputs[0]):
        raise TypeError("with sizes=, pass one function that makes the inputs for a size")
    if bytes_moved is not None and not callable(bytes_moved):
        raise TypeError("with sizes=, bytes_moved is a function of the size")
    require_gpu("bridge.bench")
    results = {}
    for size in sizes:
        made = inputs[0](size)
        arguments = made if isinstance(made, tuple | list) else (made,)
        moved = None if bytes_moved is None else bytes_moved(size)
        results[size] = _bench_once(named, arguments, moved, cold, warmup, seconds)
    if not results:
        raise ValueError("sizes is empty")
    return Sweep(results)


def _bench_once(
    candidates: Mapping[str, Function],
    inputs: Sequence[Any],
    bytes_moved: int | None,
    cold: bool,
    warmup: int,
    seconds: float,
) -> Timings:
    tensors = list(named_tensors(tuple(inputs), "input").values())
    devices = cuda_devices(tensors)
    if tensors and not devices:
        raise ValueError("bridge.bench times work on a GPU, but every input is on the CPU")
    device = devices[0] if devices else torch.cuda.current_device()
    timings = {}
    with torch.cuda.device(device):
        for name, candidate in candidates.items():
            call = functools.partial(candidate, *inputs)
            if bytes_moved is None and tensors:
                bytes_moved = _distinct_bytes([*tensors, *named_tensors(call(), "output").values()])
            for _ in range(warmup):
                call()
            timing = measure(call, seconds, cold)
            if bytes_moved:
                share = bytes_moved / (timing.median * 1e-6) / copy_bandwidth(device)
                timing = replace(timing, bandwidth=share)
            timings[name] = timing
    return Timings(timings, torch.cuda.get_device_name(device), cold)


def _distinct_bytes(tensors: Sequence[Tensor]) -> int:
    """The bytes that the tensors hold. An expanded axis counts once."""
    total = 0
    for tensor in tensors:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        total += torch.Size(size for size, step in steps if step).numel() * tensor.element_size()
    return total


def _name_candidates(candidates: Candidates) -> dict[str, Function]:
    if isinstance(candidates, Mapping):
        named = dict(candidates)
    else:
        named = {}
        for function in candidates if isinstance(candidates, Sequence) else [candidates]:
            name = getattr(function, "__name__", type(function).__name__)
            named[f"{name} {len(named) + 1}" if name in named else name] = function
    if not named:
        raise ValueError("there are no candidates to time")
    for name, function in named.items():
        if not callable(function):
            raise TypeError(f"candidate {name!r} is a {type(function).__name__}, not a callable")
    return named
