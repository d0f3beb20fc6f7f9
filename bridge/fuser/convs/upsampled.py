"""The gradients of a conv that has a nearest upsampling folded into it.

The two together are a transposed conv whose stride is the factor, and each of whose taps is the sum
of those that meet one pixel.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from bridge.launch import run
from cupy_kernels.convs import weight_gradient as plans
from cupy_kernels.convs.pose import Summed
from cupy_kernels.reductions.ir.nodes import Shape
from cupy_kernels.runtime.background import finish_compiling

from ..lower.lazy import dtype_name
from .conv import Conv, Geometry, gradients, in_channels_last, weight_gradient
from .posed import Launching, in_5d


class Upsampled(Launching):
    """For `conv` of pixels that each repeat. All tensors are in its dtype and in channels_last."""

    def __init__(self, conv: Conv, repeats: Shape) -> None:
        super().__init__(conv)
        self.repeats, dims = repeats, conv.problem.dims[-len(repeats) :]
        padding = tuple(dim.kernel - 1 - dim.padding for dim in dims)
        ones, zeros = (1,) * len(dims), (0,) * len(dims)
        self._transposed = Geometry(repeats, padding, ones, True, zeros, 1)
        taps = (dim.kernel + count - 1 for dim, count in zip(dims, repeats, strict=True))
        self._shape = (conv.weight_shape[1], conv.weight_shape[0], *taps)
        self._pose = pose = Summed(conv.problem, (1, 1, *repeats)[-3:])
        dtype = dtype_name(conv.dtype)
        mend = pose.mend_plan(dtype, dtype, self._card)
        self._data_plans = pose.inspect_weight_plan(), pose.inspect_plan(), mend
        self._weight_plan, self._pairs = plans.mend_plan(pose)
        self.kernels = [plan.kernel for plan in (*self._data_plans, self._weight_plan)]

    @staticmethod
    def exists_for(conv: Conv) -> bool:
        return all(dim.dilation == 1 and dim.padding < dim.kernel for dim in conv.problem.dims)

    def __call__(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The gradient of x, which is not repeated yet."""
        finish_compiling(self.kernels, self._card)
        margins = [count - 1 for count in reversed(self.repeats) for _ in range(2)]
        summed = self._window_sums(F.pad(weight, margins))
        gradient = gradients(self._transposed, grad, x, summed, (True, False))[0]
        assert gradient is not None
        gradient, flags = in_channels_last(gradient), self._flags(self._pose)
        (inspect_weight, inspect, mend), struct = self._data_plans, self._pose.struct
        run(inspect_weight, in_5d(summed), flags)
        run(inspect, in_5d(gradient), flags, struct)
        run(mend, *map(in_5d, (grad, weight, gradient)), flags, len(flags), struct)
        return gradient

    def weight_gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        """The transposed conv pads `grad`, whose zeros an infinite pixel would make NaN."""
        finish_compiling(self.kernels, self._card)
        gradient = self._window_sums(weight_gradient(self._transposed, x, grad, self._shape))
        run(self._weight_plan, *map(in_5d, (x, grad, gradient)), self._pose.struct, self._pairs)
        return gradient

    def _window_sums(self, weight: Tensor) -> Tensor:
        """Adds up neighbouring taps, and turns a conv's weight into its adjoint's."""
        dims = range(2, weight.ndim)
        for dim, count in zip(dims, self.repeats, strict=True):
            weight = weight.unfold(dim, count, 1)
        total = weight.sum([dim + len(dims) for dim in dims])
        return in_channels_last(total.flip(tuple(dims)).transpose(0, 1).to(self.conv.dtype))

    def repeated(self, x: Tensor) -> Tensor:
        for dim, count in enumerate(self.repeats, 2):
            x = x.repeat_interleave(count, dim)
        return in_channels_last(x)

    def plain_gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """torch's own, through the repeated pixels. They are differentiable."""
        data, of_weight = gradients(self.conv.geometry, grad, self.repeated(x), weight, needs)
        for dim, count in enumerate(self.repeats, 2):
            if data is not None:
                data = data.reshape(*data.shape[:dim], -1, count, *data.shape[dim + 1 :])
                data = data.sum(dim + 1, dtype=data.dtype)
        return [data, of_weight]
