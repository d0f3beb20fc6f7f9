"""One reduction or norm, by torch's name for it, as a chain."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from bridge.internals import has_kernel_for
from bridge.launch import DTYPE_NAME
from cupy_kernels.reductions.ir.builder import FLOAT_DTYPES, Builder, normalize_dims
from cupy_kernels.reductions.ir.nodes import Node, Output, Shape

from .chain import Executor, too_many_dims
from .chain_traced import run_traced
from .softmax import Softmax

Like = tuple[Shape, torch.dtype] | None

_OVERLOADS = {"softmax": ".int", "log_softmax": ".int", "sum": ".dim_IntList", "mean": ".dim"}


def run_reduction(
    name: str, given: list[Tensor | None], dtype: torch.dtype | None, options: tuple[Any, ...]
) -> Tensor:
    tensors = [tensor for tensor in given if tensor is not None]
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    autocast = kind if torch.is_autocast_enabled(kind) else None
    if torch.compiler.is_compiling() and tensors[0].numel():
        likes = tuple(
            [None if t is None else (tuple(map(operator.index, t.shape)), t.dtype) for t in given]
        )
        return run_traced(_key(name, likes, dtype, autocast, options), tensors)[0]
    likes = tuple([None if t is None else (t.shape, t.dtype) for t in given])
    is_copied = name == "group_norm" and not tensors[0].is_contiguous()
    return _executor(name, likes, dtype, autocast, options, is_copied)(*tensors)[0]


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
    is_copied: bool = False,
) -> Executor:
    """With `is_copied`, torch's backward reads a copy of the input, which is free to change."""
    for given in (*(like[1] for like in likes if like), dtype):
        if given is not None and DTYPE_NAME[given] not in FLOAT_DTYPES:
            raise TypeError(f"{name} takes {', '.join(FLOAT_DTYPES)}, but got {given}")
    builder = Builder()
    x, *affine = [like and builder.input(like[0], DTYPE_NAME[like[1]]) for like in likes]
    assert isinstance(x, Node)
    if reason := too_many_dims(x.shape):
        raise ValueError(f"{name}: {reason}")
    result = x.dtype
    if dtype is not None:
        result = DTYPE_NAME[dtype]
        x = builder.cast(x, result)
    elif autocast and result != "float64" and _autocasts_to_float32(name, autocast):
        is_copied, result = is_copied or result != "float32", "float32"
    if name.endswith("norm"):
        y = _norm(builder, name, x, *affine, *options)
    elif name.endswith("softmax"):
        y = getattr(builder, name)(x, *options)
    else:
        y = _reduction(builder, name, x, *options)
    chain = builder.finish([Output(y, result)])
    if name.endswith("softmax"):
        return Softmax(chain, name == "log_softmax", *options)
    return Executor(chain, exposed=(0,) if is_copied else ())


def _autocasts_to_float32(name: str, kind: str) -> bool:
    """Autocast runs in float32 those of these ops that it knows, which vary by torch version."""
    operator_name = f"aten::{name}{_OVERLOADS.get(name, '')}"
    return has_kernel_for(operator_name, f"Autocast{kind.upper()}")


def _reduction(builder: Builder, name: str, x: Node, dims: Shape, keepdim: bool) -> Node:
    dims = normalize_dims(dims or range(len(x.shape)), len(x.shape))
    if name in ("amax", "amin") and any(x.shape[dim] == 0 for dim in dims):
        raise IndexError(f"{name} over dims {dims} of shape {x.shape} needs them of non-zero size")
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
        eps = torch.finfo(torch.float64 if x.dtype == "float64" else torch.float32).eps
    return builder.rms_norm(x, len(extent), weight, eps)
