"""The rational-quadratic spline with parameters for each element."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.autograd import FusedOp
from bridge.launch import DTYPE_NAME, device_of, run, strided
from cupy_kernels.flows import spline
from cupy_kernels.flows.spline import MAX_BINS, MIN_BINS, Launches, Settings

from .spline_formula import spline_formula
from .validation import FLOATS, autocast_inputs, compute_type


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


def check_floating(**tensors: Tensor) -> None:
    """Refuse arguments that are not floating-point tensors on one device."""
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a floating-point tensor, got {found}")
        if device is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")
        device = tensor.device


def apply_spline(
    x: Tensor, groups: Sequence[Tensor], inverse: bool, event_dims: int, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Check and apply a spline whose parameters come as three ``groups``, or packed as one."""
    _check_groups(x, groups)
    (x,) = autocast_inputs(x)
    if any([group.dtype != x.dtype for group in groups]):
        x, groups = _promote(x, groups)
    shape = x.shape
    if any([group.shape[:-1] != shape for group in groups]):
        x, groups = _broadcast(x, groups)
        shape = x.shape
    if not 0 <= event_dims <= len(shape):
        raise ValueError(f"event_dims must be 0 to {len(shape)} for this input, got {event_dims}")
    options = (bool(inverse), event_dims, *settings)
    if not shape:  # The kernels' views have at least one axis.
        y, log_det = _op([tensor.unsqueeze(0) for tensor in (x, *groups)], options)
        return y[0], log_det[0]
    y, log_det = _op((x, *groups), options)
    return y, log_det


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


def split_packed(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the widths, heights and derivatives in ``(..., 3K - 1)`` parameters."""
    bins = (parameters.shape[-1] + 1) // 3
    widths, heights, derivatives = parameters.split([bins, bins, bins - 1], dim=-1)
    return widths, heights, derivatives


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


def _formula(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count = len(rest) - 2 - len(Settings._fields)
    inverse, event_dims, *settings = rest[count:]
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
    *shape, bins = widths.shape
    strides, start, step = widths.stride(), widths.data_ptr(), bins * widths.itemsize
    if heights.data_ptr() != start + step or derivatives.data_ptr() != start + 2 * step:
        return spline.STRIDED
    if not strides == heights.stride() == derivatives.stride():
        return spline.STRIDED
    expected = 1
    for size, stride in zip((3 * bins - 1, *reversed(shape)), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return spline.STRIDED
        expected *= size
    return spline.PACKED


def _plan(tensors: Sequence[Tensor], options: Sequence[Any]) -> tuple[Launches, list[Any]]:
    """Return the launches, and the input and parameter arguments that both start with."""
    x, *groups = tensors
    inverse, event_dims, *settings = options
    packed, first = len(groups) == 1, groups[0]
    launches = spline.plan(
        x.shape,
        event_dims,
        (first.shape[-1] + 1) // 3 if packed else first.shape[-1],
        DTYPE_NAME[x.dtype],
        DTYPE_NAME[first.dtype],
        _layout(groups),
        inverse,
        Settings(*settings),
        device_of(x),
    )
    return launches, [strided(tensor) for tensor in (x, *(groups * 3 if packed else groups))]


def _allocate(tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> tuple[Tensor, ...]:
    x, event_dims = tensors[0], options[1]
    return x.new_empty(x.shape), x.new_empty(x.shape[: x.dim() - event_dims])


def _forward(tensors: Sequence[Tensor], options: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    launches, inputs = _plan(tensors, options)
    run_forward(launches, outputs[1], *inputs, *outputs)


def _backward(
    tensors: Sequence[Tensor],
    options: Sequence[Any],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    launches, inputs = _plan(tensors, options)
    found = [t.new_empty(t.shape) if need else None for t, need in zip(tensors, needs, strict=True)]
    # grad_x, grad_widths, grad_heights, grad_derivatives, grad_packed
    targets = (*found, None) if len(found) == 4 else (found[0], None, None, None, found[1])
    upstream = strided(grads[0]), strided(grads[1].reshape(-1))
    run(launches.backward, *inputs, *upstream, *targets, *launches.structs)
    return found


_op = FusedOp(
    "rq_spline", formula=_formula, allocate=_allocate, forward=_forward, backward=_backward
)
