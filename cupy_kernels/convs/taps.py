"""A conv whose taps move into its output channels, and the launch plans of ``taps.cu``."""

import math
from pathlib import Path

from ..runtime.kernel import Plan
from .pose import BLOCK, MOST_ELEMENTS, Merge, Problem, kernel_of

SOURCE = Path(__file__).with_suffix(".cu")


class Taps:
    """`problem` as a conv one tap wide or, `by_rows`, as a matmul for each row of its taps.

    The first fills the tensor cores' tiles where there are few output channels. The second needs
    no dilated kernel, and leaves out the rows of pixels that a row of taps never meets.

    Attributes:
        struct: the kernels' `Pose`.
        weight_shape: with the rows of taps, the columns and the outputs along its first dim.
        parts_shape: of the products, with the rows of taps and the batch along its first dim.
    """

    def __init__(self, problem: Problem, by_rows: bool) -> None:
        self.problem, self.by_rows, self._plain = problem, by_rows, Merge(problem, 1)
        depth, height, width = problem.dims
        rows, channels = height.kernel if by_rows else 1, width.kernel * problem.outputs
        lines = height.input if by_rows else height.output
        self.weight_shape = (
            rows * channels,
            problem.inputs,
            depth.kernel,
            height.kernel // rows,
            1,
        )
        self.parts_shape = (rows * problem.batch, channels, depth.output, lines, width.input)
        self.struct = self._plain.struct

    @property
    def fits(self) -> bool:
        """Whether the conv can take this pose."""
        problem, plain = self.problem, self._plain
        is_plain = problem.groups == 1 and not problem.transposed
        has_stride = any(dim.stride > 1 for dim in problem.dims)
        is_indexed = plain.fits and math.prod(plain.result_shape) < MOST_ELEMENTS
        return is_plain and is_indexed and not has_stride and problem.outputs % plain.pack == 0

    @property
    def lines(self) -> list[range]:
        """For each row of taps, the rows of pixels that it meets."""
        height = self.problem.dims[1]
        starts = [row * height.dilation - height.padding for row in range(height.kernel)]
        return [range(max(start, 0), min(start + height.output, height.input)) for start in starts]

    def weight_plan(self, weight_dtype: str) -> Plan:
        """Plan ``move_taps``."""
        kernel = kernel_of(SOURCE, "move_taps", weight_dtype, self.problem.dtype)
        return Plan(kernel, self.weight_shape[0], BLOCK)

    def sum_plan(self, weight_dtype: str) -> Plan:
        """Plan ``sum_taps``."""
        dtype = self.problem.dtype
        kernel = kernel_of(SOURCE, "sum_taps", weight_dtype, dtype, str(dtype == "float16").lower())
        packs = math.prod(self._plain.result_shape) // self._plain.pack
        return Plan(kernel, -(-packs // BLOCK), BLOCK)
