"""Launches a stack of radial layers. The tensors are ``z, center, alpha, beta``."""

from collections.abc import Sequence

from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.flows import radial as plans
from cupy_kernels.flows import row_group
from cupy_kernels.flows.partials import sum_plan

from .operands import compute_type, dense, empty_like, per_sample_vectors
from .radial_formula import radial_formula

MAX_DIM, MAX_LAYERS = row_group.MAX_DIM, plans.MAX_LAYERS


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


radial_op = Op(
    "radial", formula=radial_formula, allocate=_allocate, forward=_forward, backward=_backward
)
