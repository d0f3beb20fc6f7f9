"""Reductions and norms as plain functions, with torch's signatures, on the fused kernels.

Each takes any layout and any axis, and returns a contiguous tensor. CPU tensors go to torch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.launch import DTYPE_NAME
from bridge.modes import runs_kernels
from cupy_kernels.reductions.builder import FLOAT_DTYPES, Builder, normalize_dims
from cupy_kernels.reductions.ir import Node, Output, Shape

from .execute import Executor
from .execute_op import run_traced
from .lazy import too_many_dims

__all__ = [
    "amax",
    "amin",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "mean",
    "rms_norm",
    "softmax",
    "sum",
]

Dims = int | Sequence[int] | None
Like = tuple[Shape, torch.dtype] | None

_OVERLOADS = {"softmax": ".int", "log_softmax": ".int", "sum": ".dim_IntList", "mean": ".dim"}


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`."""
    if not runs_kernels(input):
        return torch.softmax(input, dim, dtype)
    return _run("softmax", [input], dtype, (operator.index(dim),))


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """x - log(sum(exp(x))) along `dim`."""
    if not runs_kernels(input):
        return torch.log_softmax(input, dim, dtype)
    return _run("log_softmax", [input], dtype, (operator.index(dim),))


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))) over `dim`."""
    if not runs_kernels(input):
        return torch.logsumexp(input, _tuple(dim), keepdim)
    return _run("logsumexp", [input], None, (_tuple(dim), keepdim))


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The sum over `dim`, or of everything."""
    if not runs_kernels(input):
        return torch.sum(input, _tuple(dim), keepdim, dtype=dtype)
    return _run("sum", [input], dtype, (_tuple(dim), keepdim))


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The mean over `dim`, or of everything."""
    if not runs_kernels(input):
        return torch.mean(input, _tuple(dim), keepdim, dtype=dtype)
    return _run("mean", [input], dtype, (_tuple(dim), keepdim))


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest element over `dim`, or of all. Tied elements share the gradient."""
    if not runs_kernels(input):
        return torch.amax(input, _tuple(dim), keepdim)
    return _run("amax", [input], None, (_tuple(dim), keepdim))


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`, or of all. Tied elements share the gradient."""
    if not runs_kernels(input):
        return torch.amin(input, _tuple(dim), keepdim)
    return _run("amin", [input], None, (_tuple(dim), keepdim))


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
    return _run("group_norm", [input, weight, bias], None, (operator.index(num_groups), eps))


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
    return _run("layer_norm", [input, weight, bias], None, (_tuple(normalized_shape), eps))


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
    return _run("rms_norm", [input, weight, None], None, (_tuple(normalized_shape), eps))


def _tuple(dims: Dims) -> tuple[int, ...]:
    if isinstance(dims, Sequence):
        return tuple([operator.index(dim) for dim in dims])
    return () if dims is None else (operator.index(dims),)


def _run(
    name: str, given: list[Tensor | None], dtype: torch.dtype | None, options: tuple[Any, ...]
) -> Tensor:
    tensors = [tensor for tensor in given if tensor is not None]
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    autocast = kind if torch.is_autocast_enabled(kind) else None
    if torch.compiler.is_compiling() and tensors[0].numel():
        likes = tuple([None if t is None else (_tuple(t.shape), t.dtype) for t in given])
        return run_traced(_key(name, likes, dtype, autocast, options), tensors)[0]
    likes = tuple([None if t is None else (t.shape, t.dtype) for t in given])
    return _executor(name, likes, dtype, autocast, options)(*tensors)[0]


@torch.compiler.assume_constant_result
def _key(*arguments: Any) -> str:
    return _executor(*arguments).key


@functools.lru_cache(maxsize=1024)
def _executor(
    name: str,
    likes: tuple[Like, ...],
    dtype: torch.dtype | None,
    autocast: str | None,
    options: tuple[Any, ...],
) -> Executor:
    for given in (*(like[1] for like in likes if like), dtype):
        if given is not None and DTYPE_NAME[given] not in FLOAT_DTYPES:
            raise TypeError(f"{name} takes {', '.join(FLOAT_DTYPES)}, but got {given}")
    builder = Builder()
    x, *affine = [like and builder.input(like[0], DTYPE_NAME[like[1]]) for like in likes]
    assert isinstance(x, Node)
    if reason := too_many_dims(x.shape):
        raise ValueError(f"{name}: {reason}")
    result = x.detail
    if dtype is not None:
        result = DTYPE_NAME[dtype]
        x = builder.cast(x, result)
    elif autocast and result != "float64" and _autocasts_to_float32(name, autocast):
        result = "float32"
    if name.endswith("norm"):
        y = _norm(builder, name, x, *affine, *options)
    elif name.endswith("softmax"):
        y = getattr(builder, name)(x, *options)
    else:
        y = _reduction(builder, name, x, *options)
    return Executor(builder.finish([Output(y, result)]))


def _autocasts_to_float32(name: str, kind: str) -> bool:
    """Autocast runs in float32 those of these ops that it knows, which vary by torch version."""
    operator_name = f"aten::{name}{_OVERLOADS.get(name, '')}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator_name, f"Autocast{kind.upper()}")


def _reduction(builder: Builder, name: str, x: Node, dims: Shape, keepdim: bool) -> Node:
    dims = normalize_dims(dims or range(len(x.shape)), len(x.shape))
    if name in ("mean", "logsumexp"):
        y: Node = getattr(builder, name)(x, dims)
    else:
        y = builder.reduce(name, x, dims)
    return y if keepdim else builder.squeeze(y, dims)


def _norm(builder: Builder, name: str, x: Node, *arguments: Any) -> Node:
    weight, bias, extent, eps = arguments
    if name == "group_norm":
        if len(x.shape) < 2 or extent < 1 or x.shape[1] % extent:
            raise RuntimeError(
                f"group_norm needs an input (N, C, ...) whose C is divisible by num_groups, "
                f"but got shape {x.shape} and num_groups={extent}"
            )
        expected = x.shape[1:2]
    elif not extent or x.shape[-len(extent) :] != extent:
        raise RuntimeError(f"{name} got normalized_shape={extent}, but an input of shape {x.shape}")
    else:
        expected = extent
    for label, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != expected:
            raise RuntimeError(f"{name} needs a {label} of shape {expected}, not {parameter.shape}")
    if name == "group_norm":
        return builder.group_norm(x, extent, weight, bias, eps)
    if name == "layer_norm":
        return builder.layer_norm(x, len(extent), weight, bias, eps)
    if eps is None:
        eps = torch.finfo(torch.float64 if x.detail == "float64" else torch.float32).eps
    return builder.rms_norm(x, len(extent), weight, eps)
