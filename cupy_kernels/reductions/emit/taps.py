"""Writes the loop over the taps of a pool, or of a read through index maps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..ir.maps import MAPS
from ..ir.nodes import Node
from ..schedule.geometry import Geometry
from ..schedule.strips import most_unrolled, taps_per_dim
from ..schedule.trace import Value
from .naming import axis_set

_SLIDE_FIELDS = "// axis, kernel, stride, padding, dilation, overhang, edges; the two sizes"
_MAP_FIELDS = "// input size, output size, amount, scale"


class TapLoop(NamedTuple):
    """The loop that gathers `value` in the variable `name`, for the tile at `place`.

    `integers` and `number` make their operand a run-time argument, and give its expression.
    """

    geometry: Geometry
    value: Value
    name: str
    place: str
    tap: str
    integers: Callable[[str, list[int]], str]
    number: Callable[[Node], str]

    def lines(self, body: list[str]) -> list[str]:
        """`body` reads at the variable `tap`."""
        return self._resample(body) if self.value.node.op == "resample" else self._pool(body)

    @property
    def _axes(self) -> str:
        varying = (*self.value.axes, *self.value.pool.along)
        return axis_set(self.geometry, map(self.geometry.number_of, varying))

    def _field(self, what: str, dim: int, number: int) -> str:
        return self.integers(f"{self.name}_{what}{dim}", [number])

    def _scalar(self, number: float) -> str:
        return f"Real({self.number(Node('scalar', (), (), number))})"

    def _pool(self, body: list[str]) -> list[str]:
        node, name, place = self.value.node, self.name, self.place
        window = node.window
        dims = len(window.kernel)
        sizes = (node.args[0].shape[-dims:], node.shape[-dims:])
        inputs, outputs = reversed(sizes) if node.op == "unpool" else sizes
        slides = []
        for dim, axis in reversed(list(enumerate(self.value.pool.along))):
            stride, padding = window.stride[dim], window.padding[dim]
            span, dilation = window.spans[dim], window.dilation[dim]
            # The padding serves as a bound, so that the sizes seldom change the source.
            past = (outputs[dim] - 1) * stride - padding + span - inputs[dim]
            overhang = padding if past <= padding else padding + stride - 1
            number = self.geometry.number_of(axis)
            is_cramped = span + dilation - 1 > inputs[dim]
            is_shared = self.geometry.tiling.strips and number >= self.geometry.ranks[0]
            edges = "MOVED" if overhang else "FLUSH"
            if is_shared or (overhang and is_cramped):
                edges = "CLAMPED"
            constants = (number, window.kernel[dim], stride, padding, dilation, overhang, edges)
            fields = (
                self._field("input", dim, inputs[dim]),
                self._field("output", dim, outputs[dim]),
            )
            slides.append(f"Slide<{', '.join(map(str, constants))}>({place}, {', '.join(fields)})")
        counts_padding = str(window.count_include_pad).lower()
        averaging = f"Averaging<{counts_padding}, {window.divisor_override or 0}>"
        pool = {
            "avg_pool": f"AvgPool<{self._axes}, {averaging}>",
            "unpool": f"Unpool<{self._axes}, {averaging}>",
        }.get(node.op, f"MaxPool<{self._axes}>")
        tap = "Cover" if node.op == "unpool" else "Tap"
        *leading, length = taps_per_dim(self.value)
        lines = math.prod(leading)
        # Whole lines at a time, as many as keep the registers few.
        most = most_unrolled(self.value)
        outer, inner = lines if lines * length <= most else 1, length if length <= most else 4
        at_tap = f"const {tap} {self.tap}({name}_window, line, i);"
        slides = [*(f"{slide}," for slide in slides[:-1]), f"{slides[-1]});"]
        return [
            f"const Window {name}_window({place},",
            *indented(indented([_SLIDE_FIELDS, *slides])),
            f"{pool} {name};",
            *_loop("line", lines, outer, _loop("i", length, inner, [at_tap, *body])),
            *([f"{name}.divide({name}_window);"] if node.op == "avg_pool" else []),
        ]

    def _resample(self, body: list[str]) -> list[str]:
        resampling, name = self.value.node.resampling, self.name
        head, tap = [_MAP_FIELDS], f"unmoved({self.place})"
        for each, axis in zip(resampling.maps, self.value.pool.along, strict=True):
            sizes = {"input": each.inputs, "output": each.outputs, "amount": each.amount}
            fields = [self._field(what, each.dim, size) for what, size in sizes.items()]
            fields.append(self._scalar(resampling.scale(each)))
            index_map = f"index_map::{MAPS[resampling.kind].struct}{{{', '.join(fields)}}}"
            if resampling.transposed:
                index_map = f"index_map::transposed({index_map})"
            along = f"taps_along<{self.geometry.number_of(axis)}>({self.place}, {index_map})"
            head.append(f"const auto {name}_dim{each.dim} = {along};")
            tap = f"{name}_dim{each.dim}.at({tap}, i{each.dim})"

        loop = [f"const auto {self.tap} = {tap};", *body]
        for dim in reversed(resampling.dims):
            count = resampling.fixed_taps or f"{name}_dim{dim}.count"
            unroll = resampling.fixed_taps or (2 if dim == resampling.dims[-1] else 1)
            loop = _loop(f"i{dim}", count, unroll, loop)
        copies = str(resampling.fixed_taps == 1).lower()
        state = f"Resample<{self._axes}, {copies}> {name}({self._scalar(resampling.fill)});"
        return [*head, state, *loop]


def _loop(counter: str, count: int | str, unroll: int, body: list[str]) -> list[str]:
    opening = f"for (int {counter} = 0; {counter} < {count}; ++{counter}) {{"
    pragma = "#pragma unroll" if unroll == count else f"#pragma unroll {unroll}"
    return [pragma, opening, *indented(body), "}"]


def indented(lines: list[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]
