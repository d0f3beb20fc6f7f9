"""The strides and dtypes that eager torch gives its results."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.internals import is_cudnn_enabled
from cupy_kernels.reductions.ir.nodes import Shape, dense_strides, is_dense

from .lazy import Lazy

Prototype = Callable[[Tensor], Tensor]


def channels_last(shape: Shape) -> Shape:
    """Dense strides with dim 1 fastest, for any rank from 3."""
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def same_layout(shape: Shape, first: Shape, second: Shape) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))


def dim_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """The dims, slowest first, as torch's elementwise kernels order them for their result.

    `operands` are strides, with 0 where broadcast. The first that tells two dims apart decides.
    """

    def compare(first: int, second: int) -> int:
        for strides in operands:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] - strides[second]
                if shape[first] > shape[second]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            comparison = compare(order[other], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return order[::-1]


def dense_like(x: Lazy) -> Shape:
    """The strides of ``torch.empty_like(x)``."""
    if is_dense(x.shape, x.strides):
        return x.strides
    return dense_strides(x.shape, dim_order(x.shape, [x.strides]))


def pointwise_strides(shape: Shape, operands: Sequence[Lazy], has_number: bool = False) -> Shape:
    """The strides of an elementwise result. With `has_number`, a 0-d operand joins the others."""
    # torch's shortcuts. They settle the strides of dims of size 1, which decide a conv's layout.
    if not has_number and all(x.shape == shape for x in operands):
        usual = [dense_strides(shape), *([channels_last(shape)] if len(shape) == 4 else [])]
        for strides in usual:
            if all(same_layout(shape, x.strides, strides) for x in operands):
                return strides
        first = operands[0].strides
        if is_dense(shape, first) and all(x.strides == first for x in operands):
            return first
    broadcast = [
        (0,) * (len(shape) - x.ndim)
        + tuple(
            stride if size == full else 0
            for size, stride, full in zip(x.shape[::-1], x.strides[::-1], shape[::-1], strict=False)
        )[::-1]
        for x in operands
    ]
    return dense_strides(shape, dim_order(shape, broadcast))


def is_contiguous(x: Lazy) -> bool:
    """As ``Tensor.is_contiguous``."""
    return same_layout(x.shape, x.strides, dense_strides(x.shape))


def suggests_channels_last(x: Lazy, strides: Shape | None = None) -> bool:
    """Whether torch's convs, pools and norms take x, or x with `strides`, for channels_last."""
    strides = strides or x.strides
    if x.ndim not in (4, 5) or not x.numel or not strides[1]:
        return False
    least = strides[1]
    for dim in (1, *range(x.ndim - 1, 1, -1), 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * x.shape[dim]
    return True


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of convs under autocast, or None while it is off."""
    enabled = device.type in ("cuda", "cpu") and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def autocasted(x: Lazy) -> torch.dtype:
    """The dtype in which a conv or a matmul reads x."""
    if x.dtype == torch.float64:
        return x.dtype
    return autocast_dtype(x.device) or x.dtype


class Result(NamedTuple):
    """The dtype of a result, and the order of its dims (None for row-major)."""

    dtype: torch.dtype
    order: tuple[int, ...] | None = None

    def strides(self, shape: Shape) -> Shape:
        fits = self.order is not None and len(self.order) == len(shape)
        return dense_strides(shape, self.order if fits else None)


def eager_result(prototype: Prototype, x: Lazy) -> Result:
    """What an op like `prototype` gives for x.

    For pools, norms and reductions this depends on the device, on autocast and on torch's
    version. So, outside the plain case, torch is asked, once, with a tensor of a few elements.
    """
    autocast = autocast_dtype(x.device) if x.dtype != torch.float64 else None
    if autocast is None and (x.strides == dense_strides(x.shape) or not x.numel):
        return Result(x.dtype)
    shape = tuple(1 if size == 1 else 2 for size in x.shape)
    strides = dense_strides(shape, dim_order(x.shape, [x.strides]))
    settings = autocast, is_cudnn_enabled()
    return _ask(prototype, shape, strides, x.dtype, x.device, settings)


@functools.lru_cache(maxsize=4096)
def _ask(
    prototype: Prototype,
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    device: torch.device,
    settings: Hashable,
) -> Result:
    """`settings` are in force already; they are here as part of the cache's key."""
    result = prototype(torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(1))
    return Result(result.dtype, tuple(dim_order(result.shape, [result.stride()])))
