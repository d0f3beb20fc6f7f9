"""A posed conv's shapes, and the launch plans of ``pose.cu``."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, ITEMSIZE
from ..runtime.kernel import Kernel, Plan
from .dims import Dim, Form, pose_dim, waste

SOURCE = Path(__file__).with_suffix(".cu")

_BLOCK = 256
_CELLS_PER_THREAD = 8
_MENDING_BLOCKS_PER_MULTIPROCESSOR = 4
_MOST_INDICES = 2**29  # Within a plane or a weight, the kernels count in 32 bits.


class Problem(NamedTuple):
    """A conv with one group, in `dtype`. It has three `dims`: lower ranks start with sizes of 1."""

    batch: int
    inputs: int
    outputs: int
    dims: tuple[Dim, ...]
    transposed: bool
    dtype: str


class Pose:
    """`problem` as a plain conv whose width has `form` and is folded by `fold`.

    With `flat`, the depth goes into the channels. Channels are padded to 16 bytes, without which
    cuDNN pads them itself or leaves the tensor cores out.

    Attributes:
        copies: whether the input goes through ``pose_input``. If not, it is a view.
        waste: the posed weight's taps over those that are not zero.
    """

    def __init__(self, problem: Problem, form: Form, fold: int = 1, flat: bool = False) -> None:
        self.problem, self.flat = problem, flat
        (depth, height, width), transposed = problem.dims, problem.transposed
        self.pack = 16 // ITEMSIZE[problem.dtype]
        step = pose_dim(width, transposed, fold).step
        if form == "cells" and (flat or width.input % step or step * problem.inputs % self.pack):
            form = "copies"
        self.dims = (
            pose_dim(depth, transposed, 1, "windows" if flat else "pixels"),
            pose_dim(height, transposed),
            pose_dim(width, transposed, fold, form),
        )
        used = problem.inputs * math.prod(dim.cell for dim in self.dims)
        inputs = -(-used // self.pack) * self.pack
        outputs = problem.outputs * math.prod(dim.period for dim in self.dims)
        self.copies = flat or form in ("copies", "windows") or inputs != used
        self.input_shape = (problem.batch, inputs, *(dim.cells for dim in self.dims))
        self.weight_shape = (outputs, inputs, *(dim.kernel for dim in self.dims))
        self.result_shape = (problem.batch, outputs, *(dim.positions for dim in self.dims))

        pairs = list(zip(problem.dims, self.dims, strict=True))
        self.waste = math.prod(waste(given, transposed, posed) for given, posed in pairs)
        self._numbers = [number for given, posed in pairs for number in (*given, *posed)]
        self._numbers += [transposed, problem.inputs, problem.outputs]

    @property
    def fits(self) -> bool:
        """Whether the kernels can index it, and a block can hold a cell."""
        sizes = (self.input_shape[3:], self.result_shape[2:], self.weight_shape)
        is_narrow = not self.copies or self.input_shape[1] <= _BLOCK * self.pack
        return is_narrow and max(*map(math.prod, sizes), *self._numbers) < _MOST_INDICES

    @functools.cached_property
    def struct(self) -> np.void:
        """The kernels' `Pose`."""
        numbers = np.array(self._numbers, np.int32)
        record: np.void = numbers.view([("numbers", np.int32, numbers.shape)])[0]
        return record

    def weight_plan(self, weight_dtype: str) -> Plan:
        """Plan ``pose_weight``."""
        kernel = _kernel("pose_weight", weight_dtype, self.problem.dtype)
        return Plan(kernel, -(-math.prod(self.weight_shape) // _BLOCK), _BLOCK)

    def input_plan(self, x_dtype: str, packed: bool) -> tuple[Plan, int]:
        """Plan ``pose_input``, and count its blocks for each plane."""
        batch, channels, depth, height, width = self.input_shape
        block = (channels // self.pack, _BLOCK * self.pack // channels)
        per_plane = -(-height * width // (block[1] * _CELLS_PER_THREAD))
        kernel = _kernel("pose_input", x_dtype, self.problem.dtype, str(packed).lower())
        return Plan(kernel, batch * depth * per_plane, block), per_plane

    def inspect_plan(self) -> Plan:
        """Plan ``pose_inspect``."""
        probes = self.problem.batch * math.prod(
            -(-(dim.positions - 1) // max(dim.taps // dim.step, 1)) + 1 for dim in self.dims
        )
        return Plan(_kernel("pose_inspect", self.problem.dtype), -(-probes // _BLOCK), _BLOCK)

    def mend_plan(self, x_dtype: str, weight_dtype: str, device: Device) -> Plan:
        """Plan ``pose_mend``."""
        kernel = _kernel("pose_mend", x_dtype, weight_dtype, self.problem.dtype)
        return Plan(kernel, _MENDING_BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors, _BLOCK)


@functools.cache
def _kernel(name: str, *arguments: str) -> Kernel:
    return Kernel(SOURCE, f"{name}<{', '.join(C_TYPE.get(each, each) for each in arguments)}>")
