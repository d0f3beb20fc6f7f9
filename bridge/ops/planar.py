"""Launches the planar stack whose weights all rows share."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, launch, run
from bridge.op.base import Op
from cupy_kernels.flows import partials, planar
from cupy_kernels.runtime.device import Device
from cupy_kernels.runtime.dtypes import compute_dtype

from .operands import compute_type
from .planar_formula import planar_formula

MAX_DIM = planar.MAX_DIM

Options = tuple[float, bool]


@functools.cache
def _plan(
    direction: Callable[[planar.Stack], planar.Pass],
    shape: torch.Size,
    dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    inverse: bool,
    device: Device,
) -> tuple[planar.Stack, planar.Pass]:
    layers, dim = shape
    names = DTYPE_NAME[dtype], DTYPE_NAME[parameter_dtype]
    stack = planar.Stack(dim, layers, *names, inverse, device)
    return stack, direction(stack)


def _scratch(z: Tensor, *shape: int) -> Tensor:
    return z.new_empty(size=shape, dtype=compute_type(z.dtype))


def _as_rows(tensor: Tensor, dim: int) -> Tensor:
    """Merge the batch axes, which copies only if no single stride steps through them."""
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, dim)


def _layers(
    plan: planar.Pass, tensors: Sequence[Tensor], eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the kernel's ``w, u, b, prepared``."""
    z, w, u, b = tensors
    w, u, b = w.contiguous(), u.contiguous(), b.contiguous()
    if plan.prepare is None:
        return w, u, b, None
    prepared = _scratch(z, plan.table_size)
    run(plan.prepare, w, u, b, prepared, w.shape[0], eps)
    return w, u, b, prepared


def _allocate(tensors: Sequence[Tensor], options: Options, save: bool) -> tuple[Tensor, ...]:
    z, w = tensors[:2]
    y = torch.empty_like(z, memory_format=torch.contiguous_format)
    log_det = z.new_empty(size=z.shape[:-1])  # By keyword: torch parses that in half the time.
    return (y, log_det, _scratch(z, w.shape[0], log_det.numel())) if save else (y, log_det)


def _forward(tensors: Sequence[Tensor], options: Options, outputs: Sequence[Tensor]) -> None:
    z, w = tensors[:2]
    eps, inverse = options
    stack, plan = _plan(planar.forward_pass, w.shape, z.dtype, w.dtype, inverse, device_of(z))
    y, log_det = outputs[:2]
    activations = outputs[2] if len(outputs) > 2 else None
    layers = _layers(plan, tensors, eps)
    args = (_as_rows(z, stack.dim), *layers, y, log_det, activations, stack.layers, eps)
    launch(plan.kernel, plan.grid(log_det.numel()), plan.block, args, plan.shared_mem)


def _backward(
    tensors: Sequence[Tensor],
    options: Options,
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    z, w = tensors[:2]
    eps, inverse = options
    stack, plan = _plan(planar.backward_pass, w.shape, z.dtype, w.dtype, inverse, device_of(z))
    blocks, columns = plan.grid(grads[1].numel()), stack.layers * (2 * stack.dim + 2)
    grad_z = z.new_empty(size=z.shape) if needs[0] else None
    shares = _scratch(z, blocks, columns) if any(needs[1:]) else None
    workspace = _scratch(z, blocks, plan.workspace_size) if plan.workspace_size else None
    w, u, b, prepared = _layers(plan, tensors, eps)
    inputs = (_as_rows(z, stack.dim), w, u, b, prepared, kept[0])
    upstream = (_as_rows(grads[0], stack.dim), grads[1].reshape(-1))
    args = (*inputs, *upstream, grad_z, shares, workspace, stack.layers, eps)
    launch(plan.kernel, blocks, plan.block, args, plan.shared_mem)
    if shares is None:
        return grad_z, None, None, None

    sums = _scratch(z, columns)
    run(partials.sum_plan(columns, compute_dtype(stack.dtype)), shares, sums, blocks, columns)
    found = [torch.empty_like(parameter) for parameter in (w, u, b)]
    run(planar.finish_plan(stack), w, u, sums, *found)
    return grad_z, *(grad if need else None for grad, need in zip(found, needs[1:], strict=True))


planar_op = Op(
    "planar", formula=planar_formula, allocate=_allocate, forward=_forward, backward=_backward
)
