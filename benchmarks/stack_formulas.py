"""The stacks as their papers write them, in the form that suits torch.compile best.

Work on the weights is done for all layers at once, and ``unbind`` splits them, whose backward is
one ``stack`` where indexing would zero and add a full-size gradient for each layer.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def radial(z: Tensor, center: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The peer of ``radial_flow``."""
    alpha = softplus(alpha)
    beta = softplus(beta) - alpha
    log_det = z.new_zeros(())
    for origin, a, b in zip(center.unbind(-2), alpha.unbind(-1), beta.unbind(-1), strict=True):
        offset = z - origin
        h = 1 / (a + offset.norm(dim=-1))
        z = torch.addcmul(z, (b * h).unsqueeze(-1), offset)
        log_det = log_det + (z.shape[-1] - 1) * torch.log1p(b * h) + torch.log1p(a * b * h * h)
    return z, log_det


def planar(z: Tensor, w: Tensor, u: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The peer of ``planar_flow``. With weights that all rows share, BLAS takes the rows."""
    s = (w * u).sum(-1)
    m = softplus(s) - 1
    u_hat = u + ((m - s) / (w * w).sum(-1)).unsqueeze(-1) * w
    log_det = z.new_zeros(())
    layers = zip(w.unbind(-2), u_hat.unbind(-2), b.unbind(-1), m.unbind(-1), strict=True)
    for normal, direction, bias, gain in layers:
        if normal.ndim == 1:
            h = torch.tanh(torch.addmv(bias, z, normal))
            z = torch.addr(z, h, direction)
        else:
            h = torch.tanh((normal * z).sum(-1) + bias)
            z = torch.addcmul(z, h.unsqueeze(-1), direction)
        log_det = log_det + torch.log((1 + (1 - h * h) * gain).abs() + 1e-8)
    return z, log_det


def sylvester(
    z: Tensor, r1: Tensor, r2: Tensor, b: Tensor, v: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The peer of ``sylvester_flow``. Q is folded into the weights: two products a layer."""
    d1, d2 = r1.diagonal(dim1=1, dim2=2).tanh(), r2.diagonal(dim1=1, dim2=2).tanh()
    # The rows of R2 Q^T above those of (Q R1)^T.
    rows = torch.cat([r2.triu(1) + d2.diag_embed(), r1.triu(1).mT + d1.diag_embed()], dim=1)
    if v is None:
        odd = torch.arange(len(b), device=b.device) % 2 == 1
        rows = torch.where(odd[:, None, None], rows.flip(-1), rows)
    else:
        for normal in (v / v.norm(dim=-1, keepdim=True)).split(1, dim=1)[::-1]:
            rows = rows - 2 * (rows * normal).sum(-1, keepdim=True) * normal
    ws, us = rows.chunk(2, dim=1)
    log_det = z.new_zeros(())
    for w, u, bias, gain in zip(
        ws.unbind(), us.unbind(), b.unbind(), (d1 * d2).unbind(), strict=True
    ):
        h = torch.tanh(torch.addmm(bias, z, w.T))
        z = torch.addmm(z, h, u)
        log_det = log_det + torch.log((1 + (1 - h * h) * gain).abs()).sum(-1)
    return z, log_det
