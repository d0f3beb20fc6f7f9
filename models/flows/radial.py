"""Stacks of radial flows (Rezende and Mohamed, 2015)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bridge.autograd import FusedOp
from bridge.launch import DTYPE_NAME, device_of, run
from cupy_kernels.flows import radial as plans
from cupy_kernels.flows.partials import sum_plan
from cupy_kernels.flows.row_group import MAX_DIM

from .operands import broadcast_batches, dense, empty_like, per_sample_vectors
from .radial_formula import radial_formula
from .validation import autocast_inputs, check_count, check_tensors, compute_type


class RadialFlow(nn.Module):
    """``num_flows`` radial layers on samples of shape ``(..., dim)``: see ``radial_flow``.

    The parameters are ``center`` of shape ``(num_flows, dim)``, and the unconstrained ``alpha``
    and ``beta`` of shape ``(num_flows,)``. The stack starts near the identity.
    """

    def __init__(self, dim: int, num_flows: int) -> None:
        super().__init__()
        check_count("dim", dim, MAX_DIM)
        check_count("num_flows", num_flows, plans.MAX_LAYERS)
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
    y, log_det = _OP(tensors, (bool(inverse),))
    return y, log_det


def _check_shapes(z: Tensor, center: Tensor, alpha: Tensor, beta: Tensor) -> None:
    if center.ndim < 2:
        raise ValueError(f"center must have shape (..., layers, dim), got {tuple(center.shape)}")
    layers, dim = center.shape[-2:]
    check_count("dim", dim, MAX_DIM)
    check_count("the number of layers", layers, plans.MAX_LAYERS)
    for name, tensor, size in (("z", z, dim), ("alpha", alpha, layers), ("beta", beta, layers)):
        if tensor.ndim == 0 or tensor.shape[-1] != size:
            raise ValueError(f"{name} must have shape (..., {size}), got {tuple(tensor.shape)}")


def _allocate(tensors: Sequence[Tensor], options: tuple[bool], save: bool) -> list[Tensor]:
    z, center, _, _ = tensors
    outputs = [empty_like(z), z.new_empty(size=z.shape[:-1])]
    if save and (count := plans.checkpoint_count(z.shape[-1], center.shape[-2])):
        outputs.append(z.new_empty(size=(count, *z.shape), dtype=compute_type(z.dtype)))
    return outputs


def _describe(tensors: Sequence[Tensor], inverse: bool) -> tuple[plans.Radial, Sequence[Tensor]]:
    """Return which kernel the tensors need, and the weights as it takes them."""
    z, center, alpha, beta = tensors
    *batch, layers, dim = center.shape
    dtypes = DTYPE_NAME[z.dtype], DTYPE_NAME[center.dtype]
    if batch:
        center, aligned = per_sample_vectors(center, dtypes[0])
    else:
        center, alpha, beta, aligned = dense(center), alpha.contiguous(), beta.contiguous(), True
    return plans.Radial(dim, layers, *dtypes, inverse, len(batch), aligned), (center, alpha, beta)


def _forward(tensors: Sequence[Tensor], options: tuple[bool], outputs: Sequence[Tensor]) -> None:
    z = tensors[0]
    y, log_det, *kept = outputs
    stack, weights = _describe(tensors, *options)
    rows = log_det.numel()
    plan = plans.forward_plan(stack, rows, device_of(z))
    run(plan, dense(z), *weights, y, log_det, kept[0] if kept else None, rows)


def _backward(
    tensors: Sequence[Tensor],
    options: tuple[bool],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    z, center, _, _ = tensors
    stack, weights = _describe(tensors, *options)
    rows, grad_z = grads[1].numel(), empty_like(z)
    plan, count = plans.backward_plan(stack, rows, device_of(z))
    checkpoints = kept[0] if kept else None
    arguments = (dense(z), *weights, checkpoints, dense(grads[0]), grads[1].contiguous(), grad_z)
    if stack.batch_axes:
        results = [empty_like(weight) for weight in tensors[1:]]
        run(plan, *arguments, *results, rows)
        return [grad_z, *results]

    sizes = [center.numel(), stack.layers, stack.layers]
    columns = sum(sizes)
    partials = z.new_empty(size=(count, columns), dtype=compute_type(z.dtype))
    run(plan, *arguments, partials, None, None, rows)
    if not any(needs[1:]):
        return [grad_z, None, None, None]
    total = center.new_empty(columns)
    run(sum_plan(columns, stack.weight_dtype), partials, total, count, columns)
    grad_center, grad_alpha, grad_beta = total.split_with_sizes(sizes)
    return [grad_z, grad_center.view(center.shape), grad_alpha, grad_beta]


_OP = FusedOp(
    "radial", formula=radial_formula, allocate=_allocate, forward=_forward, backward=_backward
)
