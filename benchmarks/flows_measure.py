"""What the cases of the flows section share: sizes, checks and captures."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .harness import Call, Compiler, Measure
from .timing import GPU, by_clock, captured


class Setup(NamedTuple):
    """Where the cases run. On the CPU they shrink, which serves only to debug them."""

    device: str = "cuda"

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


def _replay(call: Call) -> Call | str:
    """The call captured whole, or the few words that say why it is not."""
    if not torch.cuda.is_initialized():
        return "needs a GPU"
    try:
        with _refusing_to_wait():  # This finds most obstacles without breaking a capture.
            call()
        return captured(call)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        print(traceback.format_exc(limit=-3)[-1500:], file=sys.stderr)
        # A broken capture leaves the generator unusable until another one has ended well.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            torch.zeros(1, device="cuda")
        return "cannot be captured"
    finally:
        torch.cuda.synchronize()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def with_gpu_time(sides: Mapping[str, Call], *names: str) -> Measure:
    """What times each side's public call, and the GPU time of the sides with these names."""
    replays = {f"{name} {GPU}": _replay(sides[name]) for name in names}
    calls = {name: call for name, call in replays.items() if not isinstance(call, str)}
    notes = {f"{name} ms": note for name, note in replays.items() if name not in calls}
    return lambda: by_clock({**sides, **calls}) | notes


def compiled_side(call: Call, compiler: Compiler) -> Measure:
    """What times a compiled call, and its GPU time unless it has CUDA graphs of its own."""
    return with_gpu_time({"compile": call}, *([] if compiler.has_graphs else ["compile"]))
