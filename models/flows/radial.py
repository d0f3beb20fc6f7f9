"""Stacks of radial flows (Rezende and Mohamed, 2015)."""

import torch
from torch import Tensor, nn

from bridge.ops.operands import broadcast_batches
from bridge.ops.radial import MAX_DIM, MAX_LAYERS, radial_op

from .validation import autocast_inputs, check_count, check_tensors


class RadialFlow(nn.Module):
    """``num_flows`` radial layers on samples of shape ``(..., dim)``: see ``radial_flow``.

    The parameters are ``center`` of shape ``(num_flows, dim)``, and the unconstrained ``alpha``
    and ``beta`` of shape ``(num_flows,)``. The stack starts near the identity.
    """

    def __init__(self, dim: int, num_flows: int) -> None:
        super().__init__()
        check_count("dim", dim, MAX_DIM)
        check_count("num_flows", num_flows, MAX_LAYERS)
        self.dim, self.num_flows = dim, num_flows
        self.center = nn.Parameter(torch.randn(num_flows, dim))
        self.alpha = nn.Parameter(torch.empty(num_flows).uniform_(-1 / dim, 1 / dim))
        self.beta = nn.Parameter(torch.empty(num_flows).uniform_(-1 / dim, 1 / dim))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed samples, and the log-determinant of shape ``(...)``."""
        return radial_flow(z, self.center, self.alpha, self.beta)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Undo ``forward``, and return the log-determinant of the inverse."""
        return radial_flow(y, self.center, self.alpha, self.beta, inverse=True)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_flows={self.num_flows}"


def radial_flow(
    z: Tensor, center: Tensor, alpha: Tensor, beta: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Apply K radial layers, or their inverse, and return the result and its log-determinant.

    With ``a = softplus(alpha)`` and ``b = softplus(beta) - a``, a layer is::

        z + b (z - center) / (a + |z - center|)

    Shapes: ``z`` is ``(..., D)``, ``center`` is ``(..., K, D)``, and ``alpha`` and ``beta`` are
    ``(..., K)``. Batch axes broadcast, so weights that have them belong to single samples.
    """
    z, center, alpha, beta = autocast_inputs(z, center, alpha, beta)
    check_tensors("z", z, {"center": center, "alpha": alpha, "beta": beta})
    _check_shapes(z, center, alpha, beta)
    tensors = [z, center, alpha, beta]
    if center.ndim > 2 or alpha.ndim > 1 or beta.ndim > 1:
        tensors = broadcast_batches(
            {"z": (z, 1), "center": (center, 2), "alpha": (alpha, 1), "beta": (beta, 1)}
        )
    y, log_det = radial_op(tensors, (bool(inverse),))
    return y, log_det


def _check_shapes(z: Tensor, center: Tensor, alpha: Tensor, beta: Tensor) -> None:
    if center.ndim < 2:
        raise ValueError(f"center must have shape (..., layers, dim), got {tuple(center.shape)}")
    layers, dim = center.shape[-2:]
    check_count("dim", dim, MAX_DIM)
    check_count("the number of layers", layers, MAX_LAYERS)
    for name, tensor, size in (("z", z, dim), ("alpha", alpha, layers), ("beta", beta, layers)):
        if tensor.ndim == 0 or tensor.shape[-1] != size:
            raise ValueError(f"{name} must have shape (..., {size}), got {tuple(tensor.shape)}")
