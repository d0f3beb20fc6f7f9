"""The radial stack in plain torch, for CPU tensors and for second derivatives."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .operands import compute_type


def radial_formula(
    z: Tensor, center: Tensor, alpha: Tensor, beta: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    """Compute ``radial_flow``. ``radial_layer.cuh`` explains the forms used here."""
    real, dim = compute_type(z.dtype), z.shape[-1]
    # torch's softplus turns linear at 20, which float64 would notice.
    alphas, gammas = [(-logsigmoid(-raw.to(real))).unbind(-1) for raw in (alpha, beta)]
    layers = list(zip(center.to(real).unbind(-2), alphas, gammas, strict=True))
    x = z.to(real)
    log_det = x.new_zeros(())
    for origin, a, gamma in layers[::-1] if inverse else layers:
        offset = x - origin
        r = _distance(offset)
        if inverse:
            r = _radius_before(r, a, gamma)
        pull = (a - gamma) / (r + gamma) if inverse else (gamma - a) / (a + r)
        x = x + pull.unsqueeze(-1) * offset
        excess, across = (gamma - a) / (a + r), (r + gamma) / (a + r)
        along = (r + a * across) / (a + r)
        log_det = log_det + (dim - 1) * _log(excess, across) + _log(a * excess / (a + r), along)
    return x.to(z.dtype), (-log_det if inverse else log_det).to(z.dtype)


def _distance(offset: Tensor) -> Tensor:
    """The norm, with derivatives of every order taken as 0 at the center."""
    squared = offset.square().sum(-1)
    at_center = squared == 0
    return torch.where(at_center, 0, torch.where(at_center, 1, squared).sqrt())


def _radius_before(radius: Tensor, alpha: Tensor, gamma: Tensor) -> Tensor:
    k = gamma - radius
    total = (k * k + 4 * alpha * radius).sqrt() + torch.where(k > 0, k, -k)
    return torch.where(k > 0, 2 * alpha * radius / total, total / 2)


def _log(excess: Tensor, stretch: Tensor) -> Tensor:
    """``log(stretch)`` for ``stretch = 1 + excess``, accurate near 1 and near 0."""
    return torch.where(excess > -0.5, excess.clamp(min=-0.5).log1p(), stretch.log())
