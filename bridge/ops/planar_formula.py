"""The planar stack in plain torch: for CPU tensors and for higher derivatives."""

import torch
from torch import Tensor

from .operands import compute_type

_NEWTON_STEPS = 24


def planar_formula(
    z: Tensor, w: Tensor, u: Tensor, b: Tensor, eps: float, inverse: bool
) -> tuple[Tensor, Tensor]:
    """Apply the stack to ``z (..., D)``. ``w, u (..., K, D)`` and ``b (..., K)`` broadcast."""
    dtype = z.dtype
    z, w, u, b = (tensor.to(compute_type(dtype)) for tensor in (z, w, u, b))
    s, n = (w * u).sum(-1), (w * w).sum(-1)
    translates = n == 0
    shift = torch.where(translates, 0, (_softplus(-s) - 1) / torch.where(translates, 1, n))
    u_hat = u + shift[..., None] * w
    slope = torch.where(translates, 1, _softplus(s))

    layers = list(zip(w.unbind(-2), u_hat.unbind(-2), b.unbind(-1), slope.unbind(-1), strict=True))
    log_det = z.new_zeros(())
    for k in reversed(range(len(layers))) if inverse else range(len(layers)):
        w_k, u_hat_k, b_k, slope_k = layers[k]
        a = (z * w_k).sum(-1) + b_k
        h = -torch.tanh(solve(a, slope_k)) if inverse else torch.tanh(a)
        z = z + h[..., None] * u_hat_k
        layer_log_det = torch.log(_determinant(h, slope_k) + eps)
        log_det = log_det + torch.where(translates[..., k], 0, layer_log_det)
    return z.to(dtype), (-log_det if inverse else log_det).to(dtype)


def _softplus(x: Tensor) -> Tensor:
    # The default threshold, 20, would show in float64.
    return torch.nn.functional.softplus(x, threshold=40)


def _determinant(h: Tensor, slope: Tensor) -> Tensor:
    return h * h + (1 - h * h) * slope


def solve(t: Tensor, slope: Tensor) -> Tensor:
    """Return the ``a`` with ``a + (slope - 1) tanh(a) = t``, as ``ck::planar::solve`` does."""
    target, fixed = t.detach().abs(), slope.detach().clamp_min(torch.finfo(t.dtype).tiny)
    linear, saturated = target / fixed, target - (fixed - 1)
    a = torch.where(fixed > 1, torch.maximum(linear, saturated), torch.minimum(linear, saturated))
    cubic = (fixed < 0.25) & (target < 0.23)
    a = torch.where(cubic, torch.minimum(a, (4.2 * target) ** (1 / 3)), a)
    low, high = torch.minimum(a, target), torch.maximum(a, target)
    for _ in range(_NEWTON_STEPS):
        a = torch.clamp(a + _newton_step(a, target, fixed), low, high)
    root = torch.where(target.isfinite(), a.copysign(t.detach()), t.detach())
    # At the root, two more steps carry its first three derivatives. They must not move it.
    finite = root.isfinite()
    a, t = torch.where(finite, root, 0), torch.where(finite, t, 0)
    for _ in range(2):
        step = _newton_step(a, t, slope)
        a = a + (step - step.detach())
    return torch.where(finite, a, root)


def _newton_step(a: Tensor, t: Tensor, slope: Tensor) -> Tensor:
    h = torch.tanh(a)
    return (t - (a - h) - slope * h) / _determinant(h, slope).clamp_min(torch.finfo(a.dtype).tiny)
