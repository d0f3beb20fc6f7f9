"""A conv that torch runs as it was given, with no bias."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.convs.dims import Dim
from cupy_kernels.convs.pose import Problem
from cupy_kernels.reductions.ir.nodes import Shape

from ..lower.lazy import dtype_name

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """A conv's settings, one number for each spatial dim. `padding` may also be "same"."""

    stride: Shape
    padding: Shape | str
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    def output_shape(self, x: Shape, weight: Shape) -> Shape:
        """Raises if the shapes do not fit."""
        taken, given = weight[1] * self.groups, weight[0]
        if self.transposed:
            taken, given = given, taken
        sizes = list(x[2:])
        if not isinstance(self.padding, str):
            for dim, (size, stride) in enumerate(zip(x[2:], self.stride, strict=True)):
                reach = self.dilation[dim] * (weight[dim + 2] - 1) + 1 - 2 * self.padding[dim]
                grown = (size - 1) * stride + reach + self.output_padding[dim]
                sizes[dim] = grown if self.transposed else (size - reach) // stride + 1
        if x[1] != taken or len(x) != len(weight) or min(sizes) < 1:
            raise ValueError(f"a weight of shape {weight} does not fit an input of shape {x}")
        return (x[0], given, *sizes)

    def as_2d(self) -> "Geometry":
        """A 1-d conv as a 2-d conv over one row."""
        return self._replace(
            stride=(1, *self.stride),
            padding=self.padding if isinstance(self.padding, str) else (0, *self.padding),
            dilation=(1, *self.dilation),
            output_padding=(0, *self.output_padding),
        )

    def bind(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The conv as a function of its input and weight."""
        stride, padding, dilation, transposed, output_padding, groups = self
        if transposed:
            function = getattr(F, f"conv_transpose{len(stride)}d")
            return lambda x, w: function(
                x, w, None, stride, padding, output_padding, groups, dilation
            )
        function = getattr(F, f"conv{len(stride)}d")
        return lambda x, w: function(x, w, None, stride, padding, dilation, groups)


@dataclass(frozen=True)
class Conv:
    """The conv of an input of `shape` that is in `dtype`, and in channels_last or `contiguous`."""

    geometry: Geometry
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    weight_shape: Shape
    weight_strides: Shape
    weight_dtype: torch.dtype
    contiguous: bool = False
    # Eager torch would give the weight a contiguous gradient.
    plain_gradient: bool = False

    @property
    def output_shape(self) -> Shape:
        return self.geometry.output_shape(self.shape, self.weight_shape)

    @property
    def problem(self) -> Problem:
        """The conv as poses see it. It must have one group."""
        stride, padding, dilation, transposed, _, _ = self.geometry
        kernel, output = self.weight_shape[2:], self.output_shape
        if isinstance(padding, str):  # torch puts the odd pixel of "same" at the end.
            padding = tuple(d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True))
        dims = tuple(map(Dim, self.shape[2:], output[2:], kernel, stride, padding, dilation))
        dims = (Dim(),) * (3 - len(dims)) + dims
        return Problem(
            output[0], self.shape[1], output[1], dims, transposed, dtype_name(self.dtype)
        )

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.plain_gradient and weight.requires_grad:
            weight = weight.reshape(-1).view(self.weight_shape)  # Backward then lays it out so.
        return self._function(x, weight)

    @cached_property
    def _function(self) -> Callable[[Tensor, Tensor], Tensor]:
        rank, dtype = len(self.shape), self.dtype
        if self.contiguous:
            conv = self.geometry.bind()
            return lambda x, weight: conv(x, weight.contiguous().to(dtype))
        is_1d = rank == 3
        conv = (self.geometry.as_2d() if is_1d else self.geometry).bind()
        # With one channel or one pixel the input's strides say nothing, so the weight's must.
        is_ambiguous = self.shape[1] == 1 or set(self.shape[2:]) == {1}
        if self.weight_dtype == dtype and not is_ambiguous and not is_1d:
            return conv

        def run(x: Tensor, weight: Tensor) -> Tensor:
            if is_1d:  # torch's 1-d conv makes its input contiguous.
                x, weight = x.unsqueeze(2), weight.unsqueeze(2)
            result = conv(x, weight.to(dtype, memory_format=_FORMATS[max(rank, 4)]))
            return result.squeeze(2) if is_1d else result

        return run
