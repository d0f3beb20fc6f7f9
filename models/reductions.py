"""Reductions and norms as plain functions, with torch's signatures, on the fused kernels.

Each takes any layout and any axis, and returns a contiguous tensor. CPU tensors go to torch.
"""

import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.modes import runs_kernels
from bridge.ops.reduction import run_reduction

Dims = int | Sequence[int] | None


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`."""
    if not runs_kernels(input):
        return torch.softmax(input, dim, dtype)
    return run_reduction("softmax", [input], dtype, (operator.index(dim),))


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """x - log(sum(exp(x))) along `dim`."""
    if not runs_kernels(input):
        return torch.log_softmax(input, dim, dtype)
    return run_reduction("log_softmax", [input], dtype, (operator.index(dim),))


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))) over `dim`."""
    if not runs_kernels(input):
        return torch.logsumexp(input, _tuple(dim), keepdim)
    return run_reduction("logsumexp", [input], None, (_tuple(dim), keepdim))


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The sum over `dim`, or of everything."""
    if not runs_kernels(input):
        return torch.sum(input, _tuple(dim), keepdim, dtype=dtype)
    return run_reduction("sum", [input], dtype, (_tuple(dim), keepdim))


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The mean over `dim`, or of everything."""
    if not runs_kernels(input):
        return torch.mean(input, _tuple(dim), keepdim, dtype=dtype)
    return run_reduction("mean", [input], dtype, (_tuple(dim), keepdim))


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest element over `dim`, or of all. Tied elements share the gradient."""
    if not runs_kernels(input):
        return torch.amax(input, _tuple(dim), keepdim)
    return run_reduction("amax", [input], None, (_tuple(dim), keepdim))


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`, or of all. Tied elements share the gradient."""
    if not runs_kernels(input):
        return torch.amin(input, _tuple(dim), keepdim)
    return run_reduction("amin", [input], None, (_tuple(dim), keepdim))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, over space and each group of channels.

    `input` is (N, C, ...); `weight` and `bias` are (C,).
    """
    if not runs_kernels(input):
        return F.group_norm(input, num_groups, weight, bias, eps)
    return run_reduction(
        "group_norm", [input, weight, bias], None, (operator.index(num_groups), eps)
    )


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, over the last dims, of `normalized_shape`."""
    if not runs_kernels(input):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    return run_reduction("layer_norm", [input, weight, bias], None, (_tuple(normalized_shape), eps))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the last dims, of `normalized_shape`.

    As in torch, `eps` defaults to the epsilon of the dtype of the arithmetic.
    """
    if not runs_kernels(input):
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    return run_reduction("rms_norm", [input, weight, None], None, (_tuple(normalized_shape), eps))


def _tuple(dims: Dims) -> tuple[int, ...]:
    if isinstance(dims, Sequence):
        return tuple([operator.index(dim) for dim in dims])
    return () if dims is None else (operator.index(dims),)
