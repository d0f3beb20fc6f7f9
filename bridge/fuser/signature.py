"""What a plan may assume about a value, as a key."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from bridge import tensors
from bridge.tensors import PLAIN

from .dynamo import TRACED_TENSORS

# torch.compile runs a plan on the traced kinds.
_PLAIN_OR_TRACED = PLAIN | TRACED_TENSORS
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout)
_STRIDED = torch.strided


def is_plain(value: Any) -> bool:
    """Whether `value` is an ordinary dense tensor."""
    return type(value) in _PLAIN_OR_TRACED and value.layout is _STRIDED and not value.is_nested


def is_constant(value: Any) -> bool:
    """Whether `value` is a number or the like, or a tuple or list of them."""
    if isinstance(value, (tuple, list)):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the strides, with any symbolic size fixed at its present value."""
    return tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))


def signature(value: Any) -> Hashable:
    """All that a plan knows of `value`."""
    if type(value) in PLAIN and value.layout is _STRIDED and not value.is_nested:
        return tensors.signature(value)
    if is_plain(value):
        return *geometry(value), value.dtype, value.device, 0
    return repr(value) if is_constant(value) else None
