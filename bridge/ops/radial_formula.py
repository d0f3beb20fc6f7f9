"""The radial stack in plain torch, for CPU tensors and for second derivatives."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .operands import compute_type

_LOWEST = {torch.float32: -69.0, torch.float64: -690.0}
_NEAR = 2.0**30


def radial_formula(
    z: Tensor, center: Tensor, alpha: Tensor, beta: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    """Compute ``radial_flow``. ``radial_layer.cuh`` explains the forms used here."""
    real, dim = compute_type(z.dtype), z.shape[-1]
    shapes = [part.unbind(-1) for raw in (alpha, beta) for part in _positive(raw.to(real))]
    layers = list(zip(center.to(real).unbind(-2), *shapes, strict=True))
    x = z.to(real)
    log_det = x.new_zeros(())
    for origin, a, a_raised, gamma, gamma_raised in layers[::-1] if inverse else layers:
        offset = x - origin
        r = _distance(offset)
        if inverse:
            r = _radius_before(r, a, gamma)
        excess, across = _divide(gamma - a, a + r), _divide(r + gamma, a + r)
        x = x + (_divide(a - gamma, r + gamma) if inverse else excess).unsqueeze(-1) * offset
        along = _divide(r + a * across, a + r)
        log_det = log_det + (dim - 1) * _log(excess, across)
        log_det = log_det + _log(_divide(a * excess, a + r), along)
        log_det = log_det + dim * (a_raised * (r < a * _NEAR) - gamma_raised * (r < gamma * _NEAR))
    return x.to(z.dtype), (-log_det if inverse else log_det).to(z.dtype)


def _positive(raw: Tensor) -> tuple[Tensor, Tensor]:
    """``softplus(raw)``, kept from underflow, and the log of the factor by which it was raised."""
    raised = (_LOWEST[raw.dtype] - raw.detach()).clamp(min=0)
    held = torch.where(raised > 0, _LOWEST[raw.dtype] + (raw - raw.detach()).nan_to_num(), raw)
    # torch's softplus turns linear at 20, which float64 would notice.
    return -logsigmoid(-held), raised.nan_to_num()


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """``x / y``, without the ``x / y²`` by which autograd overflows where ``y`` is tiny."""
    unit = torch.where(y < 2.0**-40, y.detach(), 1)
    return (x / unit) / (y / unit)


def _distance(offset: Tensor) -> Tensor:
    """The norm, with derivatives of every order taken as 0 at the center."""
    squared = offset.square().sum(-1)
    at_center = squared == 0
    return torch.where(at_center, 0, torch.where(at_center, 1, squared).sqrt())


def _radius_before(radius: Tensor, alpha: Tensor, gamma: Tensor) -> Tensor:
    at_center = radius == 0
    radius = torch.where(at_center, 1, radius)
    k = gamma - radius
    total = (k * k + 4 * alpha * radius).sqrt() + torch.where(k > 0, k, -k)
    return torch.where(at_center, 0, torch.where(k > 0, 2 * alpha * radius / total, total / 2))


def _log(excess: Tensor, stretch: Tensor) -> Tensor:
    """``log(stretch)`` for ``stretch = 1 + excess``, accurate near 1 and near 0."""
    return torch.where(excess > -0.5, excess.clamp(min=-0.5).log1p(), stretch.log())
