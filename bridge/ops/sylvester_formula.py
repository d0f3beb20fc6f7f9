"""The Sylvester stack in plain torch, for CPU tensors and for second derivatives."""

import torch
from torch import Tensor

from .operands import compute_type
from .planar_formula import solve


def sylvester_formula(
    z: Tensor, r1: Tensor, r2: Tensor, b: Tensor, v: Tensor | None = None, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Compute ``sylvester_flow`` in the dense form of ``sylvester_folded.cuh``."""
    real = compute_type(z.dtype)
    x, r1, r2, b = z.to(real), r1.to(real), r2.to(real), b.to(real)
    p, q = 2 * r1.diagonal(dim1=1, dim2=2), 2 * r2.diagonal(dim1=1, dim2=2)
    slopes = 2 * (p.sigmoid() * q.sigmoid() + (-p).sigmoid() * (-q).sigmoid())
    r1, r2 = _triangle(r1), _triangle(r2)
    ws, us = _rotate(r2, v), _rotate(r1.mT, v)

    log_det = x.new_zeros(())
    for k in reversed(range(len(b))) if inverse else range(len(b)):
        target = x @ ws[k].mT + b[k]
        h = _substitute_back(target, r2[k] @ r1[k], slopes[k]) if inverse else target.tanh()
        x = x - h @ us[k] if inverse else x + h @ us[k]
        log_det = log_det + (h * h + (1 - h * h) * slopes[k]).log().sum(-1)
    return x.to(z.dtype), (-log_det if inverse else log_det).to(z.dtype)


def _triangle(raw: Tensor) -> Tensor:
    return raw.triu(1) + raw.diagonal(dim1=1, dim2=2).tanh().diag_embed()


def _rotate(rows: Tensor, v: Tensor | None) -> Tensor:
    """Apply each layer's Q to its ``rows``, of shape ``(K, D, D)``."""
    if v is None:
        odd = torch.arange(len(rows), device=rows.device) % 2 == 1
        return torch.where(odd[:, None, None], rows.flip(-1), rows)
    for normal in v.to(rows.dtype).split(1, dim=1)[::-1]:
        squared = normal.square().sum(-1, keepdim=True)
        rows = rows - 2 / torch.where(squared == 0, 1, squared) * (rows @ normal.mT) * normal
    return rows


def _substitute_back(target: Tensor, coupling: Tensor, slope: Tensor) -> Tensor:
    """Return ``tanh(a)`` where ``a + coupling @ tanh(a) = target``, last unit first."""
    units = []
    for i in reversed(range(len(slope))):
        h = solve(target[..., i], slope[i]).tanh()
        target = target[..., :i] - h.unsqueeze(-1) * coupling[:i, i]
        units.append(h)
    return torch.stack(units[::-1], dim=-1)
