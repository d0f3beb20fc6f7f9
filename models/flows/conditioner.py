"""The default conditioners of coupling layers, and how a conditioner is called."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .context import accepts, common_batch, spread, unwrap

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


def joins_context(conditioner: nn.Module) -> bool:
    """Tell whether ``conditioner`` takes one argument only, and so a context as more features."""
    return _is_stock(conditioner) or not accepts(conditioner, 2)


def condition(
    conditioner: nn.Module, kept: Tensor, context: Tensor | None, dims: int, sized: bool
) -> Tensor:
    """Call ``conditioner`` on the kept features, which are the first of ``dims`` trailing axes.

    ``sized`` says that the layer was told the size of a context, so that it is a vector.
    """
    if not _is_stock(conditioner):
        if context is None:
            return conditioner(kept)
        if accepts(conditioner, 2):
            return conditioner(*_side_by_side(kept, context, dims, sized))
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
        batch = joint_batch(batch, context)
        kept, context = kept.expand(*batch, features, *pixels), context.expand(*batch, -1)
    if pixels:
        context = context[(..., *[None] * len(pixels))].expand(*context.shape, *pixels)
    return torch.cat([kept, context], dim=-dims)


def joint_batch(batch: torch.Size, context: Tensor) -> torch.Size:
    """Return the batch that events and a ``(..., C)`` context broadcast to."""
    try:
        return torch.broadcast_shapes(batch, context.shape[:-1])
    except RuntimeError:
        raise ValueError(
            f"a context of shape {tuple(context.shape)} does not broadcast with a batch of "
            f"shape {tuple(batch)}"
        ) from None


def _is_stock(conditioner: nn.Module) -> bool:
    forward = getattr(type(unwrap(conditioner)), "forward", None)  # A scripted class has none.
    return forward in (nn.Sequential.forward, nn.Linear.forward)


def _side_by_side(kept: Tensor, context: Tensor, dims: int, sized: bool) -> tuple[Tensor, Tensor]:
    """Expand both to one batch. A context of another layout is left to the conditioner."""
    batch = kept.shape[:-dims]
    common = common_batch(batch, context, 1)
    if common is None:
        return kept, context
    own = context.shape[:-1]
    # A number for each event, a vector for each set of events, or an image beside an image.
    leads = context.shape == batch or (own and own == batch[: len(own)])
    if not sized and (leads or (dims > 1 and len(own) > len(batch))):
        return kept, context
    return spread(kept, common, dims), spread(context, common, 1)
