"""The rational-quadratic spline with parameters for each element, and its argument checks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bridge.internals import is_any_autocast_enabled, is_traced
from bridge.ops.sliced_gradient import are_slices
from bridge.ops.spline import MAX_BINS, MIN_BINS, Settings, spline_op
from bridge.tensors import FLOATS, HALVES

from .validation import autocast_inputs, check_floating

# With fewer width logits than this, joining three gradients costs less than avoiding it.
FEWEST_JOINED_WIDTHS = 2**20


def rq_spline(
    x: Tensor,
    widths: Tensor,
    heights: Tensor,
    derivatives: Tensor,
    bound: float = 3.0,
    inverse: bool = False,
    convention: str = "nflows",
    *,
    event_dims: int = 0,
) -> tuple[Tensor, Tensor]:
    """Apply a monotone rational-quadratic spline (Durkan and others, 2019) to each element.

    In a bin from (x0, y0) of width W and height H, with s = H/W and t = (x - x0)/W,

        y = y0 + H (s t² + d0 t (1 - t)) / (s + (d0 + d1 - 2 s) t (1 - t)).

    Outside ``(-bound, bound)`` it is the identity. Arguments may have any strides, and their
    leading axes broadcast.

    Args:
        x: ``(...)``.
        widths: ``(..., K)`` unconstrained bin widths, for 2 to 64 bins.
        heights: ``(..., K)`` unconstrained bin heights.
        derivatives: ``(..., K - 1)`` unconstrained derivatives at the inner knots.
        bound: Half the length of the interval that the spline covers.
        inverse: Apply the inverse map.
        convention: ``"nflows"`` or ``"zuko"``: whose rule turns the parameters into knots.
        event_dims: Sum the log-det over this many trailing axes.

    Returns:
        The values, and the log-det of the map that was applied.
    """
    settings = settings_for(convention, bound)
    return apply_spline(x, (widths, heights, derivatives), inverse, event_dims, settings)


def packed_rq_spline(
    x: Tensor,
    parameters: Tensor,
    bound: float = 3.0,
    inverse: bool = False,
    convention: str = "nflows",
    *,
    event_dims: int = 0,
) -> tuple[Tensor, Tensor]:
    """:func:`rq_spline` with widths, heights and derivatives side by side in ``(..., 3K - 1)``.

    This is the form in which a conditioner gives them. Their gradient is written as one tensor,
    where autograd would have to join those of three slices.
    """
    return apply_spline(x, (parameters,), inverse, event_dims, settings_for(convention, bound))


def settings_for(convention: str, bound: float) -> Settings:
    """Return the settings of a named convention."""
    if not 0 < bound < math.inf:
        raise ValueError(f"bound must be positive and finite, got {bound}")
    if convention == "nflows":
        return Settings(float(bound))
    if convention == "zuko":
        return Settings.clipped(float(bound))
    raise ValueError(f"convention must be 'nflows' or 'zuko', got {convention!r}")


def check_bins(bins: int) -> None:
    """Refuse a number of bins that the kernels do not take."""
    if not MIN_BINS <= bins <= MAX_BINS:
        raise ValueError(f"a spline has {MIN_BINS} to {MAX_BINS} bins, got {bins}")


def apply_spline(
    x: Tensor, groups: Sequence[Tensor], inverse: bool, event_dims: int, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Check and apply a spline whose parameters come as three ``groups``, or packed as one."""
    if results := spline_op.replayed((x, *groups), (bool(inverse), event_dims, False, *settings)):
        return results
    if not _is_ready(x, groups):
        x, groups = _make_ready(x, groups)
    rank = x.dim()
    if not 0 <= event_dims <= rank:
        raise ValueError(f"event_dims must be 0 to {rank} for this input, got {event_dims}")
    options = (bool(inverse), event_dims, _joins_gradients(groups), *settings)
    if not rank:  # The kernels' views have at least one axis.
        y, log_det = spline_op([tensor.unsqueeze(0) for tensor in (x, *groups)], options)
        return y[0], log_det[0]
    y, log_det = spline_op((x, *groups), options)
    return y, log_det


def _is_ready(x: Tensor, groups: Sequence[Tensor]) -> bool:
    """Tell, at the least cost, whether the arguments are valid and need no conversion."""
    if not isinstance(x, Tensor):
        return False
    dtype, device = x.dtype, x.device
    for group in groups:
        if not isinstance(group, Tensor) or group.dtype != dtype or group.device != device:
            return False
    if dtype not in FLOATS or (dtype in HALVES and is_any_autocast_enabled()):
        return False
    shape = groups[0].shape
    if shape != (*x.shape, size := shape[-1] if shape else 0):
        return False
    if len(groups) == 1:
        return size % 3 == 2 and MIN_BINS <= (size + 1) // 3 <= MAX_BINS
    matches = groups[1].shape == shape and groups[2].shape == (*x.shape, size - 1)
    return matches and MIN_BINS <= size <= MAX_BINS


def _make_ready(x: Tensor, groups: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    _check_groups(x, groups)
    x, groups = _promote(autocast_inputs(x)[0], groups)
    if any([group.shape[:-1] != x.shape for group in groups]):
        return _broadcast(x, groups)
    return x, groups


def _joins_gradients(groups: Sequence[Tensor]) -> bool:
    """Tell whether to write the gradients of three slices as one. Compilers see to that."""
    if len(groups) == 1 or torch.compiler.is_compiling() or is_traced():
        return False
    return groups[0].numel() >= FEWEST_JOINED_WIDTHS and are_slices(groups)


def _check_groups(x: Tensor, groups: Sequence[Tensor]) -> None:
    if len(groups) == 1:
        check_floating(x=x, parameters=groups[0])
        if groups[0].dim() == 0 or groups[0].shape[-1] % 3 != 2:
            raise ValueError(f"parameters must be (..., 3K - 1), got {tuple(groups[0].shape)}")
        check_bins((groups[0].shape[-1] + 1) // 3)
        return
    widths, heights, derivatives = groups
    check_floating(x=x, widths=widths, heights=heights, derivatives=derivatives)
    bins, height_bins, knots = [group.shape[-1] if group.dim() else 0 for group in groups]
    if height_bins != bins or knots != bins - 1:
        raise ValueError(
            "widths and heights must be (..., K) and derivatives (..., K - 1), got "
            + ", ".join(str(tuple(group.shape)) for group in groups)
        )
    check_bins(bins)


def _promote(x: Tensor, groups: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Widen ``x`` to the result's dtype. Narrower parameters, as autocast gives, stay in place."""
    dtype = groups[0].dtype
    for group in groups:
        dtype = torch.promote_types(dtype, group.dtype)
    return x.to(torch.promote_types(x.dtype, dtype)), [group.to(dtype) for group in groups]


def _broadcast(x: Tensor, groups: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    try:
        shape = torch.broadcast_shapes(x.shape, *[group.shape[:-1] for group in groups])
    except RuntimeError:
        raise ValueError(
            f"x of shape {tuple(x.shape)} does not broadcast with the leading axes of parameters "
            "of shape " + ", ".join(str(tuple(group.shape)) for group in groups)
        ) from None
    return x.expand(shape), [group.expand(*shape, group.shape[-1]) for group in groups]
