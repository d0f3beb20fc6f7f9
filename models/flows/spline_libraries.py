"""Puts the spline kernel into zuko and nflows flows, whose parameters stay as they are."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributions import Transform

from bridge.ops.spline import Settings

from .origin import package_of, path_of
from .spline import apply_spline, check_bins
from .transform import SplineTransform

Module = TypeVar("Module", bound=nn.Module)
Changes = dict[str, Any]  # The attributes to set on a layer.


def fuse_splines(flow: Module) -> Module:
    """Make the rational-quadratic splines in a zuko or nflows ``flow`` run in our kernel.

    The flow is changed in place and returned; its ``state_dict`` is the same. If it has no such
    spline, or one that the kernel cannot compute, this raises and changes nothing.
    """
    found = []
    for name, module in flow.named_modules():
        try:
            changes = _zuko_changes(module) or _nflows_changes(module)
        except ValueError as error:
            raise ValueError(f"cannot fuse {name or type(module).__name__}: {error}") from None
        if changes is not None:
            found.append((module, changes))
    if not found:
        raise ValueError(
            f"{type(flow).__name__} has no rational-quadratic spline of zuko or nflows"
        )
    for module, changes in found:
        vars(module).update(changes)
    return flow


def is_fused_spline(value: Any) -> bool:
    """Whether this attribute of an nflows layer is a method that `fuse_splines` has set."""
    return isinstance(value, partial) and value.func in _NFLOWS_METHODS.values()


def unfuse_splines(layer: Any) -> None:
    """Undo what `fuse_splines` did to this one layer, if anything."""
    for name, value in list(vars(layer).items()):
        ours = value.func if isinstance(value, partial) else None
        if ours in _NFLOWS_METHODS.values():
            del vars(layer)[name]
        elif ours in _ZUKO_SPLINES.values():
            from zuko.flows.spline import CircularRQSTransform, MonotonicRQSTransform

            theirs = MonotonicRQSTransform if ours is zuko_spline else CircularRQSTransform
            layer.univariate = partial(theirs, **value.keywords)
            if len(layer.shapes) == 1:
                bins = (layer.shapes[0][0] + 1) // 3
                layer.shapes = [(bins,), (bins,), (bins - 1,)]


def zuko_spline(*parameters: Tensor, bound: float = 5.0, slope: float = 1e-3) -> Transform:
    """Stand in for ``zuko.transforms.MonotonicRQSTransform``."""
    transform = SplineTransform(*parameters, bound=bound, cache_size=0)
    transform.settings = Settings.clipped(float(bound), slope)
    return transform


def zuko_circular_spline(*parameters: Tensor, slope: float = 1e-3) -> Transform:
    """Stand in for ``zuko.flows.spline.CircularRQSTransform``."""
    from zuko.transforms import CircularShiftTransform, ComposedTransform

    spline = zuko_spline(*parameters, bound=math.pi, slope=slope)
    return ComposedTransform(CircularShiftTransform(bound=math.pi), spline)


ZUKO_CIRCULAR_SPLINE = "zuko.flows.spline.CircularRQSTransform"
ZUKO_SPLINE = "zuko.transforms.MonotonicRQSTransform"
_ZUKO_SPLINES: dict[str, Callable[..., Transform]] = {
    ZUKO_SPLINE: zuko_spline,
    ZUKO_CIRCULAR_SPLINE: zuko_circular_spline,
}


def split_keywords(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function in a ``partial`` of keywords alone, and a copy of those."""
    if isinstance(function, partial) and not function.args:
        return function.func, dict(function.keywords)
    return function, {}


def _check_bound(bound: Any) -> None:
    if isinstance(bound, Tensor) and bound.requires_grad:
        raise ValueError("its bound is trained, and the kernel gives that no gradient")


def _zuko_changes(layer: Any) -> Changes | None:
    univariate, keywords = split_keywords(vars(layer).get("univariate"))
    if univariate in _ZUKO_SPLINES.values():
        return {"univariate": layer.univariate}
    if (ours := _ZUKO_SPLINES.get(path_of(univariate))) is None:
        return None
    bins = layer.shapes[0][-1]
    check_bins(bins)
    _check_bound(keywords.get("bound"))
    options = {key: keywords[key] for key in ("bound", "slope") if key in keywords}
    changes: Changes = {"univariate": partial(ours, **options)}
    methods = [getattr(layer, name) for name in ("forward", "meta") if hasattr(layer, name)]
    is_zukos = all(package_of(getattr(each, "__func__", None)) == "zuko" for each in methods)
    if hasattr(layer, "hyper") and is_zukos:
        # The layer then hands over its network's output whole, and gets one gradient back.
        changes["shapes"] = [(3 * bins - 1,)]
    return changes


def check_nflows_spline(layer: Any, bins: int) -> None:
    """Refuse a spline of nflows, or of a library that took it over, that the kernels lack."""
    if layer.tails != "linear":
        raise ValueError(f"its tails are {layer.tails!r}, and the kernel has only tails='linear'")
    _check_bound(layer.tail_bound)
    check_bins(bins)
    if bins * max(layer.min_bin_width, layer.min_bin_height) > 1:
        raise ValueError(f"the minimal bin size is too large for {bins} bins")


def nflows_settings(layer: Any, hidden: int) -> Settings:
    """nflows divides width and height logits by the root of its network's ``hidden`` size."""
    return Settings(
        float(layer.tail_bound),
        float(hidden) ** -0.5,
        float(layer.min_bin_width),
        float(layer.min_bin_height),
        float(layer.min_derivative),
    )


def nflows_coupling(
    layer: Any, inputs: Tensor, transform_params: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Stand in for ``PiecewiseRationalQuadraticCouplingTransform._piecewise_cdf``."""
    net = layer.transform_net
    hidden = getattr(net, "hidden_features", getattr(net, "hidden_channels", 1))
    return apply_spline(inputs, [transform_params], inverse, 0, nflows_settings(layer, hidden))


def nflows_autoregressive(
    layer: Any, inputs: Tensor, autoregressive_params: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Stand in for ``MaskedPiecewiseRationalQuadraticAutoregressiveTransform._elementwise``."""
    hidden = getattr(layer.autoregressive_net, "hidden_features", 1)
    parameters = autoregressive_params.view(*inputs.shape, 3 * layer.num_bins - 1)
    return apply_spline(inputs, [parameters], inverse, 1, nflows_settings(layer, hidden))


def nflows_unconditional(
    layer: Any, inputs: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Stand in for ``PiecewiseRationalQuadraticCDF._spline``."""
    groups = [layer.unnormalized_widths, layer.unnormalized_heights, layer.unnormalized_derivatives]
    return apply_spline(inputs, groups, inverse, inputs.dim() - 1, nflows_settings(layer, 1))


_NFLOWS_METHODS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "coupling.PiecewiseRationalQuadraticCouplingTransform._piecewise_cdf": nflows_coupling,
    "autoregressive.MaskedPiecewiseRationalQuadraticAutoregressiveTransform._elementwise": (
        nflows_autoregressive
    ),
    "nonlinearities.PiecewiseRationalQuadraticCDF._spline": nflows_unconditional,
}


def _nflows_changes(layer: Any) -> Changes | None:
    for path, replacement in _NFLOWS_METHODS.items():
        method = path.rpartition(".")[2]
        # A layer with a method of its own computes something else, and is left alone.
        if path_of(getattr(type(layer), method, None)) != f"nflows.transforms.{path}":
            continue
        if method in vars(layer) and not is_fused_spline(vars(layer)[method]):
            continue
        bins = getattr(layer, "num_bins", None) or layer.unnormalized_widths.shape[-1]
        check_nflows_spline(layer, bins)
        return {method: partial(replacement, layer)}
    return None
