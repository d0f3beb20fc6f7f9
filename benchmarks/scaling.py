"""Each family's time and peak memory with backward, at a large batch and at ten times that."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bridge
import models
from models import functional

from .harness import Case, Measure, Row
from .summary import Figure, Rows, mean, values
from .timing import by_events

# Enough that the GPU, not the host, sets the time, and that the L2 cache holds neither batch.
ELEMENTS = 2**25
FACTOR = 10
CHECKED_ROWS = 4


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def _block() -> nn.Module:
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.AvgPool2d(2)
    return models.fuse(nn.Sequential(*layers), strict=True)


def _spline(x: Tensor) -> tuple[Tensor, Tensor]:
    return functional.packed_rq_spline(x[:, 0].detach(), x)


# What makes the module, and the shape of one sample.
FAMILIES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "planar": (lambda: models.PlanarFlow(32, 8), (32,)),
    "radial": (lambda: models.RadialFlow(32, 8), (32,)),
    "sylvester": (lambda: models.SylvesterFlow(16, 2), (16,)),
    "spline": (lambda: _Function(_spline), (23,)),
    "softmax": (lambda: _Function(lambda x: functional.softmax(x, 1)), (1024,)),
    "conv block": (_block, (16, 32, 32)),
}


def _results(module: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    results = module(x)
    return results if isinstance(results, tuple) else (results,)


def _step(module: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    results = _results(module, x)
    return torch.autograd.grad(results, [x, *module.parameters()], [y.detach() for y in results])


def _measure(module: nn.Module, x: Tensor) -> tuple[float, int]:
    """The milliseconds of a step, and the bytes that it takes at its peak."""
    time = by_events({"ours": lambda: _step(module, x)})["ours ms"]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    _step(module, x)
    return time, torch.cuda.max_memory_allocated() - held


def _case(name: str) -> Measure:
    make, shape = FAMILIES[name]
    module, rows = make().cuda(), ELEMENTS // math.prod(shape)
    last = torch.randn(CHECKED_ROWS, *shape, device="cuda", requires_grad=True)
    _step(module, last)
    expected = [y.detach() for y in _results(module, last)]

    # The large batch is made during the case's turn, when no other worker needs the memory.
    def run() -> Row:
        x = torch.randn(FACTOR * rows, *shape, device="cuda")
        x[-CHECKED_ROWS:] = last.detach()
        # As bfloat16, since cuDNN may choose another algorithm, with TF32, for another batch.
        found = [y.detach()[-CHECKED_ROWS:].bfloat16() for y in _results(module, x)]
        bridge.check_tensors(found, [y.double() for y in expected])
        usual, large = (_measure(module, x[:n].requires_grad_()) for n in (rows, FACTOR * rows))
        return {
            "rows": rows,
            "ours ms": usual[0],
            "time at 10x": large[0] / usual[0],
            "peak MiB": usual[1] / 2**20,
            "memory at 10x": large[1] / usual[1],
        }

    return run


CASES = {name: Case(functools.partial(_case, name), seconds=2) for name in FAMILIES}


def summarize(rows: Rows) -> list[Figure]:
    """The growth, which may be a tenth over linear."""
    time, memory = values(rows, "time at 10x"), values(rows, "memory at 10x")
    return [
        *mean("Time at ten times the batch", time, worst=1.1 * FACTOR, at_most=True),
        *mean("Memory at ten times the batch", memory, worst=1.1 * FACTOR, at_most=True),
    ]
