"""Radial, Sylvester and per-sample planar stacks beside torch.compile, with backward.

All have 8 layers in float32. A large case has 2^27 elements in its largest tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import bridge
from models.flows.planar import planar_flow
from models.flows.radial import radial_flow
from models.flows.sylvester import sylvester_flow

from . import stack_formulas
from .harness import Case, Figure, Row, microseconds

LAYERS = 8
REFLECTIONS = 8
CHECKED_ROWS = 4096
TARGET = 3.0

Function = Callable[..., tuple[Tensor, Tensor]]


class Stack(NamedTuple):
    """A workload. ``weights(dim, *batch)`` draws everything but the samples."""

    ours: Function
    peer: Function
    weights: Callable[..., list[Tensor]]
    per_sample: bool
    dim: int
    small: int
    large: int


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda")


def _radial(dim: int, *batch: int) -> list[Tensor]:
    return [_normal(*batch, LAYERS, dim), _normal(*batch, LAYERS), _normal(*batch, LAYERS)]


def _planar(dim: int, *batch: int) -> list[Tensor]:
    w, u = (_normal(*batch, LAYERS, dim) * dim**-0.5 for _ in range(2))
    return [w, u, _normal(*batch, LAYERS)]


def _triangular(dim: int) -> list[Tensor]:
    r1, r2 = (_normal(LAYERS, dim, dim) * dim**-0.5 for _ in range(2))
    return [r1, r2, _normal(LAYERS, dim)]


def _householder(dim: int) -> list[Tensor]:
    return [*_triangular(dim), _normal(LAYERS, REFLECTIONS, dim)]


_RADIAL = radial_flow, stack_formulas.radial, _radial
_SYLVESTER = sylvester_flow, stack_formulas.sylvester
STACKS = {
    "radial": Stack(*_RADIAL, False, 32, 1024, 2**22),
    "per-sample radial": Stack(*_RADIAL, True, 64, 100, 2**18),
    "per-sample planar": Stack(planar_flow, stack_formulas.planar, _planar, True, 64, 100, 2**18),
    "triangular Sylvester": Stack(*_SYLVESTER, _triangular, False, 32, 1024, 2**22),
    "Householder Sylvester": Stack(*_SYLVESTER, _householder, False, 32, 1024, 2**22),
}


def draw(stack: Stack, rows: int) -> list[Tensor]:
    """Return samples and weights that all require gradients."""
    weights = stack.weights(stack.dim, rows) if stack.per_sample else stack.weights(stack.dim)
    return [tensor.requires_grad_() for tensor in (_normal(rows, stack.dim), *weights)]


def step(
    function: Callable[..., Any], tensors: Sequence[Tensor], upstream: Sequence[Tensor]
) -> Any:
    """Run forward, and backward for every tensor."""
    return torch.autograd.grad(function(*tensors), tensors, upstream)


def _check(stack: Stack, tensors: Sequence[Tensor]) -> None:
    """Apply the accuracy rule to the last rows, and see that the whole batch gives the same."""
    batched = len(tensors) if stack.per_sample else 1
    tail = [*[tensor[-CHECKED_ROWS:] for tensor in tensors[:batched]], *tensors[batched:]]
    bridge.check(stack.ours, stack.peer, *[tensor.detach() for tensor in tail], grad=True)
    with torch.no_grad():
        for whole, part in zip(stack.ours(*tensors), stack.ours(*tail), strict=True):
            torch.testing.assert_close(whole[-CHECKED_ROWS:], part)


def _prepare(stack: Stack, rows: int) -> Callable[[], Row]:
    tensors = draw(stack, rows)
    upstream = _normal(rows, stack.dim), _normal(rows)
    functions = {"ours": stack.ours, "compile": torch.compile(stack.peer, dynamic=False)}
    if rows == stack.small:
        functions["eager"] = stack.peer
        functions["reduce-overhead"] = torch.compile(
            stack.peer, dynamic=False, mode="reduce-overhead"
        )
    steps = {name: functools.partial(step, f, tensors, upstream) for name, f in functions.items()}
    if rows == stack.small:
        # What any step costs: autograd's hand-over to its device thread, and one tiny kernel.
        steps["one torch op"] = functools.partial(step, torch.neg, tensors[:1], upstream[:1])
    # CUDA graphs are recorded on the second call and replayed from the third.
    for run in [*steps.values()] * 3:
        run()
    _check(stack, tensors)
    with torch.no_grad():
        stack.ours(*tensors, inverse=True)

    def measure() -> Row:
        times = microseconds(steps, small=rows == stack.small)
        with torch.no_grad():
            directions: dict[str, Function] = {
                "forward": stack.ours,
                "inverse": functools.partial(stack.ours, inverse=True),
            }
            alone = microseconds(directions, *tensors, small=rows == stack.small)
        return {
            "rows": rows,
            "dim": stack.dim,
            **{f"{name} µs": times[name] for name in steps},
            "speedup": times["compile"] / times["ours"],
            **{f"our {name} alone µs": alone[name] for name in directions},
        }

    return measure


CASES: dict[str, Case] = {
    f"{name}, {size}": functools.partial(_prepare, stack, rows)
    for name, stack in STACKS.items()
    for size, rows in (("small", stack.small), ("large", stack.large))
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Give each case's lead over torch.compile, and the least lead over its CUDA graphs."""
    figures = [
        Figure(f"{name}, with backward, against torch.compile", row["speedup"], TARGET)
        for name, row in rows.items()
        if "speedup" in row
    ]
    leads = [
        row["reduce-overhead µs"] / row["ours µs"]
        for row in rows.values()
        if "reduce-overhead µs" in row
    ]
    if leads:
        figures.append(Figure("small stacks, worst against reduce-overhead", min(leads), 1.0))
    return figures
