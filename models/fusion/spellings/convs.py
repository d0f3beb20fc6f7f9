"""Convolutions: torch runs them, in channels_last and with no bias, which joins the next chain."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.reductions.builder import Builder
from cupy_kernels.reductions.ir import Node, Shape, dense_strides

from ..layout import autocast_dtype, channels_last, suggests_channels_last
from ..lazy import Lazy, Role, floating, fused
from ..spelling import Kind, spells
from .pools import per_dim
from .views import reshape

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


def _in_channels_last(
    geometry: Geometry, x: Lazy, weight: Lazy, dtype: torch.dtype
) -> Callable[[Tensor, Tensor], Tensor]:
    """The conv of an input that is in channels_last and in `dtype`."""
    is_1d = x.ndim == 3
    conv = (geometry.as_2d() if is_1d else geometry).bind()
    memory_format = _FORMATS[max(x.ndim, 4)]
    # With one channel or one pixel the input's strides say nothing, so the weight's must.
    is_ambiguous = x.shape[1] == 1 or x.numel == x.shape[0] * x.shape[1]
    if weight.dtype == dtype and not is_ambiguous and not is_1d:
        return conv

    def run(x: Tensor, weight: Tensor) -> Tensor:
        if is_1d:  # torch's 1-d conv makes its input contiguous.
            x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        result = conv(x, weight.to(dtype, memory_format=memory_format))
        return result.squeeze(2) if is_1d else result

    return run


def _eager_strides(geometry: Geometry, x: Lazy, weight: Lazy, shape: Shape) -> Shape:
    """channels_last if an operand is, and the backend that torch would pick keeps it."""
    if not suggests_channels_last(x) and not suggests_channels_last(weight):
        return dense_strides(shape)
    tensors = [
        torch.empty_strided(v.shape, v.strides, dtype=x.dtype, device=x.device) for v in (x, weight)
    ]
    if isinstance(geometry.padding, str):
        geometry = geometry._replace(padding=weight.shape[2:])
    backend = torch._C._select_conv_backend(*tensors, None, *geometry)
    memory_format = torch._C._conv_determine_backend_memory_format(*tensors, backend)  # type: ignore[arg-type, call-arg]
    is_last = memory_format != torch.contiguous_format
    return channels_last(shape) if is_last else dense_strides(shape)


def _conv(geometry: Geometry, x: Lazy, weight: Lazy, bias: Lazy | None) -> Lazy:
    if floating(x).ndim == floating(weight).ndim - 1:
        batched = _conv(geometry, reshape(Tensor.unsqueeze, x, 0), weight, bias)
        return reshape(Tensor.squeeze, batched, 0)
    shape = geometry.output_shape(x.shape, weight.shape)
    operands = [x, weight] if bias is None else [x, weight, floating(bias)]
    autocast = autocast_dtype(x.device)
    dtypes = {autocast if autocast and v.dtype != torch.float64 else v.dtype for v in operands}
    if (
        len(dtypes) > 1
        or len({v.device for v in operands}) > 1
        or x.ndim != len(geometry.stride) + 2
    ):
        raise ValueError("the input and the parameters differ in dtype, device or rank")
    dtype = dtypes.pop()
    strides = _eager_strides(geometry, dataclasses.replace(x, dtype=dtype), weight, shape)
    result = Lazy(shape, dtype, x.device, strides, Role.TORCH, (x, weight), call=geometry.bind())
    result.reason = "a conv"
    # cuDNN has no channels_last kernels in float64.
    if (
        dtype != torch.float64
        and x.numel
        and (x.device.type == "cpu" or torch.backends.cudnn.enabled)
    ):
        result.role, result.call = Role.CONV, _in_channels_last(geometry, x, weight, dtype)
        result.reason = "a conv, in channels_last"
    if bias is None:
        return result
    if bias.shape != shape[1:2]:
        raise ValueError(f"a bias of shape {bias.shape} does not fit {shape[1]} channels")

    def add_bias(builder: Builder, node: Node, vector: Node) -> Node:
        return builder.channel_affine(node, None, vector)

    biased = fused(Role.POINTWISE, add_bias, [result, bias], dtype, lambda _: strides)
    biased.label = "bias"
    result.reason += ", with its bias moved to the next kernel"
    return biased


def _spell(rank: int) -> None:
    @spells(f"conv{rank}d", kind=Kind.CONV)
    def conv(
        input: Lazy,
        weight: Lazy,
        bias: Lazy | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Lazy:
        if padding != "same":
            padding = per_dim(0 if padding == "valid" else padding, rank)
        stride, dilation = per_dim(stride, rank), per_dim(dilation, rank)
        geometry = Geometry(stride, padding, dilation, False, (0,) * rank, int(groups))
        return _conv(geometry, input, weight, bias)

    @spells(f"conv_transpose{rank}d", kind=Kind.CONV)
    def conv_transpose(
        input: Lazy,
        weight: Lazy,
        bias: Lazy | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Lazy:
        stride, padding, dilation = (per_dim(v, rank) for v in (stride, padding, dilation))
        geometry = Geometry(
            stride, padding, dilation, True, per_dim(output_padding, rank), int(groups)
        )
        return _conv(geometry, input, weight, bias)


for _rank in (1, 2, 3):
    _spell(_rank)
