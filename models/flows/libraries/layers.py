"""Descriptions of the layers that several libraries have. normflows took many from nflows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from bridge.ops.flow_description import (
    ZERO,
    Affine,
    Conditioned,
    Entries,
    Indices,
    Input,
    Layer,
    Permutation,
    Spline,
    elementwise,
    lower_upper,
)
from bridge.ops.flow_guard import Guard, UnfitError, source
from bridge.ops.flow_networked import Networked

from ..spline_libraries import check_nflows_spline, nflows_settings
from .known import recognise
from .networks import Reader, is_pure

_SPLINE_CDFS = (
    "nflows.transforms.nonlinearities.PiecewiseRationalQuadraticCDF",
    "normflows.flows.neural_spline.coupling.PiecewiseRationalQuadraticCDF",
)


def check_features(features: int, expected: int) -> None:
    if features != expected:
        raise UnfitError(f"it takes {expected} features, not {features}")


def interleaved(targets: int, parameters: int) -> Indices:
    """The units of a head that has each target's parameters together."""
    return np.arange(targets * parameters).reshape(targets, parameters)


def in_blocks(targets: int, widths: Sequence[int]) -> Indices:
    """The units of a head with a block for each group of parameters. A width of 0 is one `ZERO`."""
    starts = np.cumsum([0, *widths[:-1]]) * targets
    blocks = zip(starts, widths, strict=True)
    return np.hstack(
        [at + interleaved(targets, n) if n else np.full((targets, 1), ZERO) for at, n in blocks]
    )


def conditioned(
    guard: Guard,
    context: int | None,
    transform: Affine | Spline,
    targets: Sequence[int],
    units: Indices,
    x: Input,
    network: Any,
    call: Callable[[Tensor, Any], Tensor],
    passes: int = 1,
) -> Networked:
    """A layer whose parameters ``network`` makes of ``x``. ``call`` does that in torch."""
    described: Conditioned | str
    try:
        head = Reader(guard, context).head(network, x)
        if head.width != (units != ZERO).sum():
            raise UnfitError(f"its {head.width} results do not fit {len(targets)} features")
        described = Conditioned(transform, tuple(targets), (head,), units)
    except ValueError as error:
        described = str(error)
    return Networked(
        transform,
        targets=tuple(targets),
        units=units,
        reads=x.features,
        network=call,
        described=described,
        is_pure=is_pure(guard, network),
        passes=passes,
    )


def vector(module: nn.Module, name: str, features: int) -> Entries:
    """A tensor that is added to rows, or multiplies them: one number, or one for each feature."""
    fetch = source(module, name)
    shape = tuple(fetch().shape)
    if shape in ((features,), (1, features)):
        return Entries(fetch, features, np.arange(features))
    if math.prod(shape) != 1 or len(shape) > 2:
        raise UnfitError(f"its {name} of shape {shape} does not fit {features} features")
    return Entries.of(lambda: fetch().reshape(1).repeat(features))


def pointwise(module: nn.Module, affine: Affine, shift: str, scale: str, features: int) -> Layer:
    return elementwise(affine, vector(module, shift, features), vector(module, scale, features))


def indices(guard: Guard, module: nn.Module, name: str) -> tuple[int, ...]:
    return tuple(guard.constant(module, name).tolist())


def permutation(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    if layer._dim != 1:
        raise UnfitError(f"it permutes axis {layer._dim}")
    return [Permutation(indices(guard, layer, "_permutation"))]


def lu_linear(guard: Guard, layer: Any, features: int, context: int | None) -> list[Layer]:
    check_features(features, layer.features)
    factors = []
    for side in ("lower", "upper"):
        entries = Entries.of(source(layer, f"{side}_entries"))
        index = np.full((features, features), ZERO)
        index[tuple(getattr(layer, f"{side}_indices"))] = entries.index
        factors.append(Entries(entries.source, entries.size, index))
    diagonal, bias = (
        vector(layer, name, features) for name in ("unconstrained_upper_diag", "bias")
    )
    scale = Affine("softplus", floor=float(layer.eps))
    return lower_upper(factors[0], factors[1], diagonal, scale, bias)


def spline_of(guard: Guard, layer: Any, bins: int, *sizes: str, network: Any = None) -> Spline:
    """Logits are divided by the root of the first of these ``sizes`` that ``network`` has."""
    check_nflows_spline(layer, bins)
    if isinstance(layer.tail_bound, Tensor):
        raise UnfitError("its tail_bound is a tensor")
    hidden = next(filter(None, (guard.attribute(network, size) for size in sizes)), 1)
    return Spline(bins, nflows_settings(layer, hidden))


def constants(transform: Affine | Spline, targets: Sequence[int], sources: Sequence[Any]) -> Layer:
    """A layer without a conditioner. Each tensor has a row of parameters for each target."""
    if any(tuple(fetch().shape[:1]) != (len(targets),) or fetch().dim() > 2 for fetch in sources):
        raise UnfitError(f"its parameters do not fit {len(targets)} features")
    head = tuple(Entries(fetch, fetch().numel(), np.arange(fetch().numel())) for fetch in sources)
    widths = [part.width // len(targets) for part in head]
    widths += [0] * (transform.parameters - sum(widths))
    return Conditioned(transform, tuple(targets), head, in_blocks(len(targets), widths))


def spline_cdf(guard: Guard, layer: Any, targets: Sequence[int]) -> Layer:
    groups = [source(layer, f"unnormalized_{of}") for of in ("widths", "heights", "derivatives")]
    return constants(spline_of(guard, layer, groups[0]().shape[-1]), targets, groups)


def coupling(
    guard: Guard,
    layer: Any,
    features: int,
    context: int | None,
    transform: Affine | Spline,
    units: Any,
) -> list[Layer | Networked]:
    """``units`` lays out the parameters of a number of targets."""
    check_features(features, layer.features)
    kept, targets = (indices(guard, layer, f"{of}_features") for of in ("identity", "transform"))
    if not targets or sorted((*kept, *targets)) != list(range(features)):
        raise UnfitError("its mask does not split the features")
    net = layer.transform_net
    layers: list[Layer | Networked] = [
        conditioned(guard, context, transform, targets, units(len(targets)), Input(kept), net, net)
    ]
    if layer.unconditional_transform is not None:
        recognise(guard, layer.unconditional_transform, _SPLINE_CDFS)
        layers += [spline_cdf(guard, layer.unconditional_transform, kept)] if kept else []
    return layers


def spline_coupling(guard: Guard, layer: Any, features: int, context: int | None) -> list[Any]:
    sizes = "hidden_features", "hidden_channels"
    spline = spline_of(guard, layer, layer.num_bins, *sizes, network=layer.transform_net)
    return coupling(
        guard, layer, features, context, spline, lambda n: interleaved(n, spline.parameters)
    )


def autoregressive(
    guard: Guard, layer: Any, features: int, context: int | None, transform: Affine | Spline
) -> list[Networked]:
    """An affine layer's scale comes before its shift."""
    units = interleaved(features, transform.parameters)
    units = units[:, ::-1].copy() if isinstance(transform, Affine) else units
    net, every = layer.autoregressive_net, tuple(range(features))
    return [conditioned(guard, context, transform, every, units, Input(every), net, net, features)]


def spline_autoregressive(
    guard: Guard, layer: Any, features: int, context: int | None
) -> list[Any]:
    net = layer.autoregressive_net
    spline = spline_of(guard, layer, layer.num_bins, "hidden_features", network=net)
    return autoregressive(guard, layer, features, context, spline)


def sizes_in(flow: nn.Module) -> tuple[int, int | None]:
    """The features and the context's width, as the layers of nflows or normflows give them away."""
    features: list[Any] = []
    context: list[Any] = []
    module: Any
    for module in flow.modules():
        features += [getattr(module, name, None) for name in ("features", "num_channels")]
        if hasattr(getattr(module, "initial_layer", None), "mask"):
            features.append(module.initial_layer.in_features - hasattr(module, "output_multiplier"))
        for name in ("context_layer", "spline_predictor"):
            layers = getattr(module, name).modules() if hasattr(module, name) else ()
            context += [layer.in_features for layer in layers if isinstance(layer, nn.Linear)]
        context.append(getattr(module, "context_features", None))
    tensors = (*flow.buffers(), *flow.parameters())
    features += [tensor.numel() for tensor in tensors if tensor.dim()]
    widths = (size for size in context if isinstance(size, int))
    return next((size for size in features if isinstance(size, int)), 1), next(widths, None)
