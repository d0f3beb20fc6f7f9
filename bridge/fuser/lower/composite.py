"""Ops that are a formula over the primitives. torch itself says what dtype and layout they give."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from cupy_kernels.reductions.ir.builder import Builder, Dims
from cupy_kernels.reductions.ir.nodes import Node, Shape, ancestors, dense_strides
from cupy_kernels.reductions.ir.pointwise import ROWS

from ..errors import UnsupportedError
from .layout import Result, dim_order
from .lazy import FLOATS, ChainBuilder, Lazy, Role, dtype_name, fused, operand, readable
from .table import lowers


def _operator(name: str, reflected: bool = False) -> Callable[[Term, Term | float], Term]:
    def apply(self: Term, other: Term | float) -> Term:
        return self.apply(name, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A node in a formula. Each pointwise op is a method, and reductions keep their dims."""

    builder: Builder
    node: Node

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)

    def __neg__(self) -> Term:
        return self.apply("neg", self)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in ROWS:
            raise AttributeError(name)
        return functools.partial(self.apply, name, self)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def apply(self, name: str, *operands: Term | float) -> Term:
        nodes = [x.node if isinstance(x, Term) else self.number(x).node for x in operands]
        return self._of(self.builder.pointwise(name, *nodes))

    def number(self, value: float) -> Term:
        """For arithmetic on a setting, which then compiles nothing anew if the setting changes."""
        return self._of(operand(self.builder, value))

    def reduce(self, reducer: str, dims: Dims | None = None, result: str = "value") -> Term:
        dims = range(self.ndim) if dims is None else dims
        return self._of(self.builder.reduce(reducer, self.node, dims, result))

    def sum(self, dims: Dims | None = None) -> Term:
        return self.reduce("sum", dims)

    def mean(self, dims: Dims | None = None) -> Term:
        return self._of(self.builder.mean(self.node, range(self.ndim) if dims is None else dims))

    def log_softmax(self, dim: int) -> Term:
        return self._of(self.builder.log_softmax(self.node, dim))

    def position(self, dim: int) -> Term:
        """Each element's index along `dim`."""
        return self._of(self.builder.position(self.shape, [dim]))

    def reshape(self, shape: Sequence[int]) -> Term:
        return self._of(self.builder.reshape(self.node, shape))

    def along(self, dim: int, ndim: int) -> Term:
        """A vector, shaped to broadcast along `dim` of a tensor of `ndim` dims."""
        return self.reshape((self.node.numel, *[1] * (ndim - 1 - dim)) if ndim else ())

    def squeeze(self, dims: Dims) -> Term:
        return self._of(self.builder.squeeze(self.node, dims))

    def detach(self) -> Term:
        return self._of(self.builder.detach(self.node))

    def cast(self, dtype: torch.dtype | None) -> Term:
        return self._of(self.builder.cast(self.node, dtype_name(dtype))) if dtype else self

    def _of(self, node: Node) -> Term:
        return Term(self.builder, node)


Formula = Callable[..., Term]


def composite(*names: str) -> Callable[[Formula], Formula]:
    """Register a formula that has torch's signature, and takes a `Term` for each tensor."""

    def register(formula: Formula) -> Formula:
        lower = functools.partial(apply_formula, formula)
        signature = inspect.signature(formula)
        call = inspect.Parameter("call", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [call, *signature.parameters.values()]
        lower.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        lowers(*names, takes_call=True)(lower)
        return formula

    return register


def apply_formula(
    formula: Formula, call: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Lazy:
    """What ``call(*args, **kwargs)`` gives, as `formula` computes it."""
    leaves = pytree.tree_leaves((args, kwargs))
    tensors = list(dict.fromkeys(readable(leaf) for leaf in leaves if isinstance(leaf, Lazy)))

    def build(builder: Builder, *nodes: Node) -> Node:
        terms = {x: Term(builder, node) for x, node in zip(tensors, nodes, strict=True)}
        given, named = pytree.tree_map_only(Lazy, terms.__getitem__, (args, kwargs))
        return formula(*given, **named).node

    trial = ChainBuilder()
    nodes = ancestors([build(trial, *(trial.input(x.shape, dtype_name(x.dtype)) for x in tensors))])
    role = Role.STAGE if any(node.op == "reduce" for node in nodes) else Role.POINTWISE
    eager = in_miniature(call, *args, **kwargs)
    if eager.dtype not in FLOATS:
        raise UnsupportedError(f"the kernels do not give {eager.dtype}")
    return fused(role, build, tensors, eager.dtype, eager.strides, any_dtype=True)


def in_miniature(call: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Result:
    """Makes the call on zeros with at most two elements along each dim. torch may refuse it."""

    def miniature(x: Lazy) -> Tensor:
        shape = tuple(min(size, 2) for size in x.shape)
        strides = dense_strides(shape, dim_order(x.shape, [x.strides]))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).zero_()

    args, kwargs = pytree.tree_map_only(Lazy, miniature, (args, kwargs))
    with warnings.catch_warnings(action="ignore"):  # The trace gave them, with the true shapes.
        result = call(*args, **kwargs)
    return Result(result.dtype, tuple(dim_order(result.shape, [result.stride()])))


@composite("prelu")
def prelu(input: Term, weight: Term) -> Term:
    if weight.node.numel not in (1, *input.shape[1:2]):
        raise ValueError(f"{weight.node.numel} slopes do not fit an input of shape {input.shape}")
    return input.prelu(weight.along(min(1, input.ndim - 1), input.ndim))


@composite("logsigmoid")
def logsigmoid(input: Term) -> Term:
    """Its layout is not that of the other pointwise ops."""
    return input.logsigmoid()


@composite("softsign")
def softsign(input: Term) -> Term:
    return input / (input.abs() + 1)


@composite("tanhshrink")
def tanhshrink(input: Term) -> Term:
    return input - input.tanh()


@composite("addcdiv")
def addcdiv(input: Term, tensor1: Term, tensor2: Term, *, value: float = 1) -> Term:
    return input + value * (tensor1 / tensor2)
