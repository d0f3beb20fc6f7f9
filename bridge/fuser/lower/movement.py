"""Pads, flips, rolls, shuffles and resizes: operations that read their operand at other places."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.reductions.ir.builder import Builder, normalize_dims
from cupy_kernels.reductions.ir.maps import IndexMap, Resampling
from cupy_kernels.reductions.ir.nodes import Node, Shape

from ..errors import UnsupportedError
from .layout import (
    Prototype,
    channels_last,
    dense_like,
    eager_result,
    same_layout,
    suggests_channels_last,
)
from .lazy import NO_FORM, Lazy, Role, as_element, floating, fused, is_steady_zero
from .pools import adaptive_pool, per_dim
from .scans import after_zeros
from .table import lowers

_LINEAR = {"linear": 1, "bilinear": 2, "trilinear": 3}
# Positions of a resize are float32 numbers, which hold every half up to here.
_LONGEST_RESIZE = 2**23
_PACK = 4
# A resize that enlarges this much loses little by a second pass, even if its layout needs none.
_GROWTH_IN_ANY_LAYOUT = 4


def _filled(x: Lazy) -> Lazy:
    if not floating(x).numel:
        raise UnsupportedError("its operand is empty")
    return x


def _moved(x: Lazy, build: Callable[[Builder, Node], Node], prototype: Prototype) -> Lazy:
    eager = eager_result(prototype, x)
    return fused(Role.POINTWISE, build, [x], eager.dtype, eager.strides)


def _listed(numbers: Any) -> Shape:
    return per_dim(numbers, len(numbers) if isinstance(numbers, (tuple, list)) else 1)


@functools.cache
def _pad_prototype(mode: str, amounts: Shape) -> Prototype:
    return lambda x: F.pad(x, amounts, mode)


@lowers("pad")
def pad(input: Lazy, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Lazy:
    amounts = _listed(pad)
    if isinstance(value, Lazy) or (mode != "constant" and min(amounts) < 0):
        raise UnsupportedError("it crops as it repeats, or pads with a tensor")
    F.pad(_filled(input).meta(), amounts, mode, value)  # torch checks the arguments.
    maps = []
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = input.ndim - 1 - index
        if before or after:
            maps.append(IndexMap(dim, input.shape[dim], input.shape[dim] + before + after, before))
    if not all(each.outputs for each in maps):
        raise UnsupportedError("its result is empty")
    value = 0 if value is None else value
    fill = as_element(value, input.dtype)
    resampling = Resampling(mode, tuple(reversed(maps)), float(fill))
    # With nothing to add, torch clones.
    signs = tuple(int(amount > 0 and mode != "reflect") for amount in amounts)
    result = _moved(input, lambda b, x: b.resample(x, resampling), _pad_prototype(mode, signs))
    result.copies = True
    is_zero = mode == "constant" and is_steady_zero(value)
    if is_zero and len(maps) == 1 and maps[0].amount == maps[0].outputs - maps[0].inputs > 0:
        return after_zeros(result, input, maps[0].dim)
    return result


@lowers("constant_pad_nd")
def constant_pad_nd(input: Lazy, pad_: Sequence[int], value: Any = 0) -> Lazy:
    return pad(input, pad_, value=value)


@lowers("flip")
def flip(input: Lazy, *given: Any, dims: Any = None) -> Lazy:
    wanted = _listed(given[0] if len(given) == 1 else given or dims)
    sizes = {dim: input.shape[dim] for dim in normalize_dims(wanted, _filled(input).ndim)}
    resampling = Resampling("flip", tuple(IndexMap(d, n, n) for d, n in sizes.items() if n > 1))
    strides = dense_like(input)
    return fused(
        Role.POINTWISE,
        lambda b, x: b.resample(x, resampling),
        [input],
        input.dtype,
        lambda _: strides,
    )


lowers("fliplr")(lambda input: flip(input, 1))


@functools.cache
def _roll_prototype(shifts: Shape, dims: Shape) -> Prototype:
    return lambda x: x.roll(shifts, dims)


@lowers("roll")
def roll(input: Lazy, shifts: Any, dims: Any = ()) -> Lazy:
    shifts, dims = _listed(shifts), _listed(() if dims is None else dims)
    _filled(input).meta().roll(shifts, dims)  # torch checks the arguments.
    shape = input.shape if dims else (input.numel,)
    totals = [0] * len(shape)
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        totals[dim] = (totals[dim] + shift) % shape[dim]
    maps = [
        IndexMap(dim, shape[dim], shape[dim], total) for dim, total in enumerate(totals) if total
    ]

    def build(builder: Builder, node: Node) -> Node:
        rolled = builder.resample(builder.reshape(node, shape), Resampling("circular", tuple(maps)))
        return builder.reshape(rolled, input.shape)

    steps = tuple(min(totals[dim], 1) for dim in dims or (0,))
    return _moved(input, build, _roll_prototype(steps, dims))


def _shuffled(
    x: Lazy, kept: int, split: Shape, order: Shape, shape: Shape, like: Prototype
) -> Lazy:
    """All but the first `kept` dims are split, put in another order, and merged to `shape`."""
    leading = x.shape[:kept]

    def build(builder: Builder, node: Node) -> Node:
        node = builder.reshape(node, (*leading, *split))
        node = builder.permute(node, (*range(kept), *(kept + dim for dim in order)))
        return builder.reshape(node, (*leading, *shape))

    return _moved(_filled(x), build, like)


def _pixel_shuffle_prototype(x: Tensor) -> Tensor:
    return F.pixel_shuffle(x, 1)


def _pixel_unshuffle_prototype(x: Tensor) -> Tensor:
    return F.pixel_unshuffle(x, 1)


def _channel_shuffle_prototype(x: Tensor) -> Tensor:
    return F.channel_shuffle(x, 1)


@lowers("pixel_shuffle")
def pixel_shuffle(input: Lazy, upscale_factor: int) -> Lazy:
    r, (channels, height, width) = int(upscale_factor), input.shape[-3:]
    split = (channels // r**2, r, r, height, width)
    shape = (split[0], height * r, width * r)
    return _shuffled(input, input.ndim - 3, split, (0, 3, 1, 4, 2), shape, _pixel_shuffle_prototype)


@lowers("pixel_unshuffle")
def pixel_unshuffle(input: Lazy, downscale_factor: int) -> Lazy:
    r, (channels, height, width) = int(downscale_factor), input.shape[-3:]
    split = (channels, height // r, r, width // r, r)
    shape = (channels * r**2, height // r, width // r)
    like = _pixel_unshuffle_prototype
    return _shuffled(input, input.ndim - 3, split, (0, 2, 4, 1, 3), shape, like)


@lowers("channel_shuffle")
def channel_shuffle(input: Lazy, groups: int) -> Lazy:
    if input.ndim < 3:
        raise ValueError(f"cannot shuffle the channels of shape {input.shape}")
    split = (int(groups), input.shape[1] // groups, *input.shape[2:])
    order = (1, 0, *range(2, len(split)))
    return _shuffled(input, 1, split, order, input.shape[1:], _channel_shuffle_prototype)


@functools.cache
def _interpolate_prototype(mode: str, antialias: bool) -> Prototype:
    return lambda x: F.interpolate(x, [3] * (x.ndim - 2), mode=mode, antialias=antialias)


@lowers("interpolate")
def interpolate(
    input: Lazy,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Lazy:
    def call(x: Tensor) -> Tensor:
        settings = (mode, align_corners, recompute_scale_factor, antialias)
        return F.interpolate(x, size, scale_factor, *settings)

    shape, rank = tuple(call(_filled(input).meta()).shape), input.ndim - 2
    if mode == "area":
        return adaptive_pool("avg_pool", input, rank, shape[2:])
    factors: Sequence[float | None] = [None] * rank
    if scale_factor is not None and not (recompute_scale_factor or align_corners):
        is_one = isinstance(scale_factor, (int, float))
        factors = list(map(float, [scale_factor] * rank if is_one else scale_factor))
    maps = [IndexMap(d, input.shape[d], shape[d], 0, f) for d, f in enumerate(factors, 2)]
    prototype = _interpolate_prototype(mode, antialias)
    if antialias or not (mode.startswith("nearest") or mode in _LINEAR) or any(map(_is_odd, maps)):
        return _in_torch(prototype, call, input, shape)

    kind = mode if mode not in _LINEAR else "linear-corners" if align_corners else "linear"
    # A dim of one element is broadcast, so that its gradient is a sum.
    resampling = Resampling(kind, tuple(m for m in maps if m.inputs not in (1, m.outputs)))
    stages = _resize_stages(input, resampling)

    def build(builder: Builder, node: Node) -> Node:
        return builder.expand(functools.reduce(builder.resample, stages, node), shape)

    result = _moved(input, build, prototype)
    if mode in _LINEAR:
        result.role = Role.STAGE
    return result


def _resize_stages(x: Lazy, resampling: Resampling) -> list[Resampling]:
    """Where the channels fill no packs, the slowest dim is enlarged last, in a pass of its own.

    That pass reads and writes whole rows, which do fill packs. The one before it is the smaller.
    """
    if len(resampling.maps) < 2 or resampling.only_moves or x.shape[1] % _PACK == 0:
        return [resampling]
    slowest, *others = resampling.maps
    least = 2 if x.shape[1] > 1 and suggests_channels_last(x) else _GROWTH_IN_ANY_LAYOUT
    if slowest.outputs < least * slowest.inputs:
        return [resampling]
    return [resampling._replace(maps=maps) for maps in (tuple(others), (slowest,))]


def _is_odd(each: IndexMap) -> bool:
    """Where the sizes are equal or doubled, only some of torch's kernels heed the scale factor."""
    is_special = each.outputs in (each.inputs, 2 * each.inputs)
    is_ambiguous = is_special and each.factor not in (None, each.outputs / each.inputs)
    return is_ambiguous or max(each.inputs, each.outputs) > _LONGEST_RESIZE


def _in_torch(prototype: Prototype, call: Prototype, x: Lazy, shape: Shape) -> Lazy:
    """It may run in channels_last if torch keeps that layout for it."""
    eager = eager_result(prototype, x)
    result = Lazy(shape, eager.dtype, x.device, eager.strides(shape), Role.TORCH, (x,), call=call)
    result.reason = NO_FORM
    if x.ndim in (4, 5):
        moved = eager_result(prototype, dataclasses.replace(x, strides=channels_last(x.shape)))
        if same_layout(shape, moved.strides(shape), channels_last(shape)):
            result.role = Role.MOVABLE
    return result
