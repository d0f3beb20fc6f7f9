"""Runs a conv in one of the poses of `cupy_kernels.convs`. It has no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.launch import run, strided
from bridge.op.replay import Replays, Results
from cupy_kernels.convs.pose import Pose
from cupy_kernels.reductions.ir.nodes import Phases, Shape
from cupy_kernels.runtime.arguments import Strided
from cupy_kernels.runtime.background import finish_compiling, start_compiling
from cupy_kernels.runtime.device import CPU, get_device

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from .conv import Conv


class PosedConv:
    """`conv` of an input in channels_last, or in any layout and dtype if the pose copies it.

    Attributes:
        phases: how the result holds the conv's output, or None if it is that output.
        shape, strides: of the result. It may have gaps.
        kernels: those that a call launches, if x has `x_strides`.
    """

    def __init__(self, conv: Conv, pose: Pose, x_dtype: str, x_strides: Shape) -> None:
        self.conv, self.pose = conv, pose
        self._rank = rank = len(conv.shape) - 2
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

        self._is_2d = pose.flat or rank < 3
        slides = pose.dims[self._is_2d :]
        self._settings = [dim.stride for dim in slides], [dim.padding for dim in slides]
        self._cells = self._for_torch(pose.input_shape)

        self._x_dtype, weight_dtype = x_dtype, dtype_name(conv.weight_dtype)
        self._card = get_device(conv.device.index if conv.device.type == "cuda" else CPU)
        self._weight_plan = pose.weight_plan(weight_dtype)
        self._mend_plans = pose.inspect_plan(), pose.mend_plan(x_dtype, weight_dtype, self._card)
        self.kernels = [self._weight_plan.kernel]
        if pose.copies:
            self.kernels.append(pose.input_plan(x_dtype, self._is_packed(x_strides, 0))[0].kernel)
        if pose.waste > 1:
            self.kernels += [plan.kernel for plan in self._mend_plans]
        self._before, self._after = Replays(), Replays()

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        given = x.resolve_neg(), weight.resolve_neg()
        cells, posed, flag = self._before.run(None, given, self._operands, *given)
        result = self._convolve(
            given[0].as_strided(*self._cells) if cells is None else cells, posed
        )
        if flag is not None:
            self._after.run(None, (*given, result, flag), self._mend, *given, result, flag)
        return result.as_strided(self.shape, self.strides, self._start)

    def prepare(self) -> None:
        """Starts compiling, unless a graph is being captured: other threads must then keep away."""
        if self.conv.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            start_compiling(self.kernels, self._card)

    def _operands(self, x: Tensor, weight: Tensor) -> Results:
        """The cells if they are a copy, the posed weight, and if that has zero taps a flag."""
        finish_compiling(self.kernels, self._card)
        pose, cells = self.pose, None
        flag = x.new_empty(1, dtype=torch.int32) if pose.waste > 1 else None
        posed = self._empty(pose.weight_shape)
        run(self._weight_plan, self._in_5d(weight), strided(posed), flag, pose.struct)
        if pose.copies:
            cells = self._empty(pose.input_shape)
            is_packed = self._is_packed(x.stride(), x.data_ptr() // x.element_size())
            plan, blocks_per_plane = pose.input_plan(self._x_dtype, is_packed)
            run(plan, self._in_5d(x), strided(cells), pose.struct, blocks_per_plane)
            cells = cells.as_strided(*self._cells)
        return cells, posed.as_strided(*self._for_torch(pose.weight_shape)), flag

    def _convolve(self, cells: Tensor, weight: Tensor) -> Tensor:
        """The result, dense in channels_last."""
        if self._is_2d:
            result = F.conv2d(cells, weight, None, *self._settings)
            return result.contiguous(memory_format=torch.channels_last)
        result = F.conv3d(cells, weight, None, *self._settings)
        return result.contiguous(memory_format=torch.channels_last_3d)

    def _mend(self, x: Tensor, weight: Tensor, result: Tensor, flag: Tensor) -> Results:
        (inspect, mend), pose = self._mend_plans, self.pose
        whole = strided(result.as_strided(pose.result_shape, channels_last(pose.result_shape)))
        run(inspect, whole, flag, pose.struct)
        run(mend, self._in_5d(x), self._in_5d(weight), whole, flag, pose.struct)
        return (None,)

    def _in_5d(self, tensor: Tensor) -> Strided:
        return strided(tensor[:, :, *[None] * (3 - self._rank)])

    def _for_torch(self, shape: Shape) -> tuple[Shape, Shape]:
        """The shape and strides of a dense tensor. A 2-d conv takes its depth in the batch."""
        if self._is_2d:
            shape = (shape[0] * shape[2], shape[1], *shape[3:])
        return shape, channels_last(shape)

    def _empty(self, shape: Shape) -> Tensor:
        dtype, device = self.conv.dtype, self.conv.device
        return torch.empty_strided(shape, channels_last(shape), dtype=dtype, device=device)

    def _is_packed(self, strides: Shape, start: int) -> bool:
        batch, channel, *space = strides
        numbers = (self.conv.shape[1], batch, *space, start)
        return channel == 1 and not any(number % self.pose.pack for number in numbers)
