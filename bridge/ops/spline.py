"""The spline on checked arguments, as one differentiable launch.

The tensors are ``x`` and its parameters, as three groups or packed as one. The options are
``inverse``, ``event_dims``, whether to join the groups' gradients, and the fields of ``Settings``.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.flows import spline
from cupy_kernels.flows.elementwise import Launches
from cupy_kernels.flows.spline import MAX_BINS, MIN_BINS, Settings
from cupy_kernels.runtime.device import Device

from .operands import compute_type
from .sliced_gradient import split_gradient
from .spline_formula import spline_formula, split_packed

__all__ = ["MAX_BINS", "MIN_BINS", "Settings", "run_forward", "spline_op"]


def run_forward(launches: Launches, log_det: Tensor, *args: Any) -> None:
    """Launch a forward kernel whose last pointer takes the partial sums of rows that are split."""
    if launches.parts == 1:
        run(launches.forward, *args, None, *launches.structs)
        return
    partials = log_det.new_empty(
        (*log_det.shape, launches.parts), dtype=compute_type(log_det.dtype)
    )
    run(launches.forward, *args, partials, *launches.structs)
    log_det.copy_(partials.sum(-1))


def _formula(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count = len(rest) - 3 - len(Settings._fields)
    inverse, event_dims, _, *settings = rest[count:]
    groups = [group.to(compute_type(x.dtype)) for group in rest[:count]]
    widths, heights, derivatives = groups if count == 3 else split_packed(groups[0])
    y, log_det = spline_formula(
        x.to(compute_type(x.dtype)), widths, heights, derivatives, inverse, Settings(*settings)
    )
    if event_dims:
        log_det = log_det.flatten(-event_dims).sum(-1)
    return y.to(x.dtype), log_det.to(x.dtype)


def _layout(groups: Sequence[Tensor]) -> str:
    if len(groups) == 1:
        return spline.PACKED if groups[0].is_contiguous() else spline.STRIDED
    widths, heights, derivatives = groups
    if widths.is_contiguous() and heights.is_contiguous() and derivatives.is_contiguous():
        return spline.SEPARATE
    # Three neighbouring slices of one contiguous tensor are read as that tensor.
    shape, strides, start = widths.shape, widths.stride(), widths.data_ptr()
    step = shape[-1] * widths.itemsize
    adjacent = heights.data_ptr() == start + step and derivatives.data_ptr() == start + 2 * step
    if adjacent and strides == heights.stride() == derivatives.stride() == _packed(shape)[1]:
        return spline.PACKED
    return spline.STRIDED


@functools.lru_cache(maxsize=256)
def _packed(widths_shape: torch.Size) -> tuple[torch.Size, tuple[int, ...]]:
    """Return the shape and strides of the contiguous tensor that such widths are a slice of."""
    whole = torch.empty(*widths_shape[:-1], 3 * widths_shape[-1] - 1, device="meta")
    return whole.shape, whole.stride()


@functools.lru_cache(maxsize=1024)
def _plan_for(
    shape: torch.Size,
    groups: int,
    dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    layout: str,
    options: tuple[Any, ...],
    device: Device,
) -> Launches:
    inverse, event_dims, _, *settings = options
    problem = spline.Spline(
        shape=shape[:-1],
        event_dims=event_dims,
        bins=(shape[-1] + 1) // 3 if groups == 1 else shape[-1],
        dtype=DTYPE_NAME[dtype],
        parameter_dtype=DTYPE_NAME[parameter_dtype],
        layout=layout,
        inverse=inverse,
        settings=Settings(*settings),
    )
    return spline.plan(problem, device)


def _plan(tensors: Sequence[Tensor], options: tuple[Any, ...]) -> tuple[Launches, Sequence[Any]]:
    """Return the launches, and the input and parameter arguments that both start with."""
    x, first, groups = tensors[0], tensors[1], tensors[1:]
    layout = _layout(groups)
    launches = _plan_for(
        first.shape, len(groups), x.dtype, first.dtype, layout, options, device_of(x)
    )
    if layout == spline.PACKED:
        whole = first if len(groups) == 1 else first.as_strided(*_packed(first.shape))
        return launches, (x, whole, None, None)
    return launches, (x, first, first, first) if len(groups) == 1 else tensors


def _allocate(tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> tuple[Tensor, ...]:
    x, event_dims = tensors[0], options[1]
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    return y, x.new_empty(size=x.shape[:-event_dims]) if event_dims else torch.empty_like(y)


def _forward(
    tensors: Sequence[Tensor], options: tuple[Any, ...], outputs: Sequence[Tensor]
) -> None:
    launches, inputs = _plan(tensors, options)
    run_forward(launches, outputs[1], *inputs, *outputs)


def _backward(
    tensors: Sequence[Tensor],
    options: tuple[Any, ...],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    launches, inputs = _plan(tensors, options)
    x, joined = tensors[0], options[2] and inputs[2] is None
    grad_x = x.new_empty(size=x.shape) if needs[0] else None
    packed = None
    groups: list[Tensor | None] = [None] * 3
    if joined or (len(tensors) == 2 and needs[1]):
        packed = inputs[1].new_empty(size=inputs[1].shape)
    elif len(tensors) == 4:
        groups = [
            tensors[i].new_empty(size=tensors[i].shape) if needs[i] else None for i in (1, 2, 3)
        ]
    upstream = grads[0], grads[1].flatten()
    run(launches.backward, *inputs, *upstream, grad_x, *groups, packed, *launches.structs)
    if joined and packed is not None:
        return [grad_x, *split_gradient(packed, [tensor.shape[-1] for tensor in tensors[1:]])]
    return [grad_x, packed] if len(tensors) == 2 else [grad_x, *groups]


spline_op = Op(
    "rq_spline", formula=_formula, allocate=_allocate, forward=_forward, backward=_backward
)
