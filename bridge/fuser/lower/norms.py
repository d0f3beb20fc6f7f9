"""Batch, instance, group, layer, RMS and weight norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.reductions.ir.builder import normalize_dims
from cupy_kernels.reductions.ir.nodes import Node, Shape, dense_strides

from ..errors import UnsupportedError
from .composite import in_miniature
from .layout import Prototype, autocasted, eager_result
from .lazy import ChainBuilder, Lazy, Role, floating, fused, operand
from .table import lowers

Vector = Lazy | None


@functools.cache
def _batch_norm_prototype(dtypes: tuple[torch.dtype | None, ...], training: bool) -> Prototype:
    """Which vectors are given decides between cuDNN and torch's kernel, whose layouts differ."""

    def prototype(x: Tensor) -> Tensor:
        mean, variance, weight, bias = (
            None if dtype is None else x.new_ones(x.shape[1], dtype=dtype) for dtype in dtypes
        )
        return F.batch_norm(x, mean, variance, weight, bias, training)

    return prototype


def _instance_norm_prototype(x: Tensor) -> Tensor:
    ones = x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    return F.instance_norm(x, ones, ones.clone(), use_input_stats=False)


def _group_norm_prototype(x: Tensor) -> Tensor:
    return torch.group_norm(x, 1)


def _layer_norm_prototype(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def _rms_norm_prototype(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def _norm(
    prototype: Prototype,
    build: Callable[..., Node],
    x: Lazy,
    vectors: Sequence[Vector],
    vector_shape: Shape,
    scalars: Sequence[Lazy | float],
    role: Role = Role.STAGE,
) -> Lazy:
    """Calls ``build(builder, x, *vectors, *scalars)`` with nodes, and None for a missing vector."""
    for vector in vectors:
        if vector is not None and floating(vector).shape != vector_shape:
            raise ValueError(f"expected a parameter of shape {vector_shape}, not {vector.shape}")
    arguments = [floating(x), *vectors, *scalars]
    tensors = [value for value in arguments if isinstance(value, Lazy)]

    def build_all(builder: ChainBuilder, *nodes: Node) -> Node:
        remaining = iter(nodes)

        def node_of(value: Any) -> Node | None:
            if isinstance(value, Lazy):
                return next(remaining)
            return None if value is None else operand(builder, value)

        return build(builder, *map(node_of, arguments))

    eager = eager_result(prototype, x)
    return fused(role, build_all, tensors, eager.dtype, eager.strides)


def _check_dtypes(x: Lazy, vectors: Sequence[Vector]) -> None:
    """They have x's dtype, or float32 beside half precision. Autocast may convert them."""
    allowed = {x.dtype, torch.promote_types(x.dtype, torch.float32)}
    for vector in vectors:
        if vector is None or vector.dtype in allowed:
            continue
        if autocasted(vector) != autocasted(x):
            raise ValueError(f"a parameter of {vector.dtype} does not fit an input of {x.dtype}")


def _running_norm(
    per_instance: bool,
    x: Lazy,
    vectors: Sequence[Vector],
    training: bool,
    momentum: Any,
    eps: float,
) -> Lazy:
    """`vectors` are the running mean and variance, the weight and the bias."""
    running = [vector for vector in vectors[:2] if vector is not None]
    if len(running) == 1 or (training and any(v.role is not Role.GIVEN for v in running)):
        raise UnsupportedError("its running statistics are not two plain buffers")
    if not floating(x).numel or eps <= 0:
        raise UnsupportedError(
            "an empty batch, or an eps that is not positive, is torch's to judge"
        )
    _check_dtypes(x, vectors)

    def build(builder: ChainBuilder, node: Node, mean: Any, variance: Any, *rest: Any) -> Node:
        weight, bias, momentum, eps = rest
        statistics = (mean, variance) if running else None
        result, updates = builder.batch_norm(
            node, statistics, weight, bias, training, momentum, eps, per_instance
        )
        builder.updates += updates
        return result

    dtypes = tuple(None if vector is None else vector.dtype for vector in vectors)
    prototype = (
        _instance_norm_prototype if per_instance else _batch_norm_prototype(dtypes, training)
    )
    role = Role.STAGE if training else Role.POINTWISE
    result = _norm(prototype, build, x, vectors, (x.shape[1],), (momentum or 0.0, eps), role)
    if training and running:
        result.writes, result.forced = tuple(running), True
    return result


@lowers("batch_norm")
def batch_norm(
    input: Lazy,
    running_mean: Vector,
    running_var: Vector,
    weight: Vector = None,
    bias: Vector = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Lazy:
    vectors = (running_mean, running_var, weight, bias)
    return _running_norm(False, input, vectors, training, momentum, eps)


@lowers("instance_norm")
def instance_norm(
    input: Lazy,
    running_mean: Vector = None,
    running_var: Vector = None,
    weight: Vector = None,
    bias: Vector = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Lazy:
    vectors = (running_mean, running_var, weight, bias)
    return _running_norm(True, input, vectors, use_input_stats, momentum, eps)


def _register_aten(name: str, lower: Callable[..., Lazy]) -> None:
    """``torch.batch_norm`` takes the weight and bias first, and a last flag for cuDNN."""

    @lowers(f"aten_{name}")
    def reordered(input: Lazy, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Lazy:
        return lower(input, mean, var, weight, bias, *rest[:3])


_register_aten("batch_norm", batch_norm)
_register_aten("instance_norm", instance_norm)


@lowers("cumulative_momentum", takes_call=True)
def cumulative_momentum(call: Callable[..., Tensor], batches: Lazy) -> Lazy:
    result = Lazy((), torch.float64, batches.device, (), Role.TORCH, (batches,), call=call)
    result.writes, result.forced = (batches,), True
    result.reason = "it counts batches for momentum=None"
    return result


@lowers("group_norm")
def group_norm(
    input: Lazy,
    num_groups: int,
    weight: Vector = None,
    bias: Vector = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Lazy:
    if input.shape[1] % num_groups or input.numel == num_groups:
        raise ValueError(f"cannot normalize shape {input.shape} in {num_groups} groups")
    _check_dtypes(input, (weight, bias))

    def build(builder: ChainBuilder, node: Node, *rest: Any) -> Node:
        return builder.group_norm(node, int(num_groups), *rest)

    return _norm(_group_norm_prototype, build, input, (weight, bias), (input.shape[1],), (eps,))


def _trailing(x: Lazy, normalized_shape: Sequence[int]) -> Shape:
    shape = tuple(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"shape {x.shape} does not end in {shape}")
    return shape


@lowers("layer_norm")
def layer_norm(
    input: Lazy,
    normalized_shape: Sequence[int],
    weight: Vector = None,
    bias: Vector = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Lazy:
    shape = _trailing(input, normalized_shape)
    _check_dtypes(input, (weight, bias))

    def build(builder: ChainBuilder, node: Node, *rest: Any) -> Node:
        return builder.layer_norm(node, len(shape), *rest)

    return _norm(_layer_norm_prototype, build, input, (weight, bias), shape, (eps,))


@lowers("rms_norm")
def rms_norm(
    input: Lazy, normalized_shape: Sequence[int], weight: Vector = None, eps: float | None = None
) -> Lazy:
    shape = _trailing(input, normalized_shape)
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps

    def build(builder: ChainBuilder, node: Node, *rest: Any) -> Node:
        return builder.rms_norm(node, len(shape), *rest)

    return _norm(_rms_norm_prototype, build, input, (weight,), shape, (eps,))


@lowers("_weight_norm", takes_call=True)
def weight_norm(call: Callable[..., Tensor], v: Lazy, g: Lazy, dim: int = 0) -> Lazy:
    """g v / |v|, with a norm for each index of `dim`, or with -1 for the whole."""
    kept = () if dim == -1 else normalize_dims(int(dim), v.ndim)
    dims = [axis for axis in range(v.ndim) if axis not in kept]
    norms = tuple(size if axis in kept else 1 for axis, size in enumerate(v.shape))
    # torch's own kernel does not broadcast g, but reads it as a flat list.
    if v.dtype != g.dtype or not dims or (kept and g.shape != norms):
        raise UnsupportedError("its parameters have an unusual form")

    def build(builder: ChainBuilder, direction: Node, length: Node) -> Node:
        square = builder.reduce("sum", builder.mul(direction, direction), dims)
        return builder.mul(direction, builder.mul(length, builder.pointwise("rsqrt", square)))

    dtype = in_miniature(call, floating(v), floating(g), int(dim)).dtype
    return fused(Role.STAGE, build, [v, g], dtype, dense_strides)
