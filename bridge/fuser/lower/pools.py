"""Window pools, and adaptive ones."""

import functools
import math
from typing import Any

import torch.nn.functional as F

from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.maps import IndexMap, Resampling
from cupy_kernels.reductions.ir.nodes import Node, Shape, Window

from ..errors import UnsupportedError
from .layout import Prototype, eager_result
from .lazy import Lazy, Role, floating, fused
from .table import lowers


def per_dim(value: Any, rank: int) -> Shape:
    """torch's shorthand of one number for all dims, written out."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank) or not all(hasattr(size, "__index__") for size in values):
        raise ValueError(f"expected 1 or {rank} integers, but got {value}")
    return tuple(map(int, values * rank if len(values) == 1 else values))


@functools.cache
def _prototype(name: str, sizes: Shape) -> Prototype:
    return lambda x: getattr(F, name)(x, sizes)


def _check_rank(x: Lazy, rank: int) -> None:
    if floating(x).ndim - rank not in (1, 2) or 0 in x.shape[-rank - 1 :]:
        raise ValueError(f"cannot pool shape {x.shape} over {rank} dims")


def _pool(op: str, x: Lazy, rank: int, sizes: tuple[Any, ...], *settings: Any) -> Lazy:
    """`sizes` are the kernel, stride, padding and dilation; `settings` the rest of a Window."""
    _check_rank(x, rank)
    kernel, stride, padding, dilation = sizes
    stride = kernel if stride is None or stride in ((), []) else stride
    window = Window(*(per_dim(v, rank) for v in (kernel, stride, padding, dilation)), *settings)  # type: ignore[arg-type]
    fits = all(0 <= 2 * pad <= k for pad, k in zip(window.padding, window.kernel, strict=True))
    if not fits or min(*window.kernel, *window.stride, *window.dilation) < 1:
        raise ValueError(f"{window} is not a valid window")
    eager = eager_result(_prototype(f"{op}{rank}d", (1,) * rank), x)
    result = fused(
        Role.STAGE, lambda b, node: getattr(b, op)(node, window), [x], eager.dtype, eager.strides
    )
    result.pools = True
    return result


def _longest_window(each: IndexMap) -> int:
    """Windows start at every multiple of the sizes' common divisor, counted in 1 / outputs."""
    latest = each.outputs - math.gcd(each.inputs, each.outputs)
    return -(-(latest + each.inputs) // each.outputs)


def adaptive_pool(op: str, x: Lazy, rank: int, output_size: Any) -> Lazy:
    _check_rank(x, rank)
    space = x.shape[-rank:]
    if isinstance(output_size, (tuple, list)):
        pairs = zip(output_size, space, strict=True)
        output_size = [size if wanted is None else wanted for wanted, size in pairs]
    sizes = per_dim(output_size, rank)
    maps = [IndexMap(d, x.shape[d], n) for d, n in enumerate(sizes, x.ndim - rank)]
    uneven = [each for each in maps if each.outputs < 1 or each.inputs % each.outputs]
    if any(not 0 < each.inputs * each.outputs < 2**31 for each in uneven):
        raise UnsupportedError(f"the windows that take {space} to {sizes} are none, or too many")
    kernel = tuple(map(_longest_window, maps))
    whole = [each.dim for each in maps if each.outputs == 1]
    is_reduction = all(each.outputs in (1, each.inputs) for each in maps)
    is_resize = bool(uneven) and op == "avg_pool"

    def build(builder: Builder, node: Node) -> Node:
        if is_reduction:
            is_mean = op == "avg_pool"
            return builder.mean(node, whole) if is_mean else builder.reduce("max", node, whole)
        if is_resize:
            rest = tuple(each for each in maps if each.outputs not in (1, each.inputs))
            node = builder.mean(node, whole) if whole else node
            return builder.resample(node, Resampling("average", rest))
        # Uneven windows are first laid side by side, and filled up to one length.
        laid = [
            m._replace(outputs=m.outputs * _longest_window(m), amount=_longest_window(m))
            for m in uneven
        ]
        node = builder.resample(node, Resampling("windows", tuple(laid), -math.inf))
        return getattr(builder, op)(node, Window(kernel, kernel, (0,) * rank, (1,) * rank))

    eager = eager_result(_prototype(f"adaptive_{op}{rank}d", tuple(min(n, 2) for n in sizes)), x)
    result = fused(Role.STAGE, build, [x], eager.dtype, eager.strides)
    result.pools = not (is_reduction or is_resize)
    return result


def _refuse_indices(return_indices: bool) -> None:
    if return_indices:
        raise UnsupportedError("the kernels give no indices")


def _register(rank: int) -> None:
    @lowers(f"max_pool{rank}d")
    def max_pool(
        input: Lazy,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Lazy:
        _refuse_indices(return_indices)
        return _pool("max_pool", input, rank, (kernel_size, stride, padding, dilation), ceil_mode)

    @lowers(f"avg_pool{rank}d")
    def avg_pool(
        input: Lazy,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Lazy:
        if divisor_override == 0:
            raise ValueError("the divisor must not be zero")
        settings = (ceil_mode, count_include_pad, divisor_override)
        return _pool("avg_pool", input, rank, (kernel_size, stride, padding, 1), *settings)

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(input: Lazy, output_size: Any, return_indices: bool = False) -> Lazy:
        _refuse_indices(return_indices)
        return adaptive_pool("max_pool", input, rank, output_size)

    @lowers(f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(input: Lazy, output_size: Any) -> Lazy:
        return adaptive_pool("avg_pool", input, rank, output_size)


for _rank in (1, 2, 3):
    _register(_rank)
