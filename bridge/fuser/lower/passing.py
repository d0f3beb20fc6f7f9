"""Operations that stay in torch but whose results we can foresee.

Planning goes on past them, so the tensors that skip around them stay in channels_last.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.internals import without_autocast
from cupy_kernels.reductions.ir.nodes import Shape, dense_strides

from ..errors import UnsupportedError
from .layout import (
    Prototype,
    autocast_dtype,
    channels_last,
    dense_like,
    eager_result,
    same_layout,
    suggests_channels_last,
)
from .lazy import Lazy, Role, floating
from .pools import per_dim
from .table import Kind, lowers

Call = Callable[..., Tensor]
_NO_KERNEL = "it has no kernel"


@lowers(
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"),
    *("alpha_dropout", "feature_alpha_dropout"),
    kind=Kind.DROPOUT,
    takes_call=True,
)
def dropout(call: Call, input: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    """Its operand has eager's layout, so that one seed drops the same elements."""
    settings = dict(zip(("p", "training", "inplace"), args, strict=False)) | kwargs
    p, training = settings.get("p", 0.5), settings.get("training", settings.get("train", True))
    if not 0 <= p <= 1:
        raise ValueError(f"the probability {p} is not between 0 and 1")
    if p == 0 or not training:
        return input
    if settings.get("inplace") or call.__name__.endswith("_"):
        raise UnsupportedError("dropout in training draws torch's random numbers")
    result = Lazy(input.shape, input.dtype, input.device, dense_like(floating(input)), Role.TORCH)
    result.operands, result.call = (input,), lambda x: call(x, *args, **kwargs)
    result.forced, result.reason = True, "dropout in training draws torch's random numbers"
    return result


@lowers("linear", kind=Kind.TORCH)
def linear(input: Lazy, weight: Lazy, bias: Lazy | None = None) -> Lazy:
    operands = tuple(floating(x) for x in (input, weight, bias) if x is not None)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise UnsupportedError(_NO_KERNEL)
    shape = (*input.shape[:-1], weight.shape[0])
    dtype = (input.dtype != torch.float64 and autocast_dtype(input.device)) or input.dtype
    result = Lazy(shape, dtype, input.device, dense_strides(shape), Role.TORCH, operands)
    result.call, result.reason = F.linear, _NO_KERNEL
    return result


@lowers("cat", "concat", "concatenate", kind=Kind.TORCH)
def cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    first = floating(tensors[0])
    if any(floating(x).ndim != first.ndim or not x.numel for x in tensors):
        raise UnsupportedError(_NO_KERNEL)
    sizes = list(first.shape)
    sizes[dim] = sum(x.shape[dim] for x in tensors)
    shape = tuple(sizes)
    is_last = all(map(suggests_channels_last, tensors))
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    strides = channels_last(shape) if is_last else dense_strides(shape)
    role = Role.MOVABLE if first.ndim in (4, 5) else Role.TORCH
    result = Lazy(shape, dtype, first.device, strides, role, tuple(tensors), reason=_NO_KERNEL)
    result.call, result.copies = lambda *parts: torch.cat(parts, dim), True
    return result


def _without_autocast(call: Call) -> Call:
    """The operand arrives in the dtype that the result should have."""

    def run(x: Tensor) -> Tensor:
        with without_autocast():
            return call(x)

    return run


def _resized(prototype: Prototype, call: Call, x: Lazy, shape: Shape, copies: bool) -> Lazy:
    """It may run in channels_last if torch keeps that layout for it."""
    eager = eager_result(prototype, floating(x))
    result = Lazy(shape, eager.dtype, x.device, eager.strides(shape), Role.TORCH, (x,), call=call)
    result.reason, result.copies = _NO_KERNEL, copies
    if copies:
        result.call = _without_autocast(call)
    if x.ndim in (4, 5):
        moved = eager_result(prototype, dataclasses.replace(x, strides=channels_last(x.shape)))
        if same_layout(shape, moved.strides(shape), channels_last(shape)):
            result.role = Role.MOVABLE
    return result


@functools.cache
def _interpolate_prototype(mode: str, antialias: bool) -> Prototype:
    return lambda x: F.interpolate(x, [3] * (x.ndim - 2), mode=mode, antialias=antialias)


@lowers("interpolate", kind=Kind.TORCH)
def interpolate(
    input: Lazy,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Lazy:
    space = input.shape[2:]
    if size is not None:
        sizes = per_dim(size, len(space))
    else:
        is_one = isinstance(scale_factor, (int, float))
        scales = [scale_factor] * len(space) if is_one else scale_factor
        sizes = tuple(math.floor(n * scale) for n, scale in zip(space, scales, strict=True))
    settings = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    return _resized(
        _interpolate_prototype(mode, antialias),
        lambda x: F.interpolate(x, *settings),
        input,
        (*input.shape[:2], *sizes),
        copies=mode.startswith("nearest"),
    )


@functools.cache
def _pad_prototype(mode: str, amounts: Shape) -> Prototype:
    return lambda x: F.pad(x, amounts, mode)


@lowers("pad", kind=Kind.TORCH)
def pad(input: Lazy, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Lazy:
    amounts = per_dim(pad, len(pad))
    if isinstance(value, Lazy) or min(amounts) < 0 or not any(amounts) or not input.numel:
        raise UnsupportedError(_NO_KERNEL)
    sizes = list(input.shape)
    for index, amount in enumerate(amounts):
        sizes[-1 - index // 2] += amount
    prototype = _pad_prototype(mode, tuple(min(amount, 1) for amount in amounts))
    return _resized(
        prototype, lambda x: F.pad(x, amounts, mode, value), input, tuple(sizes), copies=True
    )
