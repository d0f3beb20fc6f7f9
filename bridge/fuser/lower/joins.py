"""`cat` and `stack`. The kernel that computes a piece writes it in its place."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cupy_kernels.reductions.ir.builder import normalize_dims
from cupy_kernels.reductions.ir.nodes import dense_strides

from ..errors import UnsupportedError
from .layout import channels_last, suggests_channels_last
from .lazy import Lazy, Role, floating, fused, is_steady_zero
from .scans import after_zeros
from .table import lowers
from .views import reshape

# Each piece takes a launch, where torch's cat takes one for all.
_MOST_PIECES = 8


@lowers("cat", "concat", "concatenate")
def cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    if not all(floating(x).numel for x in tensors):
        raise UnsupportedError("a piece is empty")
    if not tensors[0].ndim:
        raise ValueError("a 0-d tensor cannot be joined")
    (dim,) = normalize_dims(int(dim), tensors[0].ndim)
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    strides = channels_last if all(map(suggests_channels_last, tensors)) else dense_strides
    result = fused(Role.STAGE, lambda b, *pieces: b.cat(pieces, dim), tensors, dtype, strides)
    result.joins = dim
    if len(tensors) == 2 and is_steady_zero(tensors[0].number):
        return after_zeros(result, tensors[1], dim)
    if len(tensors) > _MOST_PIECES:
        result.role = Role.MOVABLE if result.ndim in (4, 5) else Role.TORCH
        result.build, result.call = None, lambda *pieces: torch.cat(pieces, dim)
        result.copies, result.reason = True, "one launch of torch's joins all its many pieces"
    return result


@lowers("stack")
def stack(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    shape = floating(tensors[0]).shape
    if any(floating(x).shape != shape for x in tensors):
        raise ValueError("the tensors of a stack differ in shape")
    (dim,) = normalize_dims(int(dim), len(shape) + 1)
    if dim == len(shape):
        return cat([reshape(Tensor.unsqueeze, x, dim) for x in tensors], dim)
    # As torch does it, so the result keeps a channels_last layout where torch's does.
    joined = cat(tensors, dim)
    joined.label = "stack"
    return reshape(Tensor.view, joined, (*shape[:dim], len(tensors), *shape[dim:]))
