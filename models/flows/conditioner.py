"""The default conditioners of coupling layers, and how a conditioner is called."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def default_conditioner(sizes: Sequence[int], pixel_dims: int) -> nn.Sequential:
    """Return linear layers, or 3-wide convolutions for images, with a ReLU between each two."""
    if pixel_dims and pixel_dims not in _CONVOLUTIONS:
        raise ValueError(f"there is no default conditioner for {pixel_dims} pixel axes")
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes):
        if pixel_dims:
            layers += [_CONVOLUTIONS[pixel_dims](before, after, 3, padding=1), nn.ReLU()]
        else:
            layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def condition(conditioner: nn.Module, kept: Tensor, context: Tensor | None, dims: int) -> Tensor:
    """Call ``conditioner`` on the kept features, which are the first of ``dims`` trailing axes.

    A module that can take only one argument gets the context as further features.
    """
    if type(conditioner).forward not in (nn.Sequential.forward, nn.Linear.forward):
        return conditioner(kept) if context is None else conditioner(kept, context)
    if context is not None:
        kept = join_context(kept, context, dims)
    if dims == 1 or kept.dim() == dims + 1:
        return conditioner(kept)
    # Convolutions take exactly one batch axis.
    batch = kept.shape[:-dims]
    parameters: Tensor = conditioner(kept.reshape(batch.numel(), *kept.shape[-dims:]))
    return parameters.reshape(*batch, *parameters.shape[1:])


def join_context(kept: Tensor, context: Tensor, dims: int) -> Tensor:
    """Append a ``(..., C)`` context to the features, at every pixel."""
    batch, (features, *pixels) = kept.shape[:-dims], kept.shape[-dims:]
    if context.shape[:-1] != batch:
        try:
            batch = torch.broadcast_shapes(batch, context.shape[:-1])
        except RuntimeError:
            raise ValueError(
                f"a context of shape {tuple(context.shape)} does not broadcast with a batch of "
                f"shape {tuple(batch)}"
            ) from None
        kept, context = kept.expand(*batch, features, *pixels), context.expand(*batch, -1)
    if pixels:
        context = context[(..., *[None] * len(pixels))].expand(*context.shape, *pixels)
    return torch.cat([kept, context], dim=-dims)
