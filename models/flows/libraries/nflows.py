"""The adapter for nflows, and for glasflow, which has its own copy of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bridge.fuser.outside import outside_compiler
from bridge.ops.flow_description import Affine, Layer, elementwise
from bridge.ops.flow_guard import Guard, UnfitError
from bridge.ops.flow_steps import FlowRunner, FlowStep, Layers, Steps, undone
from bridge.ops.whole_flow_formula import transform_formula

from ..origin import package_of, path_of
from . import layers
from .known import class_among, has_method, is_for_kernels, keeps_method, patch, recognise

_COMPOSITE = "nflows.transforms.base.CompositeTransform"
_INVERSE = "nflows.transforms.base.InverseTransform"
_NORMAL = "nflows.distributions.normal.StandardNormal"
_FLOW, _GLASFLOW = "nflows.flows.base.Flow", "glasflow.flows.base.Flow"
_WAYS = ("forward", "inverse")

sizes = layers.sizes_in


def read(transform: Any, guard: Guard, name: str = "", is_called: bool = True) -> list[FlowStep]:
    """The steps of a transform, with those of its composites in their place."""
    title = f"{name} {type(transform).__name__}".strip()
    forward, inverse = transform, partial(_inverse_as_is, transform)
    if is_called:  # Its attributes of these names are what brought us here.
        forward, inverse = (partial(getattr(type(transform), way), transform) for way in _WAYS)
    try:
        path = recognise(guard, transform, _KNOWN, hooks=not is_called)
    except UnfitError as error:
        return [FlowStep(title, transform, forward, inverse, str(error))]
    if path == _INVERSE:
        inner = read(transform._transform, guard, name, False)
        return [step.inverted() for step in reversed(inner)]
    if path != _COMPOSITE:
        return [
            FlowStep(title, transform, forward, inverse, partial(_LAYERS[path], guard, transform))
        ]
    guard.watch(transform._transforms)
    steps = []
    for number, member in enumerate(transform._transforms):
        steps += read(member, guard, f"{name}.{number}".lstrip("."), False)
    return steps


def is_root(module: nn.Module) -> bool:
    """Whether `read` takes it."""
    known = class_among(module, _KNOWN)
    return known is not None and all(
        has_method(module, way, {path_of(base) for base in known.__mro__}) for way in _WAYS
    )


def patches(module: nn.Module) -> dict[str, Any]:
    """The methods to set on ``module``."""
    runner = FlowRunner(batch_axes=False)
    if is_root(module):
        return {way: patch(run, module, runner, way) for way in _WAYS}
    if has_method(module, "_log_prob", [_FLOW]):
        return {"_log_prob": patch(log_prob, module, runner)}
    if has_method(module, "log_prob", [_GLASFLOW]):
        return {"log_prob": patch(glasflow_log_prob, module, runner)}
    return {}


@outside_compiler
def run(transform: Any, runner: FlowRunner, way: str, inputs: Any, context: Any = None) -> Any:
    """Stands in for a transform's ``forward`` and ``inverse``."""
    if not is_for_kernels(inputs) or inputs.dim() != 2:
        return getattr(type(transform), way)(transform, inputs, context)
    y, log_det = runner.current(transform, read).run(inputs, context, way == "inverse")
    if not isinstance(log_det, Tensor) or log_det.shape != inputs.shape[:1]:
        log_det = inputs.new_zeros(len(inputs)).add_(log_det)  # An unknown layer gave a number.
    return y, log_det


@outside_compiler
def log_prob(flow: Any, runner: FlowRunner, inputs: Any, context: Any) -> Any:
    """Stands in for ``Flow._log_prob``."""
    if (steps := _with_density(flow, runner, "_log_prob", inputs)) is None:
        return type(flow)._log_prob(flow, inputs, context)
    return steps.log_prob(inputs, flow._embedding_net(context))


@outside_compiler
def glasflow_log_prob(flow: Any, runner: FlowRunner, inputs: Any, conditional: Any = None) -> Any:
    """Stands in for glasflow's ``Flow.log_prob``."""
    if (steps := _with_density(flow, runner, "log_prob", inputs)) is None:
        return type(flow).log_prob(flow, inputs, conditional)
    return steps.log_prob(inputs, conditional)


def _with_density(flow: Any, runner: FlowRunner, method: str, inputs: Any) -> Steps | None:
    """The steps of ``flow``, if they may stand for ``method`` and add the base's density."""
    if not is_for_kernels(inputs) or inputs.dim() != 2:
        return None
    steps = runner.current(flow, _read_flow)
    is_standard = steps.noted(_is_standard, flow, method, inputs.shape[1], inputs.dtype)
    return steps if steps.steps and is_standard else None


def _read_flow(flow: Any, guard: Guard) -> list[FlowStep]:
    """No steps if one is unknown, since that may change the shape, which the base checks."""
    steps = read(guard.attribute(flow, "_transform"), guard, "", False)
    return [] if any(isinstance(step.describe, str) for step in steps) else steps


def _is_standard(guard: Guard, flow: Any, method: str, features: int, dtype: torch.dtype) -> bool:
    if not keeps_method(guard, flow, method, (_FLOW, _GLASFLOW)):
        return False
    base = guard.attribute(flow, "_distribution")
    try:
        recognise(guard, base, [_NORMAL])
        log_z = guard.constant(base, "_log_z")
    except UnfitError:
        return False
    if base._shape != (features,) or log_z.ndim or not dtype.is_floating_point:
        return False
    return math.isclose(log_z, features * math.log(2 * math.pi) / 2, rel_tol=torch.finfo(dtype).eps)


def _inverse_as_is(transform: Any, inputs: Any, context: Any) -> Any:
    return transform.inverse(inputs, context)


def _scale_of(layer: Any, default: Affine) -> Affine:
    """glasflow's scales are lambdas, which only their values tell apart."""
    function = vars(layer).get("scale_activation", layer._modules.get("scale_activation"))
    if function is None:
        return default
    is_torchs = function in (torch.exp, torch.sigmoid, nn.functional.softplus)
    if is_torchs or package_of(function) in ("nflows", "glasflow"):
        raw = torch.tensor([-1e4, -9, -1, 0.3, 2, 9, 1e4], dtype=torch.float64, device="cpu")
        scales = function(raw)
        low, high = scales[0].item(), scales[-1].item()
        for affine in (
            *(Affine("sigmoid", number, low) for number in (2.0, 0.0)),
            Affine("softplus", floor=low, ceiling=high if high < raw[-1] else math.inf),
            Affine("exp_sigmoid", 2 * math.log(high)),
            Affine(),
        ):
            parameters = torch.stack([torch.zeros_like(raw), raw], 1)
            ours, _ = transform_formula(affine, torch.ones_like(raw), parameters, False)
            if torch.allclose(ours, scales, rtol=1e-13, atol=0):
                return affine
    raise UnfitError("its scale_activation is unknown")


def _affine_coupling(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    affine = _scale_of(layer, Affine("sigmoid", 2.0, 1e-3))
    return layers.coupling(
        guard, layer, features, context, affine, partial(layers.in_blocks, widths=(1, 1))
    )


def _additive_coupling(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    return layers.coupling(
        guard, layer, features, context, Affine(), partial(layers.in_blocks, widths=(1, 0))
    )


def _affine_autoregressive(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    affine = _scale_of(layer, Affine("softplus", floor=float(layer._epsilon)))
    return layers.autoregressive(guard, layer, features, context, affine)


def _spline_cdf(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    return [layers.spline_cdf(guard, layer, range(features))]


def _act_norm(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    if layer.training and not guard.constant(layer, "initialized"):
        raise UnfitError("it has yet to see its first batch")
    layers.check_features(features, layer.shift.numel())
    return [layers.pointwise(layer, Affine(), "shift", "log_scale", features)]


def _batch_norm(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    if layer.training:
        raise UnfitError("in training it needs the whole batch")
    mean, variance = (layers.vector(layer, f"running_{of}", features) for of in ("mean", "var"))
    layers.check_features(features, layer.bias.numel())
    deviation = replace(variance, source=lambda: (variance.source() + layer.eps).sqrt())
    scale = Affine("softplus", floor=float(layer.eps))
    return [
        *undone([elementwise(Affine("raw"), mean, deviation)]),
        layers.pointwise(layer, scale, "bias", "unconstrained_weight", features),
    ]


def _pointwise(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    return [layers.pointwise(layer, Affine("raw"), "_shift", "_scale", features)]


def sbi_standardizing(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    return undone([layers.pointwise(layer, Affine("raw"), "_mean", "_std", features)])


_OWN: dict[str, Callable[..., Layers]] = {
    "autoregressive.MaskedAffineAutoregressiveTransform": _affine_autoregressive,
    "autoregressive.MaskedPiecewiseRationalQuadraticAutoregressiveTransform": (
        layers.spline_autoregressive
    ),
    "coupling.AdditiveCouplingTransform": _additive_coupling,
    "coupling.AffineCouplingTransform": _affine_coupling,
    "coupling.PiecewiseRationalQuadraticCouplingTransform": layers.spline_coupling,
    "lu.LULinear": layers.lu_linear,
    "nonlinearities.PiecewiseRationalQuadraticCDF": _spline_cdf,
    "normalization.ActNorm": _act_norm,
    "normalization.BatchNorm": _batch_norm,
    "permutations.Permutation": layers.permutation,
    "standard.IdentityTransform": lambda *_: [],
    "standard.PointwiseAffineTransform": _pointwise,
}
_LAYERS = {f"nflows.transforms.{name}": describe for name, describe in _OWN.items()}
_LAYERS["sbi.utils.sbiutils.StandardizingTransform"] = sbi_standardizing
_KNOWN = {*_LAYERS, _COMPOSITE, _INVERSE}
