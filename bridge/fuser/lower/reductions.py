"""Reductions along any dims, and softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cupy_kernels.reductions.ir.builder import Builder, normalize_dims
from cupy_kernels.reductions.ir.nodes import REDUCERS, Node, Shape

from ..errors import UnsupportedError
from .layout import Prototype, eager_result
from .lazy import LARGEST_INTEGER, NO_FORM, Lazy, Role, floating, fused, readable
from .pointwise import pointwise
from .table import Kind, lowers
from .views import cast

Reduce = Callable[[Builder, Node, Shape], Node]
# Any other reducer is taken to give the layout and the dtype that a sum does.
_OWN_PROTOTYPES = {
    "mean",
    "amax",
    "amin",
    "max",
    "min",
    "var",
    "logsumexp",
    "softmax",
    "log_softmax",
}


class Extremum(NamedTuple):
    """The result of ``max(dim)``, where a very long dim gives no indices."""

    values: Lazy
    indices: Lazy | None = None


@functools.cache
def _prototype(name: str, dims: Shape, keepdim: bool) -> Prototype:
    function = getattr(torch, name if name in _OWN_PROTOTYPES else "sum")
    if name in ("max", "min"):
        return lambda x: function(x, dims[0], keepdim)[0] if len(dims) == 1 else function(x)
    if name == "prod":
        return lambda x: x.prod(dims[0], keepdim) if len(dims) == 1 else x.prod()
    if name in ("softmax", "log_softmax"):
        return lambda x: function(x, dims[0] if dims else 0)
    options = {"correction": 0} if name == "var" else {}
    return lambda x: function(x, dim=dims, keepdim=keepdim, **options)


def reduced_dims(dim: Any, ndim: int) -> Shape:
    """The dims that torch's argument names. None and an empty list stand for all."""
    every = dim is None or (not isinstance(dim, int) and len(dim) == 0)
    return normalize_dims(range(ndim) if every else dim, ndim)


def _reduction(
    name: str,
    reduce: Reduce,
    x: Lazy,
    dim: Any,
    keepdim: bool,
    dtype: torch.dtype | None = None,
    gives: torch.dtype | None = None,
) -> Lazy:
    """x is read as `dtype`. With `gives`, the result is a count, a position or a mask."""
    x = x if gives else floating(x if dtype is None else cast(x, dtype))
    dims = reduced_dims(dim, x.ndim)
    count = math.prod(x.shape[dim] for dim in dims)
    if name in ("amax", "amin", "max", "min", "argmax", "argmin") and not count:
        raise IndexError(f"{name} of an empty dim has no value")
    if gives == torch.int64 and count > LARGEST_INTEGER:
        raise UnsupportedError(f"the kernels cannot count to {count}")

    def build(builder: Builder, node: Node) -> Node:
        result = reduce(builder, node, dims)
        return result if keepdim else builder.squeeze(result, dims)

    eager = eager_result(_prototype(name, dims, keepdim), x)
    return fused(
        Role.STAGE, build, [x], gives or dtype or eager.dtype, eager.strides, any_dtype=True
    )


def _plain(reducer: str) -> Reduce:
    return lambda builder, node, dims: builder.reduce(reducer, node, dims)


def _register(name: str, reduce: Reduce) -> None:
    @lowers(name)
    def lower(input: Lazy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
        counts = name == "sum" and dtype is None and readable(input).dtype == torch.bool
        return _reduction(name, reduce, input, dim, keepdim, dtype, torch.int64 if counts else None)


# A reducer with one result needs no more than its row in REDUCERS.
for _name, _reducer in REDUCERS.items():
    if _reducer.results == ("value",) and not _reducer.gives_position:
        _register(_name, _plain(_name))
_register("mean", Builder.mean)
_register("logsumexp", Builder.logsumexp)


def _register_quantifier(name: str, counted: str, verdict: str) -> None:
    """The verdict compares the number of elements that are, or are not, zero with zero."""

    def reduce(builder: Builder, node: Node, dims: Shape) -> Node:
        count = builder.reduce("sum", builder.pointwise(counted, node, 0), dims)
        return builder.pointwise(verdict, count, 0)

    @lowers(name)
    def lower(input: Lazy, dim: Any = None, keepdim: bool = False) -> Lazy:
        if readable(input).dtype == torch.uint8 or dim in ((), []):
            raise UnsupportedError(NO_FORM)
        return _reduction(name, reduce, input, dim, keepdim, gives=torch.bool)


_register_quantifier("any", "ne", "ne")
_register_quantifier("all", "eq", "eq")


def _register_extremum(name: str) -> None:
    @lowers(f"arg{name}")
    def position(input: Lazy, dim: Any = None, keepdim: bool = False) -> Lazy:
        reducer = f"arg{name}"
        return _reduction(
            reducer, _plain(reducer), floating(input), dim, keepdim, gives=torch.int64
        )

    @lowers(name)
    def lower(input: Lazy, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if isinstance(dim, Lazy) or other is not None:
            return pointwise(f"{name}imum", input, floating(dim or other))
        if dim is None:  # Over all elements, ties share the gradient.
            return _reduction(f"a{name}", _plain(f"{name}_all"), input, None, False)
        values = _reduction(name, _plain(name), input, int(dim), keepdim)
        if input.ndim and input.shape[dim] > LARGEST_INTEGER:
            return Extremum(values)
        indices = position(input, int(dim), keepdim)
        indices.strides = values.strides
        return Extremum(values, indices)


_register_extremum("max")
_register_extremum("min")


@lowers("indices", kind=Kind.VIEW)
def indices(input: Any, *_: Any) -> Lazy:
    if not isinstance(input, Extremum) or input.indices is None:
        raise UnsupportedError("it reads a sparse tensor")
    return input.indices


@lowers("var")
def var(
    input: Lazy,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Lazy:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = float(unbiased is not False) if correction is None else correction
    return _reduction("var", lambda b, x, dims: b.var(x, dims, lost), input, dim, keepdim)


@lowers("var_mean")
def var_mean(
    input: Lazy, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **options: Any
) -> tuple[Lazy, Lazy]:
    variance = var(input, dim, unbiased, keepdim, **options)
    dim = None if isinstance(dim, bool) else dim
    return variance, _reduction("var", lambda b, x, d: b.moments(x, d)[0], input, dim, keepdim)


@lowers("std")
def std(input: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    return guarded_sqrt(var(input, *args, **kwargs))


def guarded_sqrt(x: Lazy) -> Lazy:
    """The root of a sum of squares, whose gradient at 0 is 0 in torch, not infinite.

    relu leaves the value alone, and its derivative at 0 selects 0 whatever comes in.
    """
    return pointwise("sqrt", pointwise("relu", x))


def _register_softmax(name: str) -> None:
    @lowers(name)
    def lower(input: Lazy, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 3) -> Lazy:
        if dim is None:
            dim = 0 if input.ndim in (0, 1, 3) else 1
        if not isinstance(dtype, (torch.dtype, type(None))):
            raise UnsupportedError("_stacklevel is given by position")
        return _reduction(name, getattr(Builder, name), input, int(dim), True, dtype)


_register_softmax("softmax")
_register_softmax("log_softmax")
