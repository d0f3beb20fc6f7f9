"""New tensors. One that is full of one number is just that number to a pointwise op."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cupy_kernels.reductions.ir.nodes import dense_strides

from ..errors import UnsupportedError
from .layout import dense_like, is_contiguous
from .lazy import VARYING, Lazy, Role, VaryingFloat, as_element
from .table import LOWERINGS, Kind, lowers

_BLANK = "it allocates"


def _constant(
    value: Any, like: Lazy | None, shape: Any, dtype: Any, device: Any, is_literal: bool = False
) -> Lazy:
    """A tensor full of `value`. It is made only if something other than a pointwise op reads it."""
    if not isinstance(value, numbers.Real):
        raise UnsupportedError("only a tensor of one repeated number can be a kernel's constant")
    dtype = dtype or (like.dtype if like else torch.tensor(value, device="cpu").dtype)
    device = torch.empty(0, device=like.device if like and device is None else device).device
    if is_literal:  # It may overflow, where a fill may not.
        rounded = torch.tensor(value, dtype=dtype, device="cpu").item()
    else:
        rounded = as_element(value, dtype)
    if like is not None and shape is None:
        shape, strides = like.shape, dense_like(like)
    else:
        shape, strides = tuple(shape), dense_strides(tuple(shape))
    return Lazy(
        shape,
        dtype,
        device,
        strides,
        Role.TORCH,
        call=lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(rounded),
        number=VaryingFloat(rounded) if isinstance(value, VARYING) else rounded,
        reason="it makes a constant",
    )


def _literal(data: Any, like: Lazy | None, dtype: Any, device: Any) -> Lazy:
    shape: tuple[int, ...] = ()
    while isinstance(data, (list, tuple)) and len(data) == 1:
        data, shape = data[0], (*shape, 1)
    return _constant(data, like, shape, dtype, device, is_literal=True)


@lowers("tensor")
def tensor(data: Any, *, dtype: Any = None, device: Any = None) -> Lazy:
    return _literal(data, None, dtype, device)


@lowers("scalar_tensor")
def scalar_tensor(s: float, *, dtype: Any = None, device: Any = None) -> Lazy:
    return _constant(s, None, (), dtype or torch.get_default_dtype(), device)


@lowers("new_tensor")
def new_tensor(input: Lazy, data: Any, *, dtype: Any = None, device: Any = None) -> Lazy:
    return _literal(data, input, dtype, device)


@lowers("full")
def full(size: Any, fill_value: float, *, dtype: Any = None, device: Any = None) -> Lazy:
    return _constant(fill_value, None, size, dtype, device)


@lowers("new_full")
def new_full(
    input: Lazy, size: Any, fill_value: float, dtype: Any = None, device: Any = None
) -> Lazy:
    return _constant(fill_value, input, size, dtype, device)


@lowers("full_like")
def full_like(input: Lazy, fill_value: float, *, dtype: Any = None, device: Any = None) -> Lazy:
    return _constant(fill_value, input, None, dtype, device)


def _register_fill(name: str, value: float) -> None:
    lowers(name)(lambda *size, **options: full(_sizes(size), value, **options))
    lowers(f"new_{name}")(lambda x, *size, **options: new_full(x, _sizes(size), value, **options))
    lowers(f"{name}_like")(lambda input, **options: full_like(input, value, **options))


def _sizes(size: tuple[Any, ...]) -> Any:
    return size[0] if len(size) == 1 and not isinstance(size[0], int) else size


_register_fill("zeros", 0.0)
_register_fill("ones", 1.0)


def _drawn(like: Lazy, fill: Callable[[Tensor], Tensor] | None) -> Lazy:
    """A new tensor that `fill` draws into. It reads no other, and so does not split a chain."""
    shape, strides, dtype, device = like.shape, like.strides, like.dtype, like.device

    def make() -> Tensor:
        blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return fill(blank) if fill else blank

    reason = "it draws torch's random numbers" if fill else _BLANK
    return Lazy(
        shape, dtype, device, strides, Role.TORCH, call=make, forced=bool(fill), reason=reason
    )


def _register_draw(name: str, shaped_as: str, fill: Callable[[Tensor], Tensor] | None) -> None:
    zeros = LOWERINGS[shaped_as].lower

    @lowers(name, kind=Kind.TORCH)
    def lower(*args: Any, dtype: Any = None, device: Any = None) -> Lazy:
        if shaped_as == "zeros" and any(isinstance(arg, Lazy) for arg in args):
            raise UnsupportedError("a size is a tensor")
        return _drawn(zeros(*args, dtype=dtype, device=device), fill)


for _name, _fill in (("empty", None), ("rand", Tensor.uniform_), ("randn", Tensor.normal_)):
    _register_draw(_name, "zeros", _fill)
    _register_draw(f"{_name}_like", "zeros_like", _fill)
_register_draw("new_empty", "new_zeros", None)


@lowers("bernoulli")
def bernoulli(input: Lazy, p: Any = None) -> Lazy:
    """As stochastic depth draws its mask: ``x.new_empty(shape).bernoulli_(p)``."""
    if not (isinstance(p, float) and input.reason == _BLANK and is_contiguous(input)):
        raise UnsupportedError("it has no kernel")
    return _drawn(input, lambda blank: blank.bernoulli_(p))
