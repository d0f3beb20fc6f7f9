"""The table of weights to fold, and the launch plans of ``epilogue.cu``."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import ITEMSIZE
from ..runtime.kernel import Kernel, Plan
from .pose import BLOCK, Merge, kernel_of

SOURCE = Path(__file__).with_suffix(".cu")

# A launch takes 4 KB of arguments.
MOST_JOBS = 32
VECTOR_DTYPES = ("float32", "float16", "bfloat16")

_ROWS_PER_BLOCK = BLOCK // 32
_MENDING_BLOCKS_PER_MULTIPROCESSOR = 4  # As in the launch bounds, so that all run at once.
# cuBLAS has kernels that need this many bytes of alignment.
_ALIGNMENT = 256
_NUMBERS = (
    *("notes_at", "first_block", "outputs", "inputs", "taps"),
    *("output_stride", "input_stride", "tap_stride", "groups", "merge", "dtypes", "packed"),
)
_JOB = np.dtype(
    [
        ("addresses", np.uint64, 6),
        ("weight_at", np.int64),
        ("bias_at", np.int64),
        *((name, np.int32) for name in _NUMBERS),
        ("eps", np.float32),
    ],
    align=True,
)

# Of a weight's outputs, inputs and taps.
RowStrides = tuple[int, int, int]


class Folding(NamedTuple):
    """A weight to fold, for a conv that is not transposed.

    Attributes:
        rank: the spatial dims of the conv that torch runs.
        vectors: the dtypes of the bias, mean, variance, gamma and beta; None where there is none.
    """

    merge: Merge
    rank: int
    weight_dtype: str
    vectors: tuple[str | None, ...]
    eps: float

    @property
    def kernel(self) -> Kernel:
        return kernel_of(SOURCE, "fold_weights", self.weight_dtype, self.merge.problem.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the folded weight."""
        return (*self.merge.weight_shape[:2], *self.merge.weight_shape[-self.rank :])

    @property
    def notes(self) -> int:
        """How many numbers its notes have."""
        return 4 * self.merge.problem.outputs + 1


class FoldTable:
    """One launch of ``fold_weights``, for up to `MOST_JOBS` weights that agree in their dtypes.

    `strides` has what `row_strides` gave for each.

    Attributes:
        places: for each, where its weight and its bias start among `size` elements, and its notes
            among `notes` numbers.
    """

    def __init__(self, foldings: Sequence[Folding], strides: Sequence[RowStrides]) -> None:
        dtype = foldings[0].merge.problem.dtype
        unit = _ALIGNMENT // ITEMSIZE[dtype]
        self._jobs = np.zeros(MOST_JOBS, _JOB)
        self.places: list[tuple[int, int, int]] = []
        self.size = self.notes = blocks = 0
        for index, folding in enumerate(foldings):
            merge, problem = folding.merge, folding.merge.problem
            bias_at = self.size + -(-math.prod(merge.weight_shape) // unit) * unit
            shape = (problem.inputs // problem.groups, math.prod(merge.weight_shape[2:]))
            codes = [VECTOR_DTYPES.index(each or "float32") for each in folding.vectors]
            self._jobs[index] = (
                *(0, self.size, bias_at, self.notes, blocks, problem.outputs, *shape),
                *(*strides[index], problem.groups, merge.count),
                sum(code << 2 * place for place, code in enumerate(codes)),
                _is_packed(merge, strides[index], *shape),
                folding.eps,
            )
            self.places.append((self.size, bias_at, self.notes))
            self.size = bias_at + -(-problem.outputs // unit) * unit
            self.notes += folding.notes
            blocks += -(-problem.outputs // _ROWS_PER_BLOCK)
        self.plan = Plan(foldings[0].kernel, blocks, BLOCK)

    def struct(self, addresses: Sequence[Sequence[int]]) -> np.ndarray:
        """The kernel's `Jobs`, from each weight's address and then its vectors', 0 for none."""
        jobs = self._jobs.copy()
        jobs["addresses"][: len(addresses)] = addresses
        jobs["packed"] &= jobs["addresses"][:, 0] % 16 == 0
        return jobs


def row_strides(shape: Sequence[int], strides: Sequence[int]) -> RowStrides | None:
    """None unless one stride serves for all of a weight's taps, and 32 bits for its offsets."""
    taps = [(size, step) for size, step in zip(shape[2:], strides[2:], strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(taps)):
        return None
    if max(size * step for size, step in zip(shape, strides, strict=True) if size > 1) >= 2**30:
        return None
    outputs, inputs = (
        step if size > 1 else 0 for size, step in zip(shape[:2], strides, strict=False)
    )
    return outputs, inputs, taps[-1][1] if taps else 0


def _is_packed(merge: Merge, strides: RowStrides, inputs: int, taps: int) -> bool:
    output_stride, input_stride, tap_stride = strides
    is_in_order = (input_stride == 1 or inputs == 1) and (tap_stride == inputs or taps == 1)
    is_whole = inputs * taps % merge.pack == output_stride % merge.pack == 0
    return is_in_order and is_whole and merge.count == 1


def mend_plan(merge: Merge, weight_dtype: str, relu: bool, device: Device) -> Plan:
    """Plan ``epilogue_mend``."""
    kernel = kernel_of(
        SOURCE, "epilogue_mend", weight_dtype, merge.problem.dtype, str(relu).lower()
    )
    needed = -(-math.prod(merge.result_shape) // (merge.pack * BLOCK))
    most = _MENDING_BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors
    return Plan(kernel, min(needed, most), BLOCK)
