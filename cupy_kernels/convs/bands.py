"""A depthwise conv as banded matrices, and the launch plans of ``bands.cu``."""

import math
from pathlib import Path

import numpy as np

from ..runtime.kernel import Plan
from .dims import Dim
from .pose import BLOCK, MOST_ELEMENTS, Merge, Problem, kernel_of

SOURCE = Path(__file__).with_suffix(".cu")

GROUP = 64  # As in the source.
_CELLS = (8, 16, 32, GROUP)


class Bands:
    """`problem` as a grouped conv along its height, whose channels are the pixels of a row.

    That multiplies mostly zeros, but on the tensor cores.

    Attributes:
        struct, tiling: the kernels' `Pose` and `Tiling`.
        cells_shape, weight_shape, result_shape: of the 2-d conv that torch runs. It has `groups`,
            and along its last dim the `padding`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self._plain = problem, Merge(problem, 1)
        _, height, width = problem.dims
        cell = next((n for n in _CELLS if n >= max(width.input, width.output)), 0)
        step, lead = cell, 0
        if not cell:
            cell, step, lead = GROUP, GROUP - _span(width), self._reach(width)
        self._step, self.padding = step, self._reach(height)
        self.struct = self._plain.struct
        self.tiling = np.array((cell, step, lead), np.int32).view([("numbers", np.int32, (3,))])[0]

        channels, tiles = problem.inputs * cell, -(-width.output // max(step, 1))
        self.groups = channels // GROUP
        self.cells_shape = (problem.batch, channels, tiles, height.input)
        self.weight_shape = (channels, GROUP, 1, height.kernel)
        self.result_shape = (problem.batch, channels, tiles, height.output)

    @property
    def fits(self) -> bool:
        """Whether the conv can take this pose."""
        problem, (depth, height, width) = self.problem, self.problem.dims
        is_depthwise = problem.inputs == problem.outputs == problem.groups
        is_plain = depth == Dim() and height.stride == width.stride == 1 and self.padding >= 0
        lines = height.input + 2 * self.padding - _span(height)
        shapes = self.cells_shape, self.weight_shape, self.result_shape
        return (
            is_depthwise
            and is_plain
            and lines == height.output
            and problem.inputs % (GROUP // _CELLS[0]) == 0
            and (self._step >= width.output or 2 * self._step >= GROUP)
            and self._plain.fits
            and max(map(math.prod, shapes)) < MOST_ELEMENTS
        )

    def make_plan(self, weight_dtype: str) -> tuple[Plan, int]:
        """Plan ``make_bands``, and count its blocks that make the weight."""
        kernel = kernel_of(SOURCE, "make_bands", weight_dtype, self.problem.dtype)
        blocks = -(-math.prod(self.weight_shape) // (self._plain.pack * BLOCK))
        return Plan(kernel, blocks + self._blocks(self.cells_shape), BLOCK), blocks

    def read_plan(self, weight_dtype: str) -> Plan:
        """Plan ``read_bands``."""
        kernel = kernel_of(SOURCE, "read_bands", weight_dtype, self.problem.dtype)
        return Plan(kernel, self._blocks(self.result_shape), BLOCK)

    def _blocks(self, shape: tuple[int, ...]) -> int:
        return -(-math.prod(shape) // (self._plain.pack**2 * BLOCK))

    def _reach(self, dim: Dim) -> int:
        """How far before an output its first pixel lies."""
        return _span(dim) - dim.padding if self.problem.transposed else dim.padding


def _span(dim: Dim) -> int:
    return (dim.kernel - 1) * dim.dilation
