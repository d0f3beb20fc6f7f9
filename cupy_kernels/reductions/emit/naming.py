"""What a generated kernel, its variables and its sets of axes are called."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from ..ir.maps import MAPS
from ..ir.nodes import Node
from ..ir.pointwise import COMPARISONS
from ..schedule.geometry import Geometry
from ..schedule.trace import Value

LONGEST_NAME = 64  # A profiler's table cuts off a longer one.

# Arithmetic is in nearly every kernel, so it names one only by the part that it plays.
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "rsqrt", "grad_rsqrt", "reciprocal", *COMPARISONS)
_PARTS = {
    "biased": "bias",
    "normalized": "norm",
    "grad_variance": "grad_norm",
    "softmax": "softmax",
}


class Identifiers:
    """Hands out each name once: `bias`, then `bias2`."""

    def __init__(self) -> None:
        # What the body of a kernel calls, or declares by itself.
        self._taken = {
            "i",
            "inner_tap",
            "line",
            "map",
            "n",
            "number",
            "position",
            "read",
            "step",
            "tap",
            "tile",
            "write",
        }

    def new(self, wanted: str) -> str:
        numbered = (f"{wanted}{count}" for count in itertools.count(2))
        name = next(n for n in itertools.chain([wanted], numbered) if n not in self._taken)
        self._taken.add(name)
        return name


def kernel_name(geometry: Geometry, names: Mapping[Node, str]) -> str:
    """The skeleton, and then as much of the work as fits: `chain_map_bias_relu`."""
    grouping = geometry.grouping
    kind = "map" if grouping.resident is None else "resident"
    if grouping.swept is not None:
        kind = "partial" if grouping.partials else "sweep"
    ops = list(_ops(geometry))
    if any(value.node.is_gradient for value, _ in ops):
        # Backward repeats much of forward, which is not what it is for.
        ops = [(value, op) for value, op in ops if value.node.op != "pointwise"]
    words = [_PARTS.get(names[v.node], op) if op in _ARITHMETIC else op for v, op in ops]
    words = [word for word in words if word not in _ARITHMETIC] or words
    name = f"chain_{kind}"
    for word in dict.fromkeys([*words, *["transpose"] * _transposes(geometry)] or ["copy"]):
        if len(name) + len(word) >= LONGEST_NAME:
            break
        name += f"_{word}"
    return name


def summary(geometry: Geometry) -> str:
    """Every op of the kernel, in order. A prime marks a derivative."""
    ops = []
    for value, op in _ops(geometry):
        if value.kind == "merge" or value in geometry.grouping.partials:
            op = f"{'merge' if value.kind == 'merge' else 'partial'} {op}"
        ops.append(f"{value.node.derivative.function}'" if value.node.op == "grad" else op)
    return " > ".join([*ops, *["transpose"] * _transposes(geometry)]) or "copy"


def axis_names(geometry: Geometry) -> list[str]:
    """One for each bit of a set of axes, as tile.cuh numbers them."""
    groups = zip(("INNER", "OUTER", "BLOCK"), geometry.ranks, strict=True)
    return [*(f"{group}_{i}" for group, rank in groups for i in range(rank)), "ALL_X", "ALL_Y"]


def axis_set(geometry: Geometry, numbers: Iterable[int]) -> str:
    names = axis_names(geometry)
    return " | ".join(names[number] for number in sorted(set(numbers))) or "NO_AXES"


def _ops(geometry: Geometry) -> Iterator[tuple[Value, str]]:
    for value in geometry.grouping.trace.values:
        node = value.node
        if value.kind in ("reduce", "merge"):
            yield value, node.reduction.reducer
        elif value.kind == "pool" and node.op == "resample":
            yield value, "grad_" * node.resampling.transposed + MAPS[node.resampling.kind].label
        elif value.kind == "pool":
            yield value, node.op.removesuffix("_winner")
        elif value.kind == "compute" and node.op == "pointwise":
            yield value, node.function
        elif value.kind == "compute" and node.op == "grad":
            yield value, f"grad_{node.derivative.function}"


def _transposes(geometry: Geometry) -> bool:
    return any(map(geometry.turn_run, geometry.operands))
