"""Radial, Sylvester and per-sample planar stacks beside torch.compile, with backward.

All have 8 layers in float32. A large case has 2^27 elements in its largest tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import bridge
from models.flows.planar import planar_flow
from models.flows.radial import radial_flow
from models.flows.sylvester import sylvester_flow

from . import stack_formulas
from .harness import LARGE_CALL, SMALL_CALL, Case, Compiler, Measure, Row
from .summary import Figure, Rows, Table, among, beside, column, leads, mean, us
from .timing import by_size, warmed

LAYERS = 8
REFLECTIONS = 8
CHECKED_ROWS = 4096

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
    """Return samples and weights that all require gradients.

    Shared weights are parameters, which torch.compile does not copy into its CUDA graphs.
    """
    if stack.per_sample:
        weights = stack.weights(stack.dim, rows)
    else:
        weights = [nn.Parameter(weight) for weight in stack.weights(stack.dim)]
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


def _prepare(stack: Stack, rows: int) -> Measure:
    tensors, is_small = draw(stack, rows), rows == stack.small
    upstream = _normal(rows, stack.dim), _normal(rows)
    steps = {"ours": warmed(functools.partial(step, stack.ours, tensors, upstream))}
    if is_small:
        steps["eager"] = warmed(functools.partial(step, stack.peer, tensors, upstream))
        # What any step costs: autograd's hand-over to its device thread, and one tiny kernel.
        steps["one torch op"] = functools.partial(step, torch.neg, tensors[:1], upstream[:1])
    _check(stack, tensors)
    with torch.no_grad():
        directions = {
            "our forward alone": warmed(functools.partial(stack.ours, *tensors)),
            "our inverse alone": warmed(functools.partial(stack.ours, *tensors, inverse=True)),
        }

    def measure() -> Row:
        row = {"rows": rows, "dim": stack.dim} | by_size(steps, is_small)
        with torch.no_grad():
            return row | by_size(directions, is_small)

    return measure


def _peer(stack: Stack, rows: int, compiler: Compiler) -> Measure:
    tensors, upstream = draw(stack, rows), (_normal(rows, stack.dim), _normal(rows))
    call = compiler.warmed(functools.partial(step, compiler(stack.peer), tensors, upstream))
    return lambda: by_size({"compile": call}, rows == stack.small)


CASES = {
    f"{name}, {size}": Case(
        functools.partial(_prepare, stack, rows), functools.partial(_peer, stack, rows), modes, 20
    )
    for name, stack in STACKS.items()
    for size, rows, modes in (
        ("small", stack.small, SMALL_CALL),
        ("large", stack.large, LARGE_CALL),
    )
}

TABLES = [Table("In µs", "", {"Dim": column("dim"), "Rows": column("rows")} | beside(us))]


def summarize(rows: Rows) -> list[Figure]:
    """The leads over torch.compile."""
    return [
        *mean("Small: lead over compile", leads(among(rows, "small$"), "compile"), worst=1),
        *mean("Large: lead over compile", leads(among(rows, "large$"), "compile"), worst=3),
    ]
