"""Dropout: torch draws the mask, as it does in eager mode, and a chain applies it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cupy_kernels.reductions.ir.nodes import dense_strides

from ..errors import UnsupportedError
from .layout import dense_like
from .lazy import Lazy, Role, floating
from .pointwise import pointwise
from .table import Kind, lowers

Drop = Callable[[Tensor], Tensor]

_REASON = "dropout in training draws torch's random numbers"
# These drop whole channels. Some take an input with no batch dim: all but one of this rank.
_BATCHED_RANKS = {"dropout1d": 3, "dropout2d": None, "dropout3d": 5, "feature_dropout": None}


@lowers(
    *("dropout", *_BATCHED_RANKS, "alpha_dropout", "feature_alpha_dropout"),
    kind=Kind.DROPOUT,
    takes_call=True,
    looks_ahead=True,
)
def dropout(
    call: Callable[..., Tensor], input: Lazy, *args: Any, feeds_chain: bool, **kwargs: Any
) -> Lazy:
    settings = dict(zip(("p", "training", "inplace"), args, strict=False)) | kwargs
    p, trains_by_default = settings.get("p", 0.5), "alpha" not in call.__name__
    training = settings.get("training", settings.get("train", trains_by_default))
    if not 0 <= p <= 1:
        raise ValueError(f"the probability {p} is not between 0 and 1")
    if p == 0 or not training:
        return input
    if settings.get("inplace") or call.__name__.endswith("_"):
        raise UnsupportedError(_REASON)

    def drop(x: Tensor) -> Tensor:
        return call(x, *args, **kwargs)

    ends_chain = not _is_stored(floating(input))
    if p < 1 and input.numel:
        if call.__name__ in _BATCHED_RANKS and (feeds_chain or ends_chain):
            is_batched = _BATCHED_RANKS[call.__name__] in (None, input.ndim)
            return pointwise("mul", input, _channel_noise(drop, input, 1 + is_batched))
        # Drawing a mask takes a pass of its own. Backward saves one, if a chain is at either side.
        if call.__name__ == "dropout" and (feeds_chain or (ends_chain and torch.is_grad_enabled())):
            result = pointwise("mul", pointwise("mul", input, 1 / (1 - p)), _mask(drop, input, p))
            result.strides = dense_like(input)
            return result
    result = Lazy(input.shape, input.dtype, input.device, dense_like(input), Role.TORCH, (input,))
    result.call, result.forced, result.reason = drop, True, _REASON
    return result


def _is_stored(x: Lazy) -> bool:
    """Whether torch has it in memory, whole or as a part of some tensor."""
    while x.role is Role.VIEW and x.build:
        x = x.operands[0]
    return x.role in (Role.GIVEN, Role.VIEW, Role.TORCH)


def _drawn(result: Lazy, draw: Callable[..., Tensor]) -> Lazy:
    result.call, result.forced, result.label, result.reason = draw, True, "dropout's mask", _REASON
    return result


def _channel_noise(drop: Drop, x: Lazy, dims: int) -> Lazy:
    shape = (*x.shape[:dims], *[1] * (x.ndim - dims))
    dtype, device = x.dtype, x.device
    noise = Lazy(shape, dtype, device, dense_strides(shape), Role.TORCH)
    return _drawn(noise, lambda: drop(torch.ones(shape, dtype=dtype, device=device)))


def _mask(drop: Drop, x: Lazy, p: float) -> Lazy:
    """A GPU's mask depends on the input's dtype, layout and alignment, but not on its values."""
    shape, strides, dtype, device = x.shape, dense_like(x), x.dtype, x.device

    def draw(*stored: Tensor) -> Tensor:
        like = (
            stored[0] if stored else torch.empty_strided(shape, strides, dtype=dtype, device=device)
        )
        if like.is_cuda:
            return torch.native_dropout(like.detach(), p, True)[1]
        return drop(torch.ones_like(like)).bool()

    operands = (x,) if _is_stored(x) else ()
    return _drawn(Lazy(shape, torch.bool, device, strides, Role.TORCH, operands), draw)
