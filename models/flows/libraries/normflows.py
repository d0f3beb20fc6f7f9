"""The adapter for normflows, whose layers run from the base to the data.

Each method of its flows has a loop of its own over ``self.flows``. It runs here as it is, on a view
of the flow in which one layer stands for them all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge.fuser.outside import outside_compiler
from bridge.ops.flow_description import Affine, Conditioned, Input, Layer, Permutation
from bridge.ops.flow_guard import Guard, UnfitError
from bridge.ops.flow_networked import Networked
from bridge.ops.flow_steps import FlowRunner, FlowStep, Layers, Steps, undone

from . import layers
from .known import class_among, has_method, is_for_kernels, patch, recognise
from .networks import Reader, Spread, is_pure, rows_of

_CONDITIONAL = "normflows.core.ConditionalNormalizingFlow"
_FLOWS = ("normflows.core.NormalizingFlow", _CONDITIONAL)
_DENSITIES = ("log_prob", "forward_kld")
_METHODS = (
    *("forward", "forward_and_log_det", "inverse", "inverse_and_log_det"),
    *("sample", "reverse_kld", "reverse_alpha_div", *_DENSITIES),
)
_COMPOSITE, _REVERSE = "normflows.flows.base.Composite", "normflows.flows.base.Reverse"
_SCALE_MAPS = {
    "exp": Affine(),
    "sigmoid": Affine("sigmoid", 2.0, divides=True),
    "sigmoid_inv": Affine("sigmoid", 2.0),
}

sizes = layers.sizes_in


def read(flow: Any, guard: Guard) -> list[FlowStep]:
    """The steps of a flow."""
    is_conditional = class_among(flow, [_CONDITIONAL]) is not None
    return _read_all(guard.attribute(flow, "flows"), guard, "", is_conditional)


def is_root(module: nn.Module) -> bool:
    """Whether `read` takes it."""
    return class_among(module, _FLOWS) is not None and type(module.flows) is nn.ModuleList


def patches(module: nn.Module) -> dict[str, Any]:
    """The methods to set on ``module``."""
    if not is_root(module):
        return {}
    runner, with_base = FlowRunner(batch_axes=False), FlowRunner(batch_axes=False)
    return {
        name: patch(method, module, runner, with_base, name)
        for name in _METHODS
        if has_method(module, name, _FLOWS)
    }


@outside_compiler
def method(
    flow: Any, runner: FlowRunner, with_base: FlowRunner, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for each method of a flow."""
    function = getattr(type(flow), name)
    if not is_for_kernels(next(flow.parameters(), None)) or type(flow.flows) is not nn.ModuleList:
        return function(flow, *args, **kwargs)
    if name in _DENSITIES and args and isinstance(args[0], Tensor):
        steps = with_base.current(flow, _read_with_base)
        if steps.steps and args[0].shape[1:] == flow.q0.shape:
            density = _Density(steps)
            return function(_View(flow, flows=[density], q0=density), *args, **kwargs)
    return function(_View(flow, flows=[_Joined(runner.current(flow, read))]), *args, **kwargs)


class _View:
    def __init__(self, flow: nn.Module, **replaced: Any) -> None:
        vars(self).update(replaced, _flow=flow)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)


class _Joined:
    """All the layers as one."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def __call__(self, z: Any, context: Any = None) -> tuple[Any, Any]:
        return self._steps.run(z, context)

    def inverse(self, x: Any, context: Any = None) -> tuple[Any, Any]:
        return self._steps.run(x, context, inverse=True)


class _Density(_Joined):
    """The layers and the base as one. The log-det is the whole density, and nothing is left."""

    def inverse(self, x: Any, context: Any = None) -> tuple[Any, Any]:
        return None, self._steps.log_prob(x, context, inverse=True)

    def log_prob(self, z: None, context: Any = None) -> float:
        return 0.0


def _read_with_base(flow: Any, guard: Guard) -> list[FlowStep]:
    """A diagonal normal is one more affine layer on the standard one. No steps for another base."""
    steps, base = read(flow, guard), guard.attribute(flow, "q0")
    try:
        recognise(guard, base, ["normflows.distributions.base.DiagGaussian"])
    except UnfitError:
        return []
    if base.temperature is not None or base.n_dim != 1:
        return []
    if any(isinstance(step.describe, str) for step in steps):  # It may change the shape.
        return []

    def describe(features: int, context: int | None) -> Layers:
        return [layers.pointwise(base, Affine(), "loc", "log_scale", features)]

    forward, inverse = (partial(_base_as_is, base, flag) for flag in (False, True))
    return [FlowStep("q0", base, forward, inverse, describe), *steps]


def _base_as_is(base: Any, inverse: bool, x: Tensor, context: Any) -> tuple[Tensor, Tensor]:
    if inverse:
        return (x - base.loc) / base.log_scale.exp(), -base.log_scale.sum(1)
    return x * base.log_scale.exp() + base.loc, base.log_scale.sum(1)


def _read_all(
    members: nn.ModuleList, guard: Guard, name: str, is_conditional: bool
) -> list[FlowStep]:
    guard.watch(members)
    steps = []
    for number, layer in enumerate(members):
        steps += _read_one(layer, guard, f"{name}.{number}".lstrip("."), is_conditional)
    return steps


def _read_one(layer: Any, guard: Guard, name: str, is_conditional: bool) -> list[FlowStep]:
    forward, inverse = (partial(_as_is, layer, flag, is_conditional) for flag in (False, True))
    title = f"{name} {type(layer).__name__}"
    try:
        path = recognise(guard, layer, _KNOWN)
    except UnfitError as error:
        return [FlowStep(title, layer, forward, inverse, str(error))]
    if path == _COMPOSITE:
        return _read_all(layer._flows, guard, name, False)
    if path == _REVERSE:
        return [step.inverted() for step in reversed(_read_one(layer.flow, guard, name, False))]

    def describe(features: int, context: int | None) -> Layers:
        if context is not None and not is_conditional:
            raise UnfitError("it is given no context")
        return _LAYERS[path](guard, layer, features, context)

    return [FlowStep(title, layer, forward, inverse, describe)]


def _as_is(layer: Any, inverse: bool, is_conditional: bool, z: Any, context: Any) -> Any:
    function = layer.inverse if inverse else layer
    return function(z, context=context) if is_conditional else function(z)


def _part(guard: Guard, part: Any, path: str) -> Any:
    recognise(guard, part, [f"normflows.flows.{path}"])
    return part


def _affine_constant(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    if layer.s.dim() != 2 or layer.batch_dims != [0, 1][: 1 + (layer.s.shape[1] == 1)]:
        raise UnfitError("it is not made for vectors")
    return [layers.pointwise(layer, Affine(), "t", "s", features)]


def _act_norm(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    if not guard.constant(layer, "data_dep_init_done") > 0:
        raise UnfitError("it has yet to see its first batch")
    return _affine_constant(guard, layer, features, context)


def _masked_affine(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    """Its two networks take all features, with zeros for the targets, and give all."""
    mask = guard.constant(layer, "b")
    if mask.shape != (1, features) or not np.isin(mask, (0, 1)).all() or mask.all():
        raise UnfitError(f"its mask does not split {features} features")
    kept, targets = np.flatnonzero(mask), np.flatnonzero(mask == 0)
    is_given = [int(network is not torch.zeros_like) for network in (layer.t, layer.s)]
    networks = [network for network in (layer.t, layer.s) if network is not torch.zeros_like]
    if not networks:
        return []
    x, places = Spread(Input(tuple(kept.tolist())), kept, features), tuple(targets.tolist())
    described: Conditioned | str
    try:
        heads = [Reader(guard, None).head(network, x) for network in networks]
        for head in heads:
            layers.check_features(features, head.width)
        parts = tuple(rows_of(head, targets) for head in heads)
        described = Conditioned(Affine(), places, parts, layers.in_blocks(len(places), is_given))
    except ValueError as error:
        described = str(error)

    def call(z: Tensor, context: Any) -> Tensor:
        masked = layer.b * z
        results = [network(masked).expand_as(z) for network in reversed(networks)]
        return torch.cat(results[::-1], 1).nan_to_num(torch.nan, torch.nan, torch.nan)

    networked = Networked(
        Affine(),
        targets=places,
        units=layers.in_blocks(features, is_given)[targets],
        reads=tuple(range(features)),
        network=call,
        described=described,
        is_pure=all(is_pure(guard, network) for network in networks),
        results=features * len(networks),
    )
    return [networked]


def _coupling_block(guard: Guard, block: Any, features: int, context: int | None) -> Layers:
    guard.watch(block.flows)
    paths = "reshape.Split", "affine.coupling.AffineCoupling", "reshape.Merge"
    split, layer, merge = (_part(guard, *pair) for pair in zip(block.flows, paths, strict=True))
    if split.mode != merge.mode or split.mode not in ("channel", "channel_inv") or features < 2:
        raise UnfitError(f"it splits by {split.mode}")
    if layer.scale and layer.scale_map not in _SCALE_MAPS:
        raise UnfitError(f"the scale map {layer.scale_map!r} is unknown")
    halves = [tuple(half.tolist()) for half in np.array_split(np.arange(features), 2)]
    kept, targets = halves if split.mode == "channel" else halves[::-1]
    affine = _SCALE_MAPS[layer.scale_map] if layer.scale else Affine()
    units = layers.in_blocks(len(targets), (2,) if layer.scale else (1, 0))
    net = layer.param_map
    return [
        layers.conditioned(
            guard, None, affine, targets, units, Input(kept), net, lambda x, _: net(x)
        )
    ]


def _affine_autoregressive(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    return layers.autoregressive(guard, layer, features, context, Affine("sigmoid", 2.0, 1e-3))


def _coupled_spline(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    inner = _part(guard, layer.prqct, "neural_spline.coupling.PiecewiseRationalQuadraticCoupling")
    return undone(layers.spline_coupling(guard, inner, features, context))


def _autoregressive_spline(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    path = "neural_spline.autoregressive.MaskedPiecewiseRationalQuadraticAutoregressive"
    return undone(
        layers.spline_autoregressive(guard, _part(guard, layer.mprqat, path), features, context)
    )


def _permute(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    if layer.mode == "swap":
        return [Permutation(tuple(np.roll(range(layer.num_channels), -(features // 2)).tolist()))]
    order, back = (layers.indices(guard, layer, name) for name in ("perm", "inv_perm"))
    if layer.mode != "shuffle" or back != tuple(np.argsort(order)):
        raise UnfitError("its inverse is not that of its permutation")
    return [Permutation(order)]


def _lu_permute(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    order = layers.permutation(
        guard, _part(guard, layer.permutation, "mixing._Permutation"), features, context
    )
    linear = layers.lu_linear(
        guard, _part(guard, layer.linear, "mixing._LULinear"), features, context
    )
    return undone([*order, *linear])


_OWN: dict[str, Callable[..., Layers]] = {
    "affine.autoregressive.MaskedAffineAutoregressive": _affine_autoregressive,
    "affine.coupling.AffineConstFlow": _affine_constant,
    "affine.coupling.AffineCouplingBlock": _coupling_block,
    "affine.coupling.MaskedAffineFlow": _masked_affine,
    "mixing.LULinearPermute": _lu_permute,
    "mixing.Permute": _permute,
    "neural_spline.wrapper.AutoregressiveRationalQuadraticSpline": _autoregressive_spline,
    "neural_spline.wrapper.CoupledRationalQuadraticSpline": _coupled_spline,
    "normalization.ActNorm": _act_norm,
}
_LAYERS = {f"normflows.flows.{name}": describe for name, describe in _OWN.items()}
_KNOWN = {*_LAYERS, _COMPOSITE, _REVERSE}
