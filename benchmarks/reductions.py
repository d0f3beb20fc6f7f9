"""softmax, layer_norm and sum alone, over the rows of 2^27 float32 elements."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import bridge
from bridge.workbench.stopwatch import copy_bandwidth
from models import functional

from .harness import Case, Compiler, Measure, Row
from .summary import Figure, Rows, among, leads, mean, values
from .timing import by_events

ELEMENTS = 2**27
LENGTHS = (64, 256, 1024, 4096, 16384, 65536, 262144)
# The float64 reference of a few rows takes little memory, and their kernels are the same.
CHECKED_ELEMENTS = 2**21

Function = Callable[..., Any]

# Ours and torch's, each taking (x, weight, bias).
OPS: dict[str, tuple[Function, Function]] = {
    "softmax": (lambda x, *_: functional.softmax(x, 1), lambda x, *_: torch.softmax(x, 1)),
    "layer_norm": (
        lambda x, *affine: functional.layer_norm(x, x.shape[1:], *affine),
        lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine),
    ),
    "sum": (lambda x, *_: functional.sum(x, 1), lambda x, *_: torch.sum(x, 1)),
}


def _inputs(length: int) -> list[Tensor]:
    x = torch.randn(ELEMENTS // length, length, device="cuda")
    return [x, *torch.randn(2, length, device="cuda")]


def _case(op: str, length: int) -> Measure:
    (ours, eager), (x, *affine) = OPS[op], _inputs(length)
    bridge.check(ours, eager, x[: CHECKED_ELEMENTS // length], *affine)
    expected = eager(x, *affine)
    assert (ours(x, *affine) - expected).norm() < 1e-5 * expected.norm()
    moved = x.nbytes + expected.nbytes

    def run() -> Row:
        row = by_events({"ours": lambda: ours(x, *affine), "eager": lambda: eager(x, *affine)})
        return row | {"% of copy": 1e5 * moved / row["ours ms"] / copy_bandwidth(0)}

    return run


def _peer(op: str, length: int, compiler: Compiler) -> Measure:
    call = compiler.warmed(functools.partial(compiler(OPS[op][1]), *_inputs(length)))
    return lambda: by_events({"compile": call})


CASES = {
    f"{op} {length}": Case(
        functools.partial(_case, op, length), functools.partial(_peer, op, length)
    )
    for op in OPS
    for length in LENGTHS
}


def summarize(rows: Rows) -> list[Figure]:
    """The leads, and the share of a copy's bandwidth."""
    shares = values(among(rows, r"^(softmax|layer_norm) \d{3}"), "% of copy")
    return [
        *mean("Lead over compile", leads(rows, "compile"), 1),
        *mean("Lead over eager", leads(rows, "eager"), worst=1),
        *mean(
            "`softmax` and `layer_norm` from rows of 256, of copy bandwidth", shares, 90, unit="%"
        ),
    ]
