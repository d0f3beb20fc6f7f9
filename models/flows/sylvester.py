"""Stacks of triangular and Householder Sylvester flows (van den Berg and others, 2018)."""

import torch
from torch import Tensor, nn

from bridge.ops.sylvester import MAX_DIM, sylvester_op

from .validation import autocast_inputs, check_count, check_tensors


class SylvesterFlow(nn.Module):
    """``num_flows`` Sylvester layers on samples of shape ``(..., dim)``: see ``sylvester_flow``.

    With ``reflections=0`` the stack is triangular and ``v`` is None. Otherwise each layer's Q is
    a product of that many learned Householder reflections.
    """

    def __init__(self, dim: int, num_flows: int, reflections: int = 0) -> None:
        super().__init__()
        check_count("dim", dim, MAX_DIM)
        check_count("num_flows", num_flows)
        if reflections != 0:
            check_count("reflections, unless 0,", reflections)
        self.dim, self.num_flows, self.reflections = dim, num_flows, reflections
        # R2 gives the units inputs of about unit size, and a small R1 starts near the identity.
        self.r1 = nn.Parameter(torch.randn(num_flows, dim, dim).triu() * 0.1 * dim**-0.5)
        self.r2 = nn.Parameter(torch.randn(num_flows, dim, dim).triu() * dim**-0.5)
        self.b = nn.Parameter(torch.zeros(num_flows, dim))
        self.v = nn.Parameter(torch.randn(num_flows, reflections, dim)) if reflections else None

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed samples, and the log-determinant of shape ``(...)``."""
        return sylvester_flow(z, self.r1, self.r2, self.b, self.v)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Undo ``forward``, and return the log-determinant of the inverse."""
        return sylvester_flow(y, self.r1, self.r2, self.b, self.v, inverse=True)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_flows={self.num_flows}, reflections={self.reflections}"


def sylvester_flow(
    z: Tensor, r1: Tensor, r2: Tensor, b: Tensor, v: Tensor | None = None, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Apply K Sylvester layers, or their inverse, and return the result and its log-determinant.

    A layer is ``z + Q R1 tanh(R2 Q^T z + b)``. R1 and R2 are the upper triangles of ``r1`` and
    ``r2``, with tanh applied to the diagonal so that the layer is invertible. Q is the product
    ``H_0 H_1 ...`` of the reflections with normals ``v``. Without ``v``, it is the identity in even
    layers and reverses the features in odd ones.

    Shapes: ``z`` is ``(..., D)``, ``r1`` and ``r2`` are ``(K, D, D)``, ``b`` is ``(K, D)``, and
    ``v`` is ``(K, H, D)``.
    """
    tensors = autocast_inputs(z, r1, r2, b) if v is None else autocast_inputs(z, r1, r2, b, v)
    check_tensors("z", tensors[0], dict(zip(("r1", "r2", "b", "v"), tensors[1:], strict=False)))
    _check_shapes(z, r1, r2, b, v)
    y, log_det = sylvester_op(tensors, (bool(inverse),))
    return y, log_det


def _check_shapes(z: Tensor, r1: Tensor, r2: Tensor, b: Tensor, v: Tensor | None) -> None:
    if b.ndim != 2:
        raise ValueError(f"b must have shape (layers, dim), got {tuple(b.shape)}")
    layers, dim = b.shape
    check_count("dim", dim, MAX_DIM)
    check_count("the number of layers", layers)
    if z.ndim == 0 or z.shape[-1] != dim:
        raise ValueError(f"z must have shape (..., {dim}), got {tuple(z.shape)}")
    for name, r in (("r1", r1), ("r2", r2)):
        if r.shape != (layers, dim, dim):
            raise ValueError(f"{name} must have shape {(layers, dim, dim)}, got {tuple(r.shape)}")
    if v is not None:
        if v.ndim != 3 or v.shape[::2] != (layers, dim):
            raise ValueError(
                f"v must have shape ({layers}, reflections, {dim}), got {tuple(v.shape)}"
            )
        check_count("the number of reflections", v.shape[1])
