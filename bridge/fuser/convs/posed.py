"""Runs a conv in one of the poses of `cupy_kernels.convs`. It has no gradient.

Results are detached from what they view, since autograd forbids some writes to a view.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.launch import run, strided
from bridge.op.replay import Replays, Results
from cupy_kernels.convs.pose import Merge, Pose, Posing
from cupy_kernels.reductions.ir.nodes import Phases, Shape
from cupy_kernels.runtime.arguments import Strided
from cupy_kernels.runtime.background import finish_compiling, start_compiling
from cupy_kernels.runtime.device import CPU, get_device
from cupy_kernels.runtime.kernel import Kernel

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from .conv import Conv, in_channels_last


class Launching:
    """A step's function that launches `kernels` of ours around a conv."""

    def __init__(self, conv: Conv) -> None:
        self.conv = conv
        self.kernels: list[Kernel] = []
        self._card = get_device(conv.device.index if conv.device.type == "cuda" else CPU)

    def prepare(self) -> None:
        """Starts compiling, unless a graph is being captured: other threads must then keep away."""
        if self.conv.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            start_compiling(self.kernels, self._card)

    def _empty(self, shape: Shape) -> Tensor:
        dtype, device = self.conv.dtype, self.conv.device
        return torch.empty_strided(shape, channels_last(shape), dtype=dtype, device=device)

    def _flags(self, pose: Posing) -> Tensor:
        return torch.empty(pose.flags, dtype=torch.int32, device=self.conv.device)


def in_5d(tensor: Tensor) -> Strided:
    """A conv's operand as the kernels take it."""
    return strided(tensor[:, :, *[None] * (5 - tensor.ndim)])


class _Mending(Launching):
    """A conv whose posed weight may spread what is not finite."""

    def __init__(self, conv: Conv, pose: Pose | Merge, x_dtype: str) -> None:
        super().__init__(conv)
        is_inspected = isinstance(pose, Merge) or pose.needs_inspecting
        weight_dtype, self._pose = dtype_name(conv.weight_dtype), pose
        self._weight_plan = pose.weight_plan(weight_dtype)
        self._inspect_plan = pose.inspect_plan() if is_inspected else None
        self._mend_plan = pose.mend_plan(x_dtype, weight_dtype, self._card)
        self._mend_kernels = [plan.kernel for plan in (self._inspect_plan, self._mend_plan) if plan]
        self._before, self._after = Replays(), Replays()

    def _mend(self, x: Tensor, weight: Tensor, result: Tensor, flags: Tensor) -> Results:
        pose = self._pose
        whole = strided(result.as_strided(pose.result_shape, channels_last(pose.result_shape)))
        if self._inspect_plan:
            run(self._inspect_plan, whole, flags, pose.struct)
        run(self._mend_plan, in_5d(x), in_5d(weight), whole, flags, len(flags), pose.struct)
        return (None,)


def merged(conv: Conv, merge: Merge) -> Conv:
    """The conv that torch runs for `conv` with merged groups."""
    shape = (*merge.weight_shape[:2], *conv.weight_shape[2:])
    return dataclasses.replace(
        conv,
        geometry=conv.geometry._replace(groups=merge.groups),
        weight_shape=shape,
        weight_strides=channels_last(shape),
        weight_dtype=conv.dtype,
        plain_gradient=False,
    )


class MergedConv(_Mending):
    """`conv` of an input in channels_last, with fewer and wider groups."""

    def __init__(self, conv: Conv, merge: Merge) -> None:
        super().__init__(conv, merge, dtype_name(conv.dtype))
        self._merged = merged(conv, merge)
        self.kernels = [self._weight_plan.kernel, *self._mend_kernels]

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        given = x.resolve_neg(), weight.resolve_neg()
        posed, flags = self._before.run(None, given[1:], self._operands, given[1])
        result = self._convolve(given[0], posed)
        self._after.run(None, (*given, result, flags), self._mend, *given, result, flags)
        return result

    def _operands(self, weight: Tensor) -> Results:
        finish_compiling(self.kernels, self._card)
        flags, posed = self._flags(self._pose), self._empty(self._merged.weight_shape)
        run(self._weight_plan, in_5d(weight), in_5d(posed), flags, self._pose.struct)
        return posed, flags

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return in_channels_last(self._merged(x, weight))


class Cells(Launching):
    """Makes the input of a pose from that of `conv`, which has `x_dtype` and probably `x_strides`.

    Attributes:
        settings: the stride and the padding of the posed conv.
    """

    def __init__(self, conv: Conv, pose: Pose, x_dtype: str, x_strides: Shape) -> None:
        super().__init__(conv)
        self._pose, self._x_dtype = pose, x_dtype
        self._is_2d = pose.flat or len(conv.shape) < 5
        slides = pose.dims[self._is_2d :]
        self.settings = [dim.stride for dim in slides], [dim.padding for dim in slides]
        self._layout = self.for_torch(pose.input_shape)
        if pose.copies:
            self.kernels = [pose.input_plan(x_dtype, self._is_packed(x_strides, 0))[0].kernel]

    def __call__(self, x: Tensor) -> Tensor:
        pose = self._pose
        if not pose.copies:
            return in_channels_last(x).as_strided(*self._layout)
        cells = self._empty(pose.input_shape)
        is_packed = self._is_packed(x.stride(), x.data_ptr() // x.element_size())
        plan, blocks_per_plane = pose.input_plan(self._x_dtype, is_packed)
        run(plan, in_5d(x), strided(cells), pose.struct, blocks_per_plane)
        return cells.as_strided(*self._layout)

    def for_torch(self, shape: Shape) -> tuple[Shape, Shape]:
        """The shape and strides of a dense tensor. A 2-d conv takes its depth in the batch."""
        if self._is_2d:
            shape = (shape[0] * shape[2], shape[1], *shape[3:])
        return shape, channels_last(shape)

    def _is_packed(self, strides: Shape, start: int) -> bool:
        batch, channel, *space = strides
        numbers = (self.conv.shape[1], batch, *space, start)
        return channel == 1 and not any(number % self._pose.pack for number in numbers)


class PosedConv(_Mending):
    """`conv` of an input in channels_last, or in any layout and dtype if the pose copies it.

    Attributes:
        phases: how the result holds the conv's output, or None if it is that output.
        shape, strides: of the result. It may have gaps.
    """

    def __init__(self, conv: Conv, pose: Pose, x_dtype: str, x_strides: Shape) -> None:
        super().__init__(conv, pose, x_dtype)
        self.pose, rank = pose, len(conv.shape) - 2
        dims = pose.dims[-rank:]
        self.shape: Shape = (*pose.result_shape[:2], *pose.result_shape[-rank:])
        self.strides = channels_last(self.shape)
        self.phases: Phases | None = None
        self._start = 0
        if any(dim.period > 1 for dim in dims[:-1]):
            self.phases = Phases(tuple(d.period for d in dims), tuple(d.shift for d in dims))
        else:  # Phases of the width alone lie where channels_last has its pixels.
            self.shape = conv.output_shape
            self.strides = (*self.strides[:-1], self.shape[1])
            self._start = sum(d.shift * s for d, s in zip(dims, self.strides[2:], strict=True))

        self._cells = Cells(conv, pose, x_dtype, x_strides)
        self.kernels = [self._weight_plan.kernel, *self._cells.kernels]
        if pose.needs_mending:
            self.kernels += self._mend_kernels

    def __call__(self, x: Tensor, weight: Tensor, cells: Tensor | None = None) -> Tensor:
        """The caller may have the `cells` of x already."""
        given, copies = (x.resolve_neg(), weight.resolve_neg()), self.pose.copies and cells is None
        copied, posed, flags = self._before.run(copies, given, self._operands, *given, copies)
        cells = copied if copies else cells
        result = self._convolve(self._cells(given[0]) if cells is None else cells, posed)
        if flags is not None:
            self._after.run(None, (*given, result, flags), self._mend, *given, result, flags)
        return result.as_strided(self.shape, self.strides, self._start).detach()

    def _operands(self, x: Tensor, weight: Tensor, copies: bool) -> Results:
        """The cells if it `copies` them, the posed weight, and if it needs mending its flags."""
        finish_compiling(self.kernels, self._card)
        pose = self.pose
        flags = self._flags(pose) if pose.needs_mending else None
        posed = self._empty(pose.weight_shape)
        run(self._weight_plan, in_5d(weight), strided(posed), flags, pose.struct)
        cells = self._cells(x) if copies else None
        return cells, posed.as_strided(*self._cells.for_torch(pose.weight_shape)), flags

    def _convolve(self, cells: Tensor, weight: Tensor) -> Tensor:
        """The result, dense in channels_last."""
        function = F.conv2d if cells.ndim == 4 else F.conv3d
        return in_channels_last(function(cells, weight, None, *self._cells.settings))
