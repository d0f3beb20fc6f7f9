"""The shapes of a transposed conv that runs as a plain one, and the plans of ``flip.cu``."""

import math
from pathlib import Path

from ..runtime.kernel import Plan
from .dims import unposed_dim
from .pose import BLOCK, MOST_ELEMENTS, Posing, Problem, kernel_of

SOURCE = Path(__file__).with_suffix(".cu")


class Flip(Posing):
    """`problem`, which is transposed, as a plain conv with the same groups and a flipped weight.

    Attributes:
        spreads: whether it has a stride, so that zeros go between the input's pixels.
        needs_mending: whether a tap meets these zeros, or padding, as in `problem` none does.
        input_shape, padding: of the plain conv, whose stride is 1.
    """

    _weight_kernel = SOURCE, "flip_weight"

    def __init__(self, problem: Problem) -> None:
        batch, inputs, outputs, dims, _, _, groups = problem
        self.problem, self.groups = problem, groups
        self.dims = tuple(unposed_dim(dim, True) for dim in dims)
        self.spreads = any(dim.stride > 1 for dim in dims)
        spans = [(dim.kernel - 1) * dim.dilation for dim in dims]
        self.padding = tuple(span - dim.padding for span, dim in zip(spans, dims, strict=True))
        self.needs_mending = self.spreads or any(self.padding)
        sizes = (d.output + 2 * d.padding - span for span, d in zip(spans, dims, strict=True))
        self.input_shape = (batch, inputs, *sizes)
        self.weight_shape = (outputs, inputs // groups, *(dim.kernel for dim in dims))
        self.result_shape = (batch, outputs, *(dim.output for dim in dims))

    @property
    def fits(self) -> bool:
        """Whether the conv can take it, and the kernels can index it."""
        pairs = zip(self.problem.dims, self.input_shape[2:], strict=True)
        if not self.problem.transposed or any(size > d.input * d.stride for d, size in pairs):
            return False
        is_small = math.prod(self.input_shape) < MOST_ELEMENTS
        return min(self.padding) >= 0 and is_small and super().fits

    def spread_plan(self) -> Plan:
        """Plan ``spread_pixels``, for an input that starts at a multiple of 16 bytes."""
        batch, inputs, _, dims, _, dtype, _ = self.problem
        pack = math.gcd(inputs, self.pack)
        packs = batch * inputs // pack * math.prod(dim.input for dim in dims)
        return Plan(kernel_of(SOURCE, "spread_pixels", dtype, str(pack)), -(-packs // BLOCK), BLOCK)
