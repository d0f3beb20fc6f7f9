"""The linear layers of Glow (Kingma and Dhariwal, 2018), on vectors."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.ops.flow_description import Affine, elementwise, lower_upper
from bridge.ops.flow_guard import Guard
from bridge.ops.flow_steps import Layers
from bridge.ops.operands import compute_type

from .described import VectorLayer, entries
from .validation import autocast_inputs, check_tensors


class LULinear(VectorLayer):
    """``y = L U z + bias``, which starts as the identity.

    L has ones on its diagonal, and ``lower`` below it. U has ``exp(log_diagonal)`` on its diagonal,
    and ``upper`` above it. The other entries of ``lower`` and ``upper`` are ignored.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.lower, self.upper = (nn.Parameter(torch.zeros(dim, dim)) for _ in range(2))
        self.log_diagonal, self.bias = (nn.Parameter(torch.zeros(dim)) for _ in range(2))

    def _describe(self, guard: Guard) -> Layers:
        below = np.tri(self.features, k=-1, dtype=bool)
        lower, upper = entries(self, "lower", below), entries(self, "upper", below.T)
        diagonal, bias = entries(self, "log_diagonal"), entries(self, "bias")
        return lower_upper(lower, upper, diagonal, Affine(), bias)

    def _in_torch(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        wide = compute_type(x.dtype)
        log_diagonal, bias = self.log_diagonal.to(wide), self.bias.to(wide)
        lower = self.lower.to(wide).tril(-1) + torch.ones_like(bias).diag()
        upper = self.upper.to(wide).triu(1) + log_diagonal.exp().diag()
        y = x.to(wide).reshape(-1, self.features)
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            if inverse:
                y = torch.linalg.solve_triangular(lower.T, y - bias, upper=True, left=False)
                y = torch.linalg.solve_triangular(upper.T, y, upper=False, left=False)
            else:
                y = F.linear(F.linear(y, upper), lower, bias)
        return y.reshape(x.shape).to(x.dtype), _for_each_event(log_diagonal, x, inverse)


class ActNorm(VectorLayer):
    """``y = z exp(log_scale) + shift``, set from the first batch that it sees in training mode.

    That batch, in whichever direction it comes, leaves with mean 0 and variance 1 in each feature.
    A single event sets nothing. The buffer ``initialized`` saves that it has happened.
    """

    initialized: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.shift, self.log_scale = (nn.Parameter(torch.zeros(dim)) for _ in range(2))
        self.register_buffer("initialized", torch.tensor(False))
        # The host's copy, since reading the buffer would wait for the GPU. It changes in place:
        # a new attribute would have the flow described again.
        self._is_set = [False]

    @property
    def awaits_batch(self) -> bool:
        return self.training and not self._is_set[0]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Become the identity, and take the next batch as the first."""
        for tensor in (self.shift, self.log_scale, self.initialized):
            tensor.zero_()
        self._is_set[0] = False

    def _describe(self, guard: Guard) -> Layers:
        return [elementwise(Affine(), entries(self, "shift"), entries(self, "log_scale"))]

    def _in_torch(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        wide = compute_type(x.dtype)
        shift, log_scale = self.shift.to(wide), self.log_scale.to(wide)
        y = (x - shift) / log_scale.exp() if inverse else x * log_scale.exp() + shift
        return y.to(x.dtype), _for_each_event(log_scale, x, inverse)

    @torch.no_grad()
    def _initialize(self, x: Tensor, inverse: bool) -> None:
        check_tensors("the input", autocast_inputs(x)[0], dict(self.named_parameters()))
        if x.numel() <= self.features:
            return
        rows = x.to(compute_type(x.dtype)).reshape(-1, self.features)
        deviation, mean = torch.std_mean(rows, dim=0, correction=0)
        deviation = torch.where(deviation == 0, 1, deviation)
        shift, scale = (mean, deviation) if inverse else (-mean / deviation, 1 / deviation)
        # The buffer has the last word, so that this is right when a compiler repeats it.
        self.shift.copy_(torch.where(self.initialized, self.shift, shift))
        self.log_scale.copy_(torch.where(self.initialized, self.log_scale, scale.log()))
        self.initialized.fill_(True)
        # `functional_call` and export lend other tensors, and leave the layer's own as they were.
        self._is_set[0] = type(self.shift) is nn.Parameter

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        self._is_set[0] = not self.initialized.is_meta and bool(self.initialized)


def _for_each_event(log_scales: Tensor, x: Tensor, inverse: bool) -> Tensor:
    total = -log_scales.sum() if inverse else log_scales.sum()
    return total.to(x.dtype).expand(x.shape[:-1]).clone()
