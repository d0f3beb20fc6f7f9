"""A planar flow as one writes it in plain torch: the demo's and the benchmark's peer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

import bridge
import cupy_models as models


def plain_planar(
    z: Tensor, w: Iterable[Tensor], u: Iterable[Tensor], b: Iterable[Tensor], eps: float = 1e-8
) -> tuple[Tensor, Tensor]:
    """Apply Rezende and Mohamed's formula layer by layer, sharing no rearrangement with ours."""
    log_det = z.new_zeros(z.shape[:-1])
    for w_k, u_k, b_k in zip(w, u, b, strict=True):
        s = (w_k * u_k).sum()
        u_hat = u_k + (nn.functional.softplus(s, threshold=40) - 1 - s) * w_k / (w_k * w_k).sum()
        h = torch.tanh((z * w_k).sum(-1) + b_k)
        z = z + h[..., None] * u_hat
        log_det = log_det + torch.log((1 + (1 - h * h) * (w_k * u_hat).sum()).abs() + eps)
    return z, log_det


class PlainPlanarFlow(nn.Module):
    """``plain_planar`` with one parameter for each layer's ``w``, ``u`` and ``b``."""

    def __init__(self, dim: int, layers: int) -> None:
        super().__init__()
        self.w = nn.ParameterList(torch.randn(dim) for _ in range(layers))
        self.u = nn.ParameterList(torch.randn(dim) for _ in range(layers))
        self.b = nn.ParameterList(torch.zeros(1) for _ in range(layers))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return plain_planar(z, self.w, self.u, self.b)


def check_planar(dim: int, layers: int, rows: int, device: str, grad: bool) -> Any:
    """Apply the accuracy rule to ``planar_flow`` with standard-normal weights.

    Such a stack magnifies rounding so much that one seed says little; this takes the median of 16.
    """

    def case(seed: int) -> tuple[Any, ...]:
        shapes = (rows, dim), (layers, dim), (layers, dim), (layers,)
        tensors = [torch.randn(shape, device=device) for shape in shapes]
        return models.functional.planar_flow, plain_planar, *tensors

    return bridge.check_median(case, seeds=16, grad=grad)
