"""The adapter for zuko, whose modules make a new transform or distribution in each call."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bridge.fuser.outside import outside_compiler
from bridge.ops.flow_description import (
    ZERO,
    Affine,
    Conditioned,
    Entries,
    Input,
    Linear,
    Permutation,
    Spline,
)
from bridge.ops.flow_guard import Guard, UnfitError, source
from bridge.ops.flow_steps import FlowRunner, FlowStep, Layers, Steps, must_run_as_is
from bridge.ops.spline import Settings

from ..origin import path_of
from ..spline import check_bins
from ..spline_libraries import (
    ZUKO_CIRCULAR_SPLINE,
    ZUKO_SPLINE,
    split_keywords,
    zuko_circular_spline,
    zuko_spline,
)
from . import layers
from .known import class_among, has_method, keeps_method, patch, recognise
from .nflows import sbi_standardizing

_FLOW, _COMPOSED = "zuko.lazy.Flow", "zuko.lazy.LazyComposedTransform"
_INVERSE, _UNCONDITIONAL = "zuko.lazy.LazyInverse", "zuko.lazy.UnconditionalTransform"
_AUTOREGRESSIVE = "zuko.flows.autoregressive.MaskedAutoregressiveTransform"
_COUPLING = "zuko.flows.coupling.GeneralCouplingTransform"
_ELEMENTWISE = "zuko.flows.gaussianization.ElementWiseTransform"
_LU_LINEAR = "zuko.transforms.LULinearTransform"
_CONDITIONED = (_AUTOREGRESSIVE, _COUPLING, _ELEMENTWISE)


class Leaf(NamedTuple):
    """A lazy transform that holds no others. With ``is_called``, we are inside its ``forward``."""

    name: str
    module: Any
    inverted: bool = False
    is_called: bool = False

    def __call__(self, context: Any) -> Any:
        """zuko's own transform."""
        module = self.module
        transform = type(module).forward(module, context) if self.is_called else module(context)
        return transform.inv if self.inverted else transform


class Group:
    """Neighbouring leaves that make one transform.

    Attributes:
        early_tables, early_names: Where the weights lie that zuko reads as it makes the transforms.
            It reads the others at each use.
    """

    def __init__(self, leaves: list[Leaf]) -> None:
        self.leaves, self._runner = leaves, FlowRunner()
        early = nn.ModuleList(leaf.module for leaf in leaves if _is_read_early(leaf.module))
        slots = [
            (module._parameters, name)
            for module in early.modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        self.early_tables = [table for table, _ in slots]
        self.early_names = [name for _, name in slots]

    def steps(self) -> Steps:
        return self._runner.current(self, _read_group)


def _is_read_early(layer: nn.Module) -> bool:
    is_lu = path_of(getattr(layer, "f", None)) == _LU_LINEAR
    return is_lu or class_among(layer, [_ELEMENTWISE]) is not None


def _read_group(group: Group, guard: Guard) -> list[FlowStep]:
    return [_step(leaf, guard) for leaf in group.leaves]


def read(transform: Any, guard: Guard) -> list[FlowStep]:
    """The steps of a lazy transform."""
    steps = []
    for part in _grouped(guard, transform, True):
        if isinstance(part, Group):
            steps += _read_group(part, guard)
        elif callable((step := _step(part, guard)).describe):
            steps.append(replace(step, describe="it has no neighbour with a conditioner to join"))
        else:
            steps.append(step)
    return steps


def is_root(module: nn.Module) -> bool:
    """Whether `read` takes it."""
    return has_method(module, "forward", (_COMPOSED, _INVERSE, *_CONDITIONED))


def patches(module: nn.Module) -> dict[str, Any]:
    """The methods to set on ``module``."""
    if is_root(module):
        return {"forward": patch(transform_of, module, FlowRunner())}
    if has_method(module, "forward", [_FLOW]):
        return {"forward": patch(distribution_of, module, FlowRunner())}
    return {}


def sizes(transform: nn.Module) -> tuple[int, int | None]:
    """The features and the context's width."""
    layer: Any
    for layer in transform.modules():
        if (known := class_among(layer, _CONDITIONED)) is None:
            continue
        if not hasattr(layer, "hyper"):
            return len(layer.phi[0]), None
        weights = [each for each in layer.hyper.parameters() if each.dim() == 2]
        features = read = len(weights[-1]) // layer.total
        if path_of(known) == _COUPLING:
            features, read = len(layer.mask), len(layer.mask) - features
        return features, weights[0].shape[1] - read * (path_of(known) != _ELEMENTWISE) or None
    return 1, None


@outside_compiler
def transform_of(lazy: Any, runner: FlowRunner, c: Any = None) -> Any:
    """Stands in for a lazy transform's ``forward``."""
    parts = [] if must_run_as_is() else runner.current(lazy, _no_steps).noted(_grouped, lazy, True)
    if not any(isinstance(part, Group) for part in parts):
        return type(lazy).forward(lazy, c)
    from .zuko_objects import ComposedTransform, FusedTransform

    made = [FusedTransform(part, c) if isinstance(part, Group) else part(c) for part in parts]
    return made[0] if len(made) == 1 else ComposedTransform(*made)


@outside_compiler
def distribution_of(flow: Any, runner: FlowRunner, c: Any = None) -> Any:
    """Stands in for ``Flow.forward``."""
    if must_run_as_is() or not (c is None or isinstance(c, Tensor)):
        return type(flow).forward(flow, c)
    whole = runner.current(flow, _no_steps).noted(_read_flow, flow)
    if whole is None:
        return type(flow).forward(flow, c)
    from .zuko_objects import FusedFlow

    group, loc = whole
    return FusedFlow(group, flow.base, loc(), c)


def _no_steps(module: nn.Module, guard: Guard) -> list[FlowStep]:
    """The groups have the steps. This reading only notes which groups there are."""
    return []


def _read_flow(guard: Guard, flow: Any) -> tuple[Group, Callable[[], Tensor]] | None:
    """The one group and the base's mean, if that is all there is to ``flow``."""
    if not keeps_method(guard, flow, "forward", [_FLOW]):
        return None
    parts = _grouped(guard, guard.attribute(flow, "transform"), False)
    if len(parts) != 1 or not isinstance(parts[0], Group):
        return None
    loc = _standard_normal(guard, guard.attribute(flow, "base"))
    return None if loc is None else (parts[0], loc)


def _grouped(guard: Guard, lazy: Any, is_called: bool) -> list[Group | Leaf]:
    """Without a conditioner, leaves stay apart: they may work on more than vectors."""
    parts: list[Group | Leaf] = []
    leaves = _leaves(Leaf("", lazy, is_called=is_called), guard)
    for known, run in itertools.groupby(leaves, lambda leaf: callable(_step(leaf, guard).describe)):
        members = list(run)
        joins = known and any(class_among(leaf.module, _CONDITIONED) for leaf in members)
        parts += [Group(members)] if joins else members
    return parts


def _leaves(leaf: Leaf, guard: Guard) -> list[Leaf]:
    try:
        path = recognise(guard, leaf.module, (_COMPOSED, _INVERSE), hooks=not leaf.is_called)
    except UnfitError:
        return [leaf]
    if path == _INVERSE:
        return _leaves(Leaf(leaf.name, leaf.module.transform, not leaf.inverted), guard)
    guard.watch(leaf.module.transforms)
    members = [
        Leaf(f"{leaf.name}.{number}".lstrip("."), member, leaf.inverted)
        for number, member in enumerate(leaf.module.transforms)
    ]
    members = members[::-1] if leaf.inverted else members
    return [each for member in members for each in _leaves(member, guard)]


def _step(leaf: Leaf, guard: Guard) -> FlowStep:
    module, describe = leaf.module, None
    try:
        path = recognise(guard, module, _LAYERS, hooks=not leaf.is_called)
        if path in _CONDITIONED:
            _univariate(module)
        elif path == _UNCONDITIONAL and path_of(module.f) not in _UNCONDITIONALS:
            raise UnfitError(f"{getattr(module.f, '__name__', 'its function')} is unknown")
        describe = partial(_LAYERS[path], guard, module)
    except ValueError as error:
        reason = str(error)
    forward, inverse = (partial(_as_is, leaf._replace(inverted=flag)) for flag in (False, True))
    step = FlowStep(
        f"{leaf.name} {type(module).__name__}".strip(), module, forward, inverse, describe or reason
    )
    return step.inverted() if leaf.inverted else step


def _as_is(leaf: Leaf, x: Tensor, context: Any) -> tuple[Tensor, Tensor]:
    transform = leaf(context)
    y, log_det = transform.call_and_ladj(x)
    return y, log_det if transform.domain.event_dim else log_det.sum(-1)


def _standard_normal(guard: Guard, base: Any) -> Callable[[], Tensor] | None:
    """Where its mean comes from, if ``base`` makes the standard normal on vectors."""
    try:
        recognise(guard, base, ["zuko.lazy.UnconditionalDistribution"])
        if path_of(base.f) != "zuko.distributions.DiagNormal":
            return None
        names = _arguments(base, "loc", "scale")
        loc, scale = (guard.constant(base, name) for name in names)
    except UnfitError:
        return None
    is_standard = loc.ndim == 1 and not loc.any() and np.array_equal(scale, np.ones_like(loc))
    return source(base, names[0]) if is_standard else None


def _arguments(module: Any, *names: str) -> list[str]:
    """Under which names a ``Partial`` keeps these arguments, which must be all that it has."""
    if module._nargs > len(names) or set(module._keys) != set(names[module._nargs :]):
        raise UnfitError(f"it has other arguments than {', '.join(names)}")
    return [f"_{place}" if place < module._nargs else name for place, name in enumerate(names)]


def _univariate(layer: Any) -> tuple[Affine | Spline, int]:
    """The transform of a layer, and how many parameters are given."""
    function, options = split_keywords(layer.univariate)
    path, shapes = path_of(function), [tuple(shape) for shape in layer.shapes]
    slope = options.pop("slope", 1e-3)
    circular = path in (ZUKO_CIRCULAR_SPLINE, path_of(zuko_circular_spline))
    if circular or path in (ZUKO_SPLINE, path_of(zuko_spline)):
        bins, bound = (layer.total + 1) // 3, math.pi if circular else options.pop("bound", 5.0)
        check_bins(bins)
        fits = shapes in ([(bins,), (bins,), (bins - 1,)], [(3 * bins - 1,)])
        if fits and not options and not isinstance(bound, Tensor):
            return Spline(bins, Settings.clipped(float(bound), slope), circular), layer.total
    elif path == "zuko.transforms.MonotonicAffineTransform" and shapes == [(), ()] and not options:
        return Affine("exp", 1 / abs(math.log(slope))), 2
    elif path == "zuko.transforms.AdditiveTransform" and shapes == [()] and not options:
        return Affine(), 1
    raise UnfitError(f"{getattr(function, '__name__', 'its univariate transform')} is unknown")


def _conditioned(
    guard: Guard, layer: Any, context: int | None, reads: Any, targets: Any, passes: int = 1
) -> Layers:
    transform, given = _univariate(layer)
    count, targets = len(targets), tuple(targets)
    units = layers.in_blocks(count, [given] + [0] * (transform.parameters - given))
    found: Any
    if hasattr(layer, "hyper"):
        x, call = Input(tuple(reads), context or 0), partial(_hyper, layer.hyper)
        found = layers.conditioned(
            guard, None, transform, targets, units, x, layer.hyper, call, passes
        )
    else:
        guard.watch(layer.phi)
        groups = [source(layer.phi, str(place)) for place in range(len(layer.phi))]
        found = layers.constants(transform, targets, groups)
    return [found]


def _hyper(network: nn.Module, x: Tensor, context: Tensor | None) -> Tensor:
    return network(x if context is None else torch.cat([x, context], 1))


def _autoregressive(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    return _conditioned(guard, layer, context, range(features), range(features), layer.passes)


def _coupling(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    mask = guard.constant(layer, "mask")
    layers.check_features(features, len(mask))
    kept, targets = (np.flatnonzero(which).tolist() for which in (mask, ~mask))
    return _conditioned(guard, layer, context, kept, targets)


def _elementwise(guard: Guard, layer: Any, features: int, context: int | None) -> Layers:
    if hasattr(layer, "hyper") != (context is not None):
        raise UnfitError("it was made for another context")
    return _conditioned(guard, layer, context, (), range(features))


def _affine(guard: Guard, module: Any, features: int) -> Layers:
    loc, scale = _arguments(module, "loc", "scale")
    return [layers.pointwise(module, Affine("raw"), loc, scale, features)]


def _permutation(guard: Guard, module: Any, features: int) -> Layers:
    return [Permutation(layers.indices(guard, module, *_arguments(module, "order")))]


def _lu_linear(guard: Guard, module: Any, features: int) -> Layers:
    """One matrix holds both factors, and the diagonal is the lower one's."""
    both = Entries.of(source(module, *_arguments(module, "LU")))
    if both.index.shape != (features, features):
        raise UnfitError(f"its matrix does not fit {features} features")
    below, every = np.tri(features, k=-1, dtype=bool), tuple(range(features))
    lower, upper, diagonal = (
        Entries(both.source, both.size, index)
        for index in (
            *(np.where(on, both.index, ZERO) for on in (below, below.T)),
            both.index.diagonal().copy(),
        )
    )
    x = Input(every)
    return [
        Conditioned(Affine(), every, (Linear(x, upper),), layers.in_blocks(features, (1, 0))),
        Conditioned(
            Affine("raw"), every, (Linear(x, lower), diagonal), layers.in_blocks(features, (1, 1))
        ),
    ]


def _unconditional(guard: Guard, module: Any, features: int, context: int | None) -> Layers:
    return _UNCONDITIONALS[path_of(module.f)](guard, module, features)


_UNCONDITIONALS = {
    "torch.distributions.transforms.AffineTransform": _affine,
    _LU_LINEAR: _lu_linear,
    "zuko.transforms.PermutationTransform": _permutation,
}
_LAYERS: dict[str, Callable[..., Layers]] = {
    _AUTOREGRESSIVE: _autoregressive,
    _COUPLING: _coupling,
    _ELEMENTWISE: _elementwise,
    _UNCONDITIONAL: _unconditional,
    "sbi.utils.sbiutils.ZukoStandardizingTransform": sbi_standardizing,
}
