"""A posed conv's shapes, and the launch plans of ``pose.cu``."""

import functools
import math
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, ITEMSIZE
from ..runtime.kernel import Kernel, Plan
from .dims import Dim, Form, PosedDim, pose_dim, unposed_dim, waste

SOURCE = Path(__file__).with_suffix(".cu")

BLOCK = 256
_CELLS_PER_THREAD = _OUTPUTS_PER_THREAD = 8
_TAPS_PER_THREAD = 16
_MENDING_BLOCKS_PER_MULTIPROCESSOR = 4
_MOST_BLOCKS_ALONG_Y = 65535
_MOST_INDICES = 2**29  # Within a plane or a weight, the kernels count in 32 bits.
MOST_ELEMENTS = 2**31  # For the kernels, cuDNN's too, that count a whole tensor in 32 bits.

# These forms give one to the other dims too.
_OUTER_FORMS: dict[str, Form] = {"blocks": "copies", "patches": "patches"}


class Problem(NamedTuple):
    """A conv in `dtype`. It has three `dims`: lower ranks start with sizes of 1."""

    batch: int
    inputs: int
    outputs: int
    dims: tuple[Dim, ...]
    transposed: bool
    dtype: str
    groups: int = 1


class Posing:
    """What every pose has: a weight of its own, and a result that may need mending.

    Attributes:
        weight_shape, result_shape: of the conv that torch runs, which has `groups`.
    """

    problem: Problem
    dims: tuple[PosedDim, ...]
    weight_shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    groups = 1
    _weight_kernel: tuple[Path, str]

    @property
    def pack(self) -> int:
        """The elements in 16 bytes."""
        return 16 // ITEMSIZE[self.problem.dtype]

    @property
    def fits(self) -> bool:
        """Whether the kernels can index it."""
        sizes = math.prod(self.result_shape[2:]), math.prod(self.weight_shape)
        return max(*sizes, *self._numbers) < _MOST_INDICES

    @functools.cached_property
    def struct(self) -> np.void:
        """The kernels' `Pose`."""
        numbers = np.array(self._numbers, np.int32)
        record: np.void = numbers.view([("numbers", np.int32, numbers.shape)])[0]
        return record

    @property
    def _numbers(self) -> list[int]:
        _, inputs, outputs, dims, transposed, _, groups = self.problem
        pairs = zip(dims, self.dims, strict=True)
        numbers = [number for given, posed in pairs for number in (*given, *posed)]
        return [*numbers, transposed, inputs, outputs, groups, self.groups]

    def weight_plan(self, weight_dtype: str) -> Plan:
        """Plan the kernel that makes the weight."""
        kernel = kernel_of(*self._weight_kernel, weight_dtype, self.problem.dtype)
        return Plan(kernel, self._weight_blocks, BLOCK)

    @property
    def flags(self) -> int:
        """How many flags for ``pose_mend`` the kernel that makes the weight sets."""
        return self._weight_blocks

    @property
    def _weight_blocks(self) -> int:
        return -(-math.prod(self.weight_shape) // BLOCK)

    def inspect_plan(self) -> Plan:
        """Plan ``pose_inspect``."""
        probes = self.problem.batch * self.groups
        for dim, positions in zip(self.dims, self.result_shape[2:], strict=True):
            probes *= -(-(positions - 1) // dim.readers) + 1
        kernel = kernel_of(SOURCE, "pose_inspect", self.problem.dtype)
        return Plan(kernel, -(-probes // BLOCK), BLOCK)

    def mend_plan(self, x_dtype: str, weight_dtype: str, device: Device) -> Plan:
        """Plan ``pose_mend``."""
        kernel = kernel_of(SOURCE, "pose_mend", x_dtype, weight_dtype, self.problem.dtype)
        return Plan(kernel, _MENDING_BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors, BLOCK)


class Merge(Posing):
    """`problem` with every `count` of its groups as one, whose weight is block-diagonal."""

    _weight_kernel = SOURCE, "merge_weight"

    def __init__(self, problem: Problem, count: int) -> None:
        self.problem, self.count, self.groups = problem, count, problem.groups // count
        batch, inputs, outputs, dims, transposed, _, _ = problem
        self.dims = tuple(unposed_dim(dim, transposed) for dim in dims)
        rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
        self.weight_shape = (rows, columns // self.groups, *(dim.kernel for dim in dims))
        self.result_shape = (batch, outputs, *(dim.output for dim in dims))

    @property
    def flags(self) -> int:
        """Only ``pose_inspect`` raises one, since merging adds no zero pixels."""
        return 1


class Summed(Posing):
    """The data gradient of `problem`, which has stride 1, summed over each pixel's `repeats`."""

    def __init__(self, problem: Problem, repeats: tuple[int, ...]) -> None:
        pairs = list(zip(problem.dims, repeats, strict=True))
        dims = tuple(d._replace(input=d.output, output=d.input // n, repeat=n) for d, n in pairs)
        self.problem = problem._replace(
            inputs=problem.outputs, outputs=problem.inputs, dims=dims, transposed=True
        )
        self.dims = tuple(PosedDim(1, 0, 1, 0, (d.kernel + n - 1) // n, d.output) for d, n in pairs)
        self.result_shape = (problem.batch, problem.inputs, *(dim.output for dim in dims))
        self.weight_shape = (problem.inputs, problem.outputs, *(d.kernel + n - 1 for d, n in pairs))

    @property
    def _weight_blocks(self) -> int:
        return -(-math.prod(self.weight_shape) // (_TAPS_PER_THREAD * BLOCK))

    def inspect_weight_plan(self) -> Plan:
        """Plan ``inspect_weight``, since torch makes the weight."""
        kernel = kernel_of(SOURCE, "inspect_weight", self.problem.dtype)
        return Plan(kernel, self._weight_blocks, BLOCK)


class Pose(Posing):
    """`problem`, which has one group, as a plain conv whose width has `form` and `fold`.

    The form "blocks" gives "copies" to every dim, which is space-to-depth, and "patches" goes to
    every dim too, which leaves a 1x1 conv. With `flat`, the depth goes into the channels. The
    height, and a depth that does not, are folded by `rows`. Channels are padded to 16 bytes,
    without which cuDNN pads them itself or leaves the tensor cores out.

    Attributes:
        copies: whether the input goes through ``pose_input``. If not, it is a view.
        waste: the posed weight's taps over those that are not zero.
        needs_inspecting: whether it makes another thing of a pixel that is not finite than
            `problem` does.
        needs_mending: whether it does so of such a pixel, or of such a tap: a transposed conv
            multiplies no padding.
    """

    _weight_kernel = SOURCE, "pose_weight"

    def __init__(
        self,
        problem: Problem,
        form: Form | Literal["blocks"],
        fold: int = 1,
        flat: bool = False,
        rows: int = 1,
    ) -> None:
        self.problem, self.flat = problem, flat
        (depth, height, width), transposed = problem.dims, problem.transposed
        others = _OUTER_FORMS.get(form, "pixels")
        step = pose_dim(width, transposed, fold).step
        is_no_view = flat or width.input % step or step * problem.inputs % self.pack
        if form == "blocks" or (form == "cells" and is_no_view):
            form = "copies"
        self.dims = (
            pose_dim(depth, transposed, 1, "windows")
            if flat
            else pose_dim(depth, transposed, rows if depth.output > 1 else 1, others),
            pose_dim(height, transposed, rows if height.output > 1 else 1, others),
            pose_dim(width, transposed, fold, form),
        )
        used = problem.inputs * math.prod(dim.cell for dim in self.dims)
        inputs = -(-used // self.pack) * self.pack
        outputs = problem.outputs * math.prod(dim.period for dim in self.dims)
        self.copies = flat or form not in ("pixels", "cells") or inputs != used
        self.input_shape = (problem.batch, inputs, *(dim.cells for dim in self.dims))
        self.weight_shape = (outputs, inputs, *(dim.kernel for dim in self.dims))
        self.result_shape = (problem.batch, outputs, *(dim.positions for dim in self.dims))

        pairs = list(zip(problem.dims, self.dims, strict=True))
        self.waste = math.prod(waste(given, transposed, posed) for given, posed in pairs)
        self.needs_inspecting = self.waste > 1 or any(dim.repeat > 1 for dim in problem.dims)
        is_padded = any(posed.reads_outside(given.input) for given, posed in pairs)
        self.needs_mending = self.needs_inspecting or (transposed and is_padded)

    @property
    def fits(self) -> bool:
        """Whether the kernels can index it."""
        is_narrow = self.input_shape[1] <= _MOST_BLOCKS_ALONG_Y * BLOCK * self.pack
        return is_narrow and math.prod(self.input_shape[3:]) < _MOST_INDICES and super().fits

    @property
    def is_whole(self) -> bool:
        """Whether the result holds the given conv's outputs and no others."""
        pairs = zip(self.problem.dims, self.dims, strict=True)
        return all(not d.shift and d.positions * d.period == g.output for g, d in pairs)

    @property
    def is_a_view(self) -> bool:
        """Whether the result lies in memory just as the given conv's does in channels_last."""
        return self.is_whole and self.dims[0].period == self.dims[1].period == 1

    @property
    def _weight_blocks(self) -> int:
        outputs = self.problem.outputs
        threads = math.prod(self.weight_shape) // outputs * -(-outputs // _OUTPUTS_PER_THREAD)
        return -(-threads // BLOCK)

    def input_plan(self, x_dtype: str, packed: bool) -> tuple[Plan, int]:
        """Plan ``pose_input``, and count its blocks for each plane."""
        batch, channels, depth, height, width = self.input_shape
        parts = -(-channels // (BLOCK * self.pack))
        packs = -(-channels // (parts * self.pack))
        block = (packs, BLOCK // packs)
        per_plane = -(-height * width // (block[1] * _CELLS_PER_THREAD))
        kernel = kernel_of(SOURCE, "pose_input", x_dtype, self.problem.dtype, str(packed).lower())
        return Plan(kernel, (batch * depth * per_plane, parts), block), per_plane

    def weight_backward_plan(self) -> Plan:
        """Plan ``pose_weight_backward``."""
        problem = self.problem
        size = problem.outputs * problem.inputs * math.prod(dim.kernel for dim in problem.dims)
        kernel = kernel_of(SOURCE, "pose_weight_backward", problem.dtype)
        return Plan(kernel, -(-size // BLOCK), BLOCK)


@functools.cache
def kernel_of(source: Path, name: str, *arguments: str) -> Kernel:
    """An instance of a template, whose arguments may be the names of dtypes."""
    return Kernel(source, f"{name}<{', '.join(C_TYPE.get(each, each) for each in arguments)}>")
