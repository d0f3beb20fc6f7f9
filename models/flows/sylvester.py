"""Stacks of triangular and Householder Sylvester flows (van den Berg and others, 2018)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bridge.autograd import FusedOp
from bridge.launch import DTYPE_NAME, device_of, run
from cupy_kernels.flows import sylvester as plans
from cupy_kernels.flows.partials import sum_plan

from .operands import dense, empty_like
from .sylvester_formula import sylvester_formula
from .validation import autocast_inputs, check_count, check_tensors, compute_type


class SylvesterFlow(nn.Module):
    """``num_flows`` Sylvester layers on samples of shape ``(..., dim)``: see ``sylvester_flow``.

    With ``reflections=0`` the stack is triangular and ``v`` is None. Otherwise each layer's Q is
    a product of that many learned Householder reflections.
    """

    def __init__(self, dim: int, num_flows: int, reflections: int = 0) -> None:
        super().__init__()
        check_count("dim", dim, plans.MAX_DIM)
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
    y, log_det = _OP(tensors, (bool(inverse),))
    return y, log_det


def _check_shapes(z: Tensor, r1: Tensor, r2: Tensor, b: Tensor, v: Tensor | None) -> None:
    if b.ndim != 2:
        raise ValueError(f"b must have shape (layers, dim), got {tuple(b.shape)}")
    layers, dim = b.shape
    check_count("dim", dim, plans.MAX_DIM)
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


def _formula(*arguments: Any) -> tuple[Tensor, Tensor]:
    z, r1, r2, b, *v, inverse = arguments
    return sylvester_formula(z, r1, r2, b, v[0] if v else None, inverse)


def _empty_folded(b: Tensor) -> Tensor:
    layers, dim = b.shape
    return b.new_empty(size=(layers, plans.folded_size(dim)), dtype=compute_type(b.dtype))


def _allocate(tensors: Sequence[Tensor], options: tuple[bool], save: bool) -> list[Tensor]:
    z, b = tensors[0], tensors[3]
    outputs = [empty_like(z), z.new_empty(size=z.shape[:-1])]
    if save:
        saved = z.new_empty(2 * b.shape[0] * z.numel(), dtype=compute_type(z.dtype))
        outputs += [saved, _empty_folded(b)]
    return outputs


def _describe(
    tensors: Sequence[Tensor], inverse: bool
) -> tuple[plans.Sylvester, Tensor, Tensor, Tensor | None]:
    """Return which kernels the tensors need, and contiguous ``r1``, ``r2`` and ``v``."""
    z, r1, r2, b = tensors[:4]
    v = tensors[4].contiguous() if len(tensors) > 4 else None
    reflections = 0 if v is None else v.shape[1]
    dtypes = DTYPE_NAME[z.dtype], DTYPE_NAME[b.dtype]
    stack = plans.Sylvester(b.shape[1], reflections, *dtypes, inverse)
    return stack, r1.contiguous(), r2.contiguous(), v


def _forward(tensors: Sequence[Tensor], options: tuple[bool], outputs: Sequence[Tensor]) -> None:
    z, b = tensors[0], tensors[3]
    y, log_det, *kept = outputs
    saved, folded = kept or (None, _empty_folded(b))
    stack, r1, r2, v = _describe(tensors, *options)
    rows, layers = log_det.numel(), b.shape[0]
    run(plans.fold_plan(stack, layers), r1, r2, b.contiguous(), v, folded)
    plan = plans.forward_plan(stack, rows, device_of(z))
    run(plan, dense(z), folded, y, log_det, saved, rows, layers)


def _backward(
    tensors: Sequence[Tensor],
    options: tuple[bool],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    z, *weights = tensors
    saved, folded = kept
    stack, r1, r2, v = _describe(tensors, *options)
    rows, layers = grads[1].numel(), r1.shape[0]
    plan, count = plans.backward_plan(stack, layers, rows, device_of(z))
    columns = layers * plans.gradient_size(stack.dim)
    grad_z, partials = empty_like(z), folded.new_empty(size=(count, columns))
    upstream = dense(grads[0]), grads[1].contiguous()
    run(plan, saved, folded, *upstream, grad_z, partials, rows, layers)
    if not any(needs[1:]):
        return [grad_z, *[None] * len(weights)]

    total = folded.new_empty(columns)
    run(sum_plan(columns, DTYPE_NAME[total.dtype]), partials, total, count, columns)
    results = [empty_like(weight) for weight in weights]
    of_v = (
        (None, None) if v is None else (results[3], total.new_empty(plans.FOLD_WARPS * v.numel()))
    )
    run(plans.unfold_plan(stack, layers), r1, r2, v, folded, total, *results[:3], *of_v)
    return [grad_z, *results]


_OP = FusedOp(
    "sylvester",
    formula=_formula,
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
