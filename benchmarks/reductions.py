"""softmax, layer_norm and sum alone, over the rows of 2^27 float32 elements."""

import functools
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F

import bridge
from models import functional

from .harness import Case, Figure, Row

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


def _case(op: str, length: int) -> Callable[[], Row]:
    ours, eager = OPS[op]
    x = torch.randn(ELEMENTS // length, length, device="cuda")
    affine = torch.randn(2, length, device="cuda").unbind()
    bridge.check(ours, eager, x[: CHECKED_ELEMENTS // length], *affine)
    sides = {"ours": ours, "eager": eager, "compile": torch.compile(eager)}
    sides["compile"](x, *affine)
    expected = eager(x, *affine)
    assert (ours(x, *affine) - expected).norm() < 1e-5 * expected.norm()
    moved = x.nbytes + expected.nbytes

    def run() -> Row:
        times = bridge.bench(sides, x, *affine, bytes_moved=moved)
        row: Row = {f"{name} us": times[name].median for name in sides}
        row |= {f"over {peer}": row[f"{peer} us"] / row["ours us"] for peer in ("eager", "compile")}
        return row | {"% of copy": 100 * (times["ours"].bandwidth or 0)}

    return run


CASES: dict[str, Case] = {
    f"{op} {length}": functools.partial(_case, op, length) for op in OPS for length in LENGTHS
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """The worst case against eager, and geometric means against torch.compile and a copy."""
    timed = {name: row for name, row in rows.items() if "over eager" in row}
    if not timed:
        return []
    figures = [
        Figure("over eager, worst", min(row["over eager"] for row in timed.values()), 1),
        Figure(
            "over torch.compile, geometric mean",
            geometric_mean(row["over compile"] for row in timed.values()),
            1,
        ),
    ]
    shares = [
        row["% of copy"]
        for name, row in timed.items()
        if not name.startswith("sum") and int(name.split()[1]) >= 256
    ]
    if shares:
        name = "softmax and layer_norm, rows of 256 and more, geometric mean"
        figures.append(Figure(name, geometric_mean(shares), 90, "% of copy"))
    return figures
