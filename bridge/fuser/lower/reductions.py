"""Reductions along any dims, and softmax."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cupy_kernels.reductions.ir.builder import Builder, normalize_dims
from cupy_kernels.reductions.ir.nodes import REDUCERS, Node, Shape

from ..errors import UnsupportedError
from .layout import Prototype, eager_result
from .lazy import Lazy, Role, floating, fused
from .pointwise import pointwise
from .table import lowers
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
    """The result of ``max(dim)``, when the graph never reads its indices."""

    values: Lazy
    indices: None = None


@functools.cache
def _prototype(name: str, dims: Shape, keepdim: bool) -> Prototype:
    function = getattr(torch, name if name in _OWN_PROTOTYPES else "sum")
    if name in ("max", "min"):
        return lambda x: function(x, dims[0], keepdim)[0] if len(dims) == 1 else function(x)
    if name in ("softmax", "log_softmax"):
        return lambda x: function(x, dims[0] if dims else 0)
    options = {"correction": 0} if name == "var" else {}
    return lambda x: function(x, dim=dims, keepdim=keepdim, **options)


def _reduction(
    name: str, reduce: Reduce, x: Lazy, dim: Any, keepdim: bool, dtype: torch.dtype | None = None
) -> Lazy:
    x = floating(x) if dtype is None else cast(x, dtype)
    every = dim is None or (not isinstance(dim, int) and len(dim) == 0)
    dims = normalize_dims(range(x.ndim) if every else dim, x.ndim)
    if name in ("amax", "amin", "max", "min") and any(x.shape[dim] == 0 for dim in dims):
        raise IndexError(f"{name} of an empty dim has no value")

    def build(builder: Builder, node: Node) -> Node:
        result = reduce(builder, node, dims)
        return result if keepdim else builder.squeeze(result, dims)

    eager = eager_result(_prototype(name, dims, keepdim), x)
    return fused(Role.STAGE, build, [x], dtype or eager.dtype, eager.strides)


def _plain(reducer: str) -> Reduce:
    return lambda builder, node, dims: builder.reduce(reducer, node, dims)


def _register(name: str, reduce: Reduce) -> None:
    @lowers(name)
    def lower(input: Lazy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
        return _reduction(name, reduce, input, dim, keepdim, dtype)


# A reducer with one result needs no more than its row in REDUCERS.
for _name, _reducer in REDUCERS.items():
    if _reducer.results == ("value",):
        _register(_name, _plain(_name))
_register("mean", Builder.mean)
_register("logsumexp", Builder.logsumexp)


def _register_extremum(name: str) -> None:
    @lowers(name)
    def lower(input: Lazy, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if isinstance(dim, Lazy) or other is not None:
            return pointwise(f"{name}imum", input, floating(dim or other))
        if dim is None:  # Over all elements, ties share the gradient.
            return _reduction(f"a{name}", _plain(f"{name}_all"), input, None, False)
        return Extremum(_reduction(name, _plain(name), input, int(dim), keepdim))


_register_extremum("max")
_register_extremum("min")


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
