"""Puts the spline kernel into zuko and nflows flows, whose parameters stay as they are."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributions import Transform

from bridge.ops.spline import Settings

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


def _origin(thing: Any) -> tuple[str, str]:
    """Name a class or function by package and name, so that neither library has to be imported."""
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return package, getattr(thing, "__qualname__", "")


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


_ZUKO_SPLINES: dict[tuple[str, str], Callable[..., Transform]] = {
    ("zuko", "MonotonicRQSTransform"): zuko_spline,
    ("zuko", "CircularRQSTransform"): zuko_circular_spline,
}


def _zuko_changes(layer: Any) -> Changes | None:
    univariate, keywords = vars(layer).get("univariate"), {}
    if isinstance(univariate, partial) and not univariate.args:
        keywords, univariate = univariate.keywords, univariate.func
    if univariate in _ZUKO_SPLINES.values():
        return {"univariate": layer.univariate}
    if _origin(univariate) not in _ZUKO_SPLINES:
        return None
    bins = layer.shapes[0][-1]
    check_bins(bins)
    options = {key: keywords[key] for key in ("bound", "slope") if key in keywords}
    changes: Changes = {"univariate": partial(_ZUKO_SPLINES[_origin(univariate)], **options)}
    if hasattr(layer, "hyper"):
        # The layer then hands over its network's output whole, and gets one gradient back.
        changes["shapes"] = [(3 * bins - 1,)]
    return changes


def _nflows_apply(
    layer: Any, x: Tensor, groups: list[Tensor], inverse: bool, event_dims: int, hidden: int = 1
) -> tuple[Tensor, Tensor]:
    settings = Settings(
        float(layer.tail_bound),
        hidden**-0.5,  # nflows divides width and height logits by the root of the hidden size.
        float(layer.min_bin_width),
        float(layer.min_bin_height),
        float(layer.min_derivative),
    )
    return apply_spline(x, groups, inverse, event_dims, settings)


def nflows_coupling(
    layer: Any, inputs: Tensor, transform_params: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Stand in for ``PiecewiseRationalQuadraticCouplingTransform._piecewise_cdf``."""
    net = layer.transform_net
    hidden = getattr(net, "hidden_features", getattr(net, "hidden_channels", 1))
    return _nflows_apply(layer, inputs, [transform_params], inverse, 0, hidden)


def nflows_autoregressive(
    layer: Any, inputs: Tensor, autoregressive_params: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Stand in for ``MaskedPiecewiseRationalQuadraticAutoregressiveTransform._elementwise``."""
    hidden = getattr(layer.autoregressive_net, "hidden_features", 1)
    parameters = autoregressive_params.view(*inputs.shape, 3 * layer.num_bins - 1)
    return _nflows_apply(layer, inputs, [parameters], inverse, 1, hidden)


def nflows_unconditional(
    layer: Any, inputs: Tensor, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Stand in for ``PiecewiseRationalQuadraticCDF._spline``."""
    groups = [layer.unnormalized_widths, layer.unnormalized_heights, layer.unnormalized_derivatives]
    return _nflows_apply(layer, inputs, groups, inverse, inputs.dim() - 1)


_NFLOWS_METHODS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "PiecewiseRationalQuadraticCouplingTransform._piecewise_cdf": nflows_coupling,
    "MaskedPiecewiseRationalQuadraticAutoregressiveTransform._elementwise": nflows_autoregressive,
    "PiecewiseRationalQuadraticCDF._spline": nflows_unconditional,
}


def _nflows_changes(layer: Any) -> Changes | None:
    for qualified, replacement in _NFLOWS_METHODS.items():
        method = qualified.partition(".")[2]
        # A subclass with a method of its own computes something else, and is left alone.
        if _origin(getattr(type(layer), method, None)) != ("nflows", qualified):
            continue
        if layer.tails != "linear":
            raise ValueError(f"the kernel has only tails='linear', got tails={layer.tails!r}")
        bins = getattr(layer, "num_bins", None) or layer.unnormalized_widths.shape[-1]
        check_bins(bins)
        if bins * max(layer.min_bin_width, layer.min_bin_height) > 1:
            raise ValueError(f"the minimal bin size is too large for {bins} bins")
        return {method: partial(replacement, layer)}
    return None
