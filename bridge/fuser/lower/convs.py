"""Convolutions: torch runs them, in channels_last and with no bias, which joins the next chain."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from bridge.internals import conv_memory_format, is_cudnn_enabled
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Node, dense_strides

from ..convs.conv import Conv, Geometry
from .layout import autocasted, channels_last, is_contiguous, suggests_channels_last
from .lazy import Lazy, Role, floating, fused
from .pools import per_dim
from .table import Kind, lowers
from .views import reshape


def _keeps_channels_last(geometry: Geometry, x: Lazy, weight: Lazy) -> bool:
    """Whether an operand is in channels_last, and the backend that torch would pick keeps that."""
    if not suggests_channels_last(x) and not suggests_channels_last(weight):
        return False
    given, filters = [
        torch.empty_strided(v.shape, v.strides, dtype=x.dtype, device=x.device) for v in (x, weight)
    ]
    if isinstance(geometry.padding, str):
        geometry = geometry._replace(padding=weight.shape[2:])
    return bool(conv_memory_format(given, filters, *geometry) != torch.contiguous_format)


def _conv(geometry: Geometry, x: Lazy, weight: Lazy, bias: Lazy | None) -> Lazy:
    if floating(x).ndim == floating(weight).ndim - 1:
        batched = _conv(geometry, reshape(Tensor.unsqueeze, x, 0), weight, bias)
        return reshape(Tensor.squeeze, batched, 0)
    shape = geometry.output_shape(x.shape, weight.shape)
    operands = [x, weight] if bias is None else [x, weight, floating(bias)]
    dtypes = set(map(autocasted, operands))
    if (
        len(dtypes) > 1
        or len({v.device for v in operands}) > 1
        or x.ndim != len(geometry.stride) + 2
    ):
        raise ValueError("the input and the parameters differ in dtype, device or rank")
    dtype = dtypes.pop()
    is_last = _keeps_channels_last(geometry, dataclasses.replace(x, dtype=dtype), weight)
    strides = channels_last(shape) if is_last else dense_strides(shape)
    result = Lazy(shape, dtype, x.device, strides, Role.TORCH, (x, weight), call=geometry.bind())
    result.reason = "a conv"
    # cuDNN has no channels_last kernels in float64.
    if dtype != torch.float64 and x.numel and (x.device.type == "cpu" or is_cudnn_enabled()):
        is_plain = is_contiguous(weight) and not suggests_channels_last(x)
        result.role = Role.CONV
        result.call = Conv(
            geometry,
            x.shape,
            dtype,
            x.device,
            weight.shape,
            weight.strides,
            weight.dtype,
            plain_gradient=is_plain and torch.is_grad_enabled(),
            eager_input=x.strides,
            eager_last=is_last,
            has_bias=bias is not None,
        )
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


def _register(rank: int) -> None:
    @lowers(f"conv{rank}d", kind=Kind.CONV)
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

    @lowers(f"conv_transpose{rank}d", kind=Kind.CONV)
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
    _register(_rank)
