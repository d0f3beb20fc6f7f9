"""Operations that stay in torch but whose results we can foresee.

Planning goes on past them, so the tensors that skip around them stay in channels_last.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.reductions.ir.nodes import dense_strides

from ..errors import UnsupportedError
from .layout import autocast_dtype, dense_like
from .lazy import Lazy, Role, floating
from .table import Kind, lowers

Call = Callable[..., Tensor]
_NO_KERNEL = "it has no kernel"


@lowers(
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"),
    *("alpha_dropout", "feature_alpha_dropout"),
    kind=Kind.DROPOUT,
    takes_call=True,
)
def dropout(call: Call, input: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    """Its operand has eager's layout, so that one seed drops the same elements."""
    settings = dict(zip(("p", "training", "inplace"), args, strict=False)) | kwargs
    p, training = settings.get("p", 0.5), settings.get("training", settings.get("train", True))
    if not 0 <= p <= 1:
        raise ValueError(f"the probability {p} is not between 0 and 1")
    if p == 0 or not training:
        return input
    if settings.get("inplace") or call.__name__.endswith("_"):
        raise UnsupportedError("dropout in training draws torch's random numbers")
    result = Lazy(input.shape, input.dtype, input.device, dense_like(floating(input)), Role.TORCH)
    result.operands, result.call = (input,), lambda x: call(x, *args, **kwargs)
    result.forced, result.reason = True, "dropout in training draws torch's random numbers"
    return result


@lowers("linear", kind=Kind.TORCH)
def linear(input: Lazy, weight: Lazy, bias: Lazy | None = None) -> Lazy:
    operands = tuple(floating(x) for x in (input, weight, bias) if x is not None)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise UnsupportedError(_NO_KERNEL)
    shape = (*input.shape[:-1], weight.shape[0])
    dtype = (input.dtype != torch.float64 and autocast_dtype(input.device)) or input.dtype
    result = Lazy(shape, dtype, input.device, dense_strides(shape), Role.TORCH, operands)
    result.call, result.reason = F.linear, _NO_KERNEL
    return result
