"""The part of a coupling layer that follows its conditioner, as one differentiable launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.flows import coupling
from cupy_kernels.flows.coupling import AFFINE, parameters_per_element
from cupy_kernels.flows.elementwise import Launches
from cupy_kernels.flows.spline import Settings

from .operands import compute_type
from .spline import run_forward
from .spline_formula import soft_clip, spline_formula, split_packed


class Operands(NamedTuple):
    """The tensors of one layer. With F features, of which M are mapped by P parameters each:"""

    x: Tensor  # (..., F, pixels...)
    parameters: Tensor  # (..., M P, pixels...)
    order: Tensor  # (F,) int32: the mapped features, then the kept ones
    earlier: Tensor | None = None  # (...): a log-det to add to
    frozen: Tensor | None = None  # (F, pixels...) bool: elements that stay as they are
    destination: Tensor | None = None  # (F,) int32: where each feature goes in y
    feed_slot: Tensor | None = None  # (F,) int32: where each feature of y goes in feed, if >= 0


class CouplingOptions(NamedTuple):
    """The numbers of one layer. ``fed`` counts the features that the next conditioner reads."""

    event_dims: int
    bins: int
    inverse: bool
    fed: int
    settings: Settings


def couple(operands: Operands, options: CouplingOptions) -> Sequence[Tensor]:
    """Return ``y``, the log-det and, if ``options.fed``, the next conditioner's input."""
    # An op takes only tensors and numbers, so the options say which operands are there.
    given = [operand is not None for operand in operands]
    tensors = [operand for operand in operands if operand is not None]
    op = _feeding_op if options.fed else _op
    return op(tensors, (*given, *options[:-1], *options.settings))


_OPERANDS = len(Operands._fields)
_NUMBERS = _OPERANDS + len(CouplingOptions._fields) - 1 + len(Settings._fields)


def _unflatten(
    tensors: Sequence[Tensor], numbers: Sequence[Any]
) -> tuple[Operands, CouplingOptions]:
    remaining = iter(tensors)
    operands: list[Any] = [next(remaining) if given else None for given in numbers[:_OPERANDS]]
    event_dims, bins, inverse, fed, *settings = numbers[_OPERANDS:]
    return Operands(*operands), CouplingOptions(event_dims, bins, inverse, fed, Settings(*settings))


def _map_formula(x: Tensor, parameters: Tensor, options: CouplingOptions) -> tuple[Tensor, Tensor]:
    if options.bins != AFFINE:
        return spline_formula(x, *split_packed(parameters), options.inverse, options.settings)
    shift, log_scale = parameters[..., 0], soft_clip(parameters[..., 1], options.settings.clip)
    if options.inverse:
        return (x - shift) * (-log_scale).exp(), -log_scale
    return x * log_scale.exp() + shift, log_scale


def _formula(*arguments: Any) -> tuple[Tensor, ...]:
    return coupling_formula(*_unflatten(arguments[:-_NUMBERS], arguments[-_NUMBERS:]))


def coupling_formula(operands: Operands, options: CouplingOptions) -> tuple[Tensor, ...]:
    """:func:`couple` in plain torch."""
    x, axis = operands.x, operands.x.dim() - options.event_dims
    width = parameters_per_element(options.bins)
    mapped = operands.parameters.shape[axis] // width
    parameters = operands.parameters.unflatten(axis, (mapped, width)).movedim(axis + 1, -1)
    features = operands.order[:mapped].long()

    before = x.index_select(axis, features).to(compute_type(x.dtype))
    after, log_det = _map_formula(before, parameters.to(before.dtype), options)
    if operands.frozen is not None:
        after = torch.where(operands.frozen, before, after)
        log_det = log_det.masked_fill(operands.frozen, 0)
    y = x.index_copy(axis, features, after.to(x.dtype))
    log_det = log_det.flatten(axis).sum(-1)
    if operands.earlier is not None:
        log_det = log_det + operands.earlier
    if operands.destination is not None:
        y = y.index_select(axis, operands.destination.argsort())
    if operands.feed_slot is None:
        return y, log_det.to(x.dtype)
    return (
        y,
        log_det.to(x.dtype),
        y.index_select(axis, operands.feed_slot.argsort()[-options.fed :]),
    )


def _plan(operands: Operands, options: CouplingOptions) -> Launches:
    x, parameters = operands.x, operands.parameters
    layer = coupling.Coupling(
        shape=x.shape,
        event_dims=options.event_dims,
        mapped=parameters.shape[-options.event_dims] // parameters_per_element(options.bins),
        fed=options.fed,
        bins=options.bins,
        dtype=DTYPE_NAME[x.dtype],
        parameter_dtype=DTYPE_NAME[parameters.dtype],
        contiguous_parameters=parameters.is_contiguous(),
        inverse=options.inverse,
        settings=options.settings,
    )
    return coupling.plan(layer, device_of(x))


def _allocate(tensors: Sequence[Tensor], numbers: Sequence[Any], save: bool) -> tuple[Tensor, ...]:
    x, shape = tensors[0], tensors[0].shape
    axis, fed = len(shape) - numbers[_OPERANDS], numbers[_OPERANDS + 3]
    y, log_det = x.new_empty(size=shape), x.new_empty(size=shape[:axis])
    if not fed:
        return y, log_det
    return y, log_det, x.new_empty((*shape[:axis], fed, *shape[axis + 1 :]))


def _forward(tensors: Sequence[Tensor], numbers: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    operands, options = _unflatten(tensors, numbers)
    order, earlier, *tables = operands[2:]
    y, log_det = outputs[:2]
    feed = outputs[2] if options.fed else None
    inputs = operands.x, operands.parameters, earlier, order, *tables
    run_forward(_plan(operands, options), log_det, *inputs, y, log_det, feed)


def _backward(
    tensors: Sequence[Tensor],
    numbers: Sequence[Any],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    operands, options = _unflatten(tensors, numbers)
    x, parameters = operands.x, operands.parameters
    launches = _plan(operands, options)
    found = [
        t.new_empty(size=t.shape) if need else None for t, need in zip(tensors, needs, strict=True)
    ]
    grad_earlier = None if operands.earlier is None else found[3]
    grad_feed = grads[2] if options.fed else grads[0]  # Not read if nothing is fed.
    run(
        launches.backward,
        *(x, parameters, operands.order, *operands[4:]),
        *(grads[0], grads[1].flatten(), grad_feed),
        *(found[0], found[1], grad_earlier, *launches.structs),
    )
    return found


_op, _feeding_op = (
    Op(
        name,
        formula=_formula,
        allocate=_allocate,
        forward=_forward,
        backward=_backward,
        results=results,
    )
    for name, results in (("coupling", 2), ("feeding_coupling", 3))
)
