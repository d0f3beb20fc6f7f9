"""Runs a conv in one of the poses of `cupy_kernels.convs`. It has no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.launch import run, strided
from cupy_kernels.convs.pose import Pose
from cupy_kernels.reductions.ir import Phases, Shape, dense_strides
from cupy_kernels.runtime.background import finish_compiling, start_compiling
from cupy_kernels.runtime.device import CPU, get_device

from ..layout import channels_last
from ..lazy import dtype_name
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
        self._strides = [dim.stride for dim in pose.dims]
        self._padding = [dim.padding for dim in pose.dims]
        self._is_2d = pose.flat or rank < 3
        self.shape: Shape = (*pose.result_shape[:2], *pose.result_shape[-rank:])
        self.strides = channels_last(self.shape)
        self.phases: Phases | None = None
        self._start, self._is_compiled = 0, False
        if any(dim.period > 1 for dim in dims[:-1]):
            self.phases = Phases(tuple(d.period for d in dims), tuple(d.shift for d in dims))
        else:  # Phases of the width alone lie where channels_last has its pixels.
            self.shape = conv.output_shape
            self.strides = (*self.strides[:-1], self.shape[1])
            self._start = sum(d.shift * s for d, s in zip(dims, self.strides[2:], strict=True))

        # A launch's plan depends on its tensors' dtypes, and on whether x's channels lie in packs.
        weight_dtype = dtype_name(conv.weight_dtype)
        self._card = get_device(conv.device.index if conv.device.type == "cuda" else CPU)
        self._weight_plan = pose.weight_plan(weight_dtype)
        self._inspect_plan = pose.inspect_plan()
        self._mend_plan = pose.mend_plan(x_dtype, weight_dtype, self._card)
        self._x_dtype = x_dtype
        self.kernels = [self._weight_plan.kernel]
        if pose.copies:
            self.kernels.append(pose.input_plan(x_dtype, self._is_packed(x_strides, 0))[0].kernel)
        if pose.waste > 1:
            self.kernels += [self._inspect_plan.kernel, self._mend_plan.kernel]

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        pose, struct = self.pose, self.pose.struct
        if not self._is_compiled:
            finish_compiling(self.kernels, self._card)
            self._is_compiled = True
        x, weight = self._in_5d(x), self._in_5d(weight)
        flag = x.new_empty(1, dtype=torch.int32) if pose.waste > 1 else None
        posed = self._empty(pose.weight_shape)
        run(self._weight_plan, strided(weight), strided(posed), flag, struct)
        result = self._convolve(self._cells(x), posed)
        if flag is not None:
            run(self._inspect_plan, strided(result), flag, struct)
            run(self._mend_plan, strided(x), strided(weight), strided(result), flag, struct)
        return result.as_strided(self.shape, self.strides, self._start)

    def prepare(self) -> None:
        """Starts compiling, unless a graph is being captured: other threads must then keep away."""
        if self.conv.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            start_compiling(self.kernels, self._card)

    def _in_5d(self, tensor: Tensor) -> Tensor:
        return tensor.resolve_neg()[:, :, *[None] * (3 - self._rank)]

    def _empty(self, shape: Shape) -> Tensor:
        conv = self.conv
        return torch.empty_strided(
            shape, channels_last(shape), dtype=conv.dtype, device=conv.device
        )

    def _is_packed(self, strides: Shape, start: int) -> bool:
        batch, channel, *space = strides
        numbers = (self.conv.shape[1], batch, *space, start)
        return channel == 1 and not any(number % self.pose.pack for number in numbers)

    def _cells(self, x: Tensor) -> Tensor:
        pose = self.pose
        if not pose.copies:
            return x.as_strided(pose.input_shape, channels_last(pose.input_shape))
        cells = self._empty(pose.input_shape)
        is_packed = self._is_packed(x.stride(), x.data_ptr() // x.element_size())
        plan, blocks_per_plane = pose.input_plan(self._x_dtype, is_packed)
        run(plan, strided(x), strided(cells), pose.struct, blocks_per_plane)
        return cells

    def _convolve(self, cells: Tensor, weight: Tensor) -> Tensor:
        """The result, dense in channels_last."""
        if self._is_2d:
            cells, weight = _planes(cells), _planes(weight)
            result = F.conv2d(cells, weight, None, self._strides[1:], self._padding[1:])
        else:
            result = F.conv3d(cells, weight, None, self._strides, self._padding)
        shape = self.pose.result_shape
        return result.movedim(1, -1).contiguous().as_strided(shape, channels_last(shape))


def _planes(tensor: Tensor) -> Tensor:
    """A dense channels_last tensor with its depth moved into the batch."""
    batch, channels, depth, *plane = tensor.shape
    shape = (batch * depth, channels, *plane)
    return tensor.as_strided(shape, dense_strides(shape, (0, 2, 3, 1)))
