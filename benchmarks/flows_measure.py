"""What the cases of the flows section share: sizes, checks, captures and the clock."""

import gc
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .harness import Row

Call = Callable[[], Any]
# A side of a comparison, or the few words that say why it cannot be timed.
Side = Call | str

COMPILE_SECONDS = 150
# A side's first calls after another's find the caches cold, which no training loop does.
_BATCH_SECONDS = 0.04
_SIDE_SECONDS = 0.25
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 11


class Setup(NamedTuple):
    """Where the cases run. On the CPU they shrink, which serves only to debug them."""

    device: str = "cuda"
    backend: str = "inductor"

    def size(self, full: int, tiny: int) -> int:
        """The size that is measured on a GPU, or the one that is tried elsewhere."""
        return full if self.device == "cuda" else tiny

    def randn(self, *shape: int) -> Tensor:
        """Normal numbers on the device."""
        return torch.randn(shape, device=self.device)


@torch.no_grad()
def perturb(flow: nn.Module) -> nn.Module:
    """Move the parameters off their start, where whole blocks are zero and would hide a fault."""
    for parameter in flow.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1 * parameter.shape[-1] ** -0.5)
    return flow


def is_accurate(check: Call) -> bool:
    """Whether ``check`` passes. If not, its report is printed, and the case counts as failed."""
    try:
        check()
    except AssertionError as report:
        print(report, file=sys.stderr)
        return False
    return True


def require_close(found: Tensor, expected: Tensor) -> None:
    """A peer is not held to the accuracy rule, but must compute the same thing."""
    if not (found - expected).abs().median() <= 1e-3 * expected.abs().median():
        raise AssertionError("the compiled peer does not compute what the library does")


def warmed(call: Call, times: int = 3) -> Call:
    """Call until whatever compiles or records in the first calls has done so."""
    for _ in range(times):
        call()
    return call


class _TooSlow(BaseException):
    """No `Exception`, which torch.compile would take for a failure of its own and go on."""


def compiled_side(prepare: Callable[[], Call]) -> Side:
    """What ``prepare`` returns, unless it raises or takes too much processor time."""

    def give_up(*_: object) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
    try:
        return prepare()
    except _TooSlow:
        return f"compiles over {COMPILE_SECONDS} s"
    except Exception:
        print(traceback.format_exc(limit=-3)[-1500:], file=sys.stderr)
        return "fails"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def captured(side: Side) -> Side:
    """The replay of a CUDA graph of the whole call."""
    if isinstance(side, str):
        return side
    if not torch.cuda.is_initialized():
        return "needs a GPU"
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    gc.collect()  # An old autograd graph would tie the parameters' gradients to the old stream.
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            side()
            with _refusing_to_wait():  # This finds most obstacles without breaking a capture.
                side()
            with torch.cuda.graph(graph, stream=stream):
                side()
    except Exception:
        print(traceback.format_exc(limit=-3)[-1500:], file=sys.stderr)
        # A broken capture leaves the generator unusable until another one has ended well.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            torch.zeros(1, device="cuda")
        return "cannot be captured"
    finally:
        torch.cuda.synchronize()
    return warmed(graph.replay)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def with_graphs(sides: Mapping[str, Side]) -> dict[str, Side]:
    """Each side as its public call, and captured whole for its GPU time."""
    return {**sides, **{f"{name} graphed": captured(side) for name, side in sides.items()}}


def milliseconds(sides: Mapping[str, Side]) -> Row:
    """Each side's median time per call by the wall clock, in turns since the host's speed drifts.

    `bridge.bench` takes more samples than calls of up to seconds can afford.
    """
    calls = {name: side for name, side in sides.items() if not isinstance(side, str)}
    batch = {name: max(1, int(_BATCH_SECONDS / _seconds(call, 1))) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(_MOST_ROUNDS):
        for name, call in calls.items():
            if turn < _FEWEST_ROUNDS or batch[name] * sum(samples[name]) < _SIDE_SECONDS:
                samples[name].append(_seconds(call, batch[name]))
    times = {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}
    return {f"{name} ms": times.get(name, side) for name, side in sides.items()}


def _seconds(call: Call, times: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(times):
        call()
    wait()
    return (time.perf_counter() - start) / times
