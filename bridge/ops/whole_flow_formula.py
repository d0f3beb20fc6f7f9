"""A described flow in plain torch: for CPU tensors and for second derivatives."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.flows.whole.degrees import degrees_of
from cupy_kernels.flows.whole.description import (
    Activation,
    Affine,
    Conditioned,
    Entries,
    Gate,
    Indices,
    Input,
    Layer,
    Linear,
    Spline,
    Sum,
    Transform,
    Value,
)

from .chain_formula import formula_of
from .spline_formula import soft_clip, spline_formula, split_packed

SOFTPLUS_THRESHOLD = 20.0


def flow_formula(
    layers: Sequence[Layer], x: Tensor, context: Tensor, tensors: Sequence[Tensor], density: bool
) -> tuple[Tensor, Tensor]:
    """Return ``y`` and the log-det of each row, with ``density`` plus ``log N(y)``."""
    log_det, remaining = x.new_zeros(len(x)), iter(tensors)
    for layer in layers:
        if isinstance(layer, Conditioned):
            x, own = _conditioned(layer, x, context, remaining)
            log_det = log_det + own
        else:
            x = x[:, list(layer.order)]
    return x, log_det + normal_log_density(x) if density else log_det


def normal_log_density(z: Tensor) -> Tensor:
    """The standard normal's, over the last axis."""
    return -0.5 * (z.square().sum(-1) + z.shape[-1] * math.log(2 * math.pi))


def transform_formula(
    transform: Transform, x: Tensor, parameters: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    """Return the value and the log-det of each element; its parameters lie along a last axis."""
    if isinstance(transform, Spline):
        x = wrapped(x, transform) if transform.wraps and not inverse else x
        y, log_det = spline_formula(x, *split_packed(parameters), inverse, transform.settings)
        return wrapped(y, transform) if transform.wraps and inverse else y, log_det
    shift, raw = parameters.unbind(-1)
    scale, log_scale = _scale(transform, raw)
    x = x - shift if inverse else x
    x, log_scale = (
        (x / scale, -log_scale) if inverse != transform.divides else (x * scale, log_scale)
    )
    return x if inverse else x + shift, log_scale


def wrapped(x: Tensor, spline: Spline) -> Tensor:
    """Turn ``x`` by half of the circle that the spline's interval makes."""
    return x.remainder(2 * spline.settings.bound) - spline.settings.bound


def _scale(affine: Affine, raw: Tensor) -> tuple[Tensor, Tensor]:
    match affine.scale:
        case "exp":
            log_scale = soft_clip(raw, affine.number) if affine.number else raw
            return log_scale.exp(), log_scale
        case "exp_sigmoid":
            log_scale = affine.number * (raw.sigmoid() - 0.5)
            return log_scale.exp(), log_scale
        case "softplus":
            raw = (F.softplus(raw) + affine.floor).clamp(max=affine.ceiling)
        case "sigmoid":
            raw = (raw + affine.number).sigmoid() + affine.floor
    return raw, raw.abs().log()


def _conditioned(
    layer: Conditioned, given: Tensor, context: Tensor, tensors: Iterator[Tensor]
) -> tuple[Tensor, Tensor]:
    weights = {each: _pick(next(tensors).flatten(), each.index) for each in layer.entries}
    targets = torch.tensor(layer.targets, device=given.device)
    x = given
    if (steps := degrees_of(layer).steps) > 1:
        x = given.index_fill(1, targets, 0)
    # Each pass settles the targets of one more step.
    for _ in range(steps):
        parameters = _pick(_head(layer, x, context, weights), layer.units)
        y, log_det = transform_formula(
            layer.transform, given[:, targets], parameters, layer.inverse
        )
        x = given.index_copy(1, targets, y)
    return x, log_det.sum(-1)


def _head(layer: Conditioned, x: Tensor, context: Tensor, weights: dict[Entries, Tensor]) -> Tensor:
    values: dict[Value, Tensor] = {}

    def evaluate(value: Value | Entries) -> Tensor:
        match value:
            case Entries():
                return weights[value].expand(len(x), -1)
            case Input():
                return torch.cat([x[:, list(value.features)], context[:, : value.context]], 1)
            case Linear():
                bias = weights[value.bias] if value.bias else None
                return F.linear(values[value.input], weights[value.weight], bias)
            case Activation():
                numbers = {
                    "leaky_relu": [value.number],
                    "elu": [value.number],
                    "softplus": [value.number, SOFTPLUS_THRESHOLD],
                }.get(value.function, [])
                return formula_of(value.function)(values[value.input], *numbers)
            case Sum():
                return values[value.input] + values[value.other]
            case Gate():
                return values[value.input] * values[value.other].sigmoid()

    for value in layer.values:
        values[value] = evaluate(value)
    return torch.cat([x.new_empty(len(x), 0), *map(evaluate, layer.head)], 1)


def _pick(tensor: Tensor, index: Indices) -> Tensor:
    """Index the last axis. An index of -1 finds the zero that is put at its end."""
    return F.pad(tensor, (0, 1))[..., torch.as_tensor(index, device=tensor.device)]
