"""Writes the loop over the taps of a pool, or of a read through index maps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..ir.maps import MAPS
from ..ir.nodes import Node
from ..schedule.geometry import Geometry
from ..schedule.trace import Value
from ..schedule.work import tap_count
from .naming import axis_set

_SLIDE_FIELDS = "// axis, kernel, stride, padding, dilation, ragged, input size, output size"
_MAP_FIELDS = "// input size, output size, amount, scale"


class TapLoop(NamedTuple):
    """The loop that gathers `value` in the variable `name`, for the tile at `place`.

    `index` and `number` make an integer or a scalar a run-time argument, and give its expression.
    """

    geometry: Geometry
    value: Value
    name: str
    place: str
    index: Callable[[str, list[int]], str]
    number: Callable[[Node], str]

    def lines(self, body: list[str]) -> list[str]:
        """`body` reads at `tap`."""
        return self._resample(body) if self.value.node.op == "resample" else self._pool(body)

    @property
    def _axes(self) -> str:
        varying = (*self.value.axes, *self.value.pool.along)
        return axis_set(self.geometry, map(self.geometry.number_of, varying))

    def _field(self, what: str, dim: int, number: int) -> str:
        return self.index(f"{self.name}_{what}{dim}", [number])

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
            ragged = padding > 0 or (outputs[dim] - 1) * stride + window.spans[dim] > inputs[dim]
            constants = (window.kernel[dim], stride, padding, window.dilation[dim], ragged)
            slides.append(
                f"{{{self.geometry.number_of(axis)}, {', '.join(map(str, constants)).lower()}, "
                f"{self._field('input', dim, inputs[dim])}, "
                f"{self._field('output', dim, outputs[dim])}}},"
            )
        averaging = f"{str(window.count_include_pad).lower()}, {window.divisor_override or 0}"
        pool = {"avg_pool": "AvgPool", "unpool": "Unpool"}.get(node.op, "MaxPool")
        tap, taps = "Cover" if node.op == "unpool" else "Tap", tap_count(self.value)
        # Whole rows of the window at a time, as many as keep the registers few.
        unroll = taps if taps <= 9 else window.kernel[-1] if window.kernel[-1] <= 9 else 4
        return [
            f"const Window<{dims}> {name}_window = {{{{",
            *indented(indented([_SLIDE_FIELDS, *slides])),
            f"}}, {averaging}}};",
            f"{pool}<{self._axes}> {name};",
            f"#pragma unroll {unroll}",
            f"for (int i = 0; i < {taps}; ++i) {{",
            f"  const {tap}<{dims}> tap = {{{place}, {name}_window, i}};",
            *indented(body),
            "}",
            *([f"{name}.divide({place}, {name}_window);"] if node.op == "avg_pool" else []),
        ]

    def _resample(self, body: list[str]) -> list[str]:
        resampling, name = self.value.node.resampling, self.name
        head, tap = [_MAP_FIELDS], f"Unmoved{{{self.place}}}"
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

        loop = [f"const auto tap = {tap};", *body]
        for dim in reversed(resampling.dims):
            count = resampling.fixed_taps or f"{name}_dim{dim}.count"
            unroll = resampling.fixed_taps or (2 if dim == resampling.dims[-1] else 1)
            opening = f"for (int i{dim} = 0; i{dim} < {count}; ++i{dim}) {{"
            loop = [f"#pragma unroll {unroll}", opening, *indented(loop), "}"]
        copies = str(resampling.fixed_taps == 1).lower()
        state = f"Resample<{self._axes}, {copies}> {name}({self._scalar(resampling.fill)});"
        return [*head, state, *loop]


def indented(lines: list[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]
