"""The masked MLP of an autoregressive layer."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MaskedLinear(nn.Linear):
    """A linear layer whose weight counts only where ``mask`` is true."""

    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask.shape[1], mask.shape[0])
        self.register_buffer("mask", mask)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, torch.where(self.mask, self.weight, 0), self.bias)


def masked_mlp(places: Tensor, context: int, hidden: Sequence[int], each: int) -> nn.Sequential:
    """MADE (Germain and others, 2015): ``each`` results for each feature, which depend on the
    context and on the features with lower ``places``.

    A unit of degree k sees the first k features. Each layer's degrees are spread evenly.
    """
    lowest = 0 if context else 1
    span = max(len(places) - lowest, 1)
    degrees = [
        torch.cat([places + 1, places.new_zeros(context)]),
        *[lowest + torch.arange(size, device=places.device) * span // size for size in hidden],
        places.repeat_interleave(each),
    ]
    layers: list[nn.Module] = []
    for before, after in pairwise(degrees):
        layers += [MaskedLinear(after[:, None] >= before), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
