"""Comparisons, logic on masks, and the choices that masks make."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cupy_kernels.reductions.ir.nodes import dense_strides

from ..errors import UnsupportedError
from .composite import in_miniature
from .lazy import Lazy, floating, readable
from .pointwise import Operand, pointwise
from .table import lowers


def _mask(x: Any) -> Any:
    if not isinstance(x, bool) and readable(x).dtype != torch.bool:
        raise UnsupportedError(f"the kernels do not take {x.dtype} for a mask")
    return x


def _register_bitwise(row: str, *names: str) -> None:
    lowers(*names)(lambda input, other: pointwise(row, _mask(input), _mask(other)))


_register_bitwise("logical_and", "bitwise_and", "and", "and_")
_register_bitwise("logical_or", "bitwise_or", "or", "or_")
_register_bitwise("logical_xor", "bitwise_xor", "xor")
lowers("bitwise_not", "invert")(lambda input: pointwise("logical_not", _mask(input)))


@lowers("where", takes_call=True)
def where(call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Lazy:
    names = ("condition", "input") if call is torch.where else ("input", "condition")
    given = dict(zip((*names, "other"), args, strict=False)) | kwargs
    if given.keys() != {*names, "other"}:
        raise UnsupportedError("the positions that a mask holds have no kernel")
    return pointwise("where", _mask(given["condition"]), given["input"], given["other"])


@lowers("masked_fill")
def masked_fill(input: Lazy, mask: Lazy, value: Operand) -> Lazy:
    # torch refuses a number that the dtype cannot hold.
    in_miniature(Tensor.masked_fill, floating(input), _mask(mask), value)
    result = pointwise("where", mask, value, input)
    result.dtype, result.strides = input.dtype, dense_strides(result.shape)
    return result
