"""Planar flows (Rezende and Mohamed, 2015)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bridge.ops import planar_per_sample
from bridge.ops.operands import broadcast_batches
from bridge.ops.planar import MAX_DIM, planar_op

from .validation import autocast_inputs, check_count, check_tensors


def planar_flow(
    z: Tensor, w: Tensor, u: Tensor, b: Tensor, eps: float = 1e-8, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Apply ``K`` planar layers, or their inverse. With ``s = w·u``, each layer is::

        û  = u + (softplus(s) − 1 − s) w / |w|²      (û = u where w = 0)
        h  = tanh(w·z + b)
        z' = z + h û,    log_det += log(1 + (1 − h²) w·û + eps)

    Args:
        z: ``(..., D)``.
        w, u: ``(K, D)``; or ``(..., K, D)`` for per-sample weights, which broadcast against ``z``.
        b: ``(K,)``, or ``(..., K)``.

    Returns:
        The mapped points ``(..., D)`` and the log-det ``(...)`` of the map that was applied.
    """
    _check_eps(eps)
    options = float(eps), bool(inverse)
    if results := planar_op.replayed((z, w, u, b), options):
        return results
    z, w, u, b = tensors = autocast_inputs(z, w, u, b)
    check_tensors("z", z, {"w": w, "u": u, "b": b})
    shape = w.shape
    shared = len(shape) == 2 and u.shape == shape and b.shape == (shape[0],)
    if not shared and (
        len(shape) < 2 or u.shape[-2:] != shape[-2:] or b.shape[-1:] != shape[-2:-1]
    ):
        raise ValueError(
            "w and u must have shape (..., K, D) and b (..., K), got "
            f"{tuple(shape)}, {tuple(u.shape)} and {tuple(b.shape)}"
        )
    if z.ndim == 0 or z.shape[-1] != shape[-1]:
        raise ValueError(
            f"z must have shape (..., {shape[-1]}), the flow's dim; got {tuple(z.shape)}"
        )
    if not 1 <= shape[-1] <= MAX_DIM or shape[-2] < 1:
        raise ValueError(
            f"w needs at least one layer and a dim from 1 to {MAX_DIM}: {tuple(shape)}"
        )
    if shared:
        return planar_op(tensors, options)
    most = planar_per_sample.MAX_DIM
    check_count("the dim of a planar flow with per-sample weights", shape[-1], most)
    batched = broadcast_batches({"z": (z, 1), "w": (w, 2), "u": (u, 2), "b": (b, 1)})
    y, log_det = planar_per_sample.planar_per_sample_op(batched, options)
    return y, log_det


class PlanarFlow(nn.Module):
    """A trainable stack of ``num_flows`` planar layers on ``dim`` features; see ``planar_flow``.

    The parameters are packed: ``w`` and ``u`` are ``(num_flows, dim)`` and ``b`` is
    ``(num_flows,)``. Checkpoints with per-layer keys (``w.0``, ``u.0``, ``b.0``, ...) load too.
    """

    def __init__(self, dim: int, num_flows: int, eps: float = 1e-8) -> None:
        super().__init__()
        check_count("dim", dim, MAX_DIM)
        check_count("num_flows", num_flows)
        _check_eps(eps)
        self.dim, self.num_flows, self.eps = dim, num_flows, eps
        self.w = nn.Parameter(torch.empty(num_flows, dim))
        self.u = nn.Parameter(torch.empty(num_flows, dim))
        self.b = nn.Parameter(torch.empty(num_flows))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw ``w`` and ``u`` from a standard normal, and zero ``b``."""
        # Layer by layer: a seed then gives the values that a list of per-layer parameters gets.
        for vector in (*self.w, *self.u):
            vector.normal_()
        self.b.zero_()

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``z (..., dim)`` to ``y (..., dim)`` and ``log |det dy/dz| (...)``."""
        return planar_flow(z, self.w, self.u, self.b, self.eps)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``y (..., dim)`` back to ``z (..., dim)`` and ``log |det dz/dy| (...)``."""
        return planar_flow(y, self.w, self.u, self.b, self.eps, inverse=True)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_flows={self.num_flows}, eps={self.eps}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in ("w", "u", "b"):
            layers: list[Tensor] = []
            while (key := f"{prefix}{name}.{len(layers)}") in state_dict:
                layers.append(state_dict.pop(key))
            if layers:  # torch reports a wrong count or dim as a size mismatch.
                packed = torch.stack(layers)
                state_dict[prefix + name] = packed.flatten() if name == "b" else packed
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
