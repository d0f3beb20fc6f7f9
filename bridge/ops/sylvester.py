"""Launches a stack of Sylvester layers. The tensors are ``z, r1, r2, b`` and perhaps ``v``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.flows import sylvester as plans
from cupy_kernels.flows.partials import sum_plan

from .operands import compute_type, dense, empty_like
from .sylvester_formula import sylvester_formula

MAX_DIM = plans.MAX_DIM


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


sylvester_op = Op(
    "sylvester",
    formula=_formula,
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
