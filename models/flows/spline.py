"""The rational-quadratic spline with parameters for each element."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.autograd import FusedOp, is_traced
from bridge.launch import DTYPE_NAME, run
from cupy_kernels.flows import spline
from cupy_kernels.flows.elementwise import Launches
from cupy_kernels.flows.spline import MAX_BINS, MIN_BINS, Settings
from cupy_kernels.runtime.device import get_device

from .sliced_gradient import are_slices, split_gradient
from .spline_formula import spline_formula
from .validation import FLOATS, HALVES, autocast_inputs, compute_type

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
    if results := _op.replayed((x, *groups), (bool(inverse), event_dims, False, *settings)):
        return results
    if not _is_ready(x, groups):
        x, groups = _make_ready(x, groups)
    rank = x.dim()
    if not 0 <= event_dims <= rank:
        raise ValueError(f"event_dims must be 0 to {rank} for this input, got {event_dims}")
    options = (bool(inverse), event_dims, _joins_gradients(groups), *settings)
    if not rank:  # The kernels' views have at least one axis.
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


def _is_ready(x: Tensor, groups: Sequence[Tensor]) -> bool:
    """Tell, at the least cost, whether the arguments are valid and need no conversion."""
    if not isinstance(x, Tensor):
        return False
    dtype, device = x.dtype, x.device
    for group in groups:
        if not isinstance(group, Tensor) or group.dtype != dtype or group.device != device:
            return False
    if dtype not in FLOATS or (dtype in HALVES and torch._C._is_any_autocast_enabled()):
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


def _formula(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count = len(rest) - 3 - len(Settings._fields)
    inverse, event_dims, _, *settings = rest[count:]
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
    shape, strides, start = widths.shape, widths.stride(), widths.data_ptr()
    step = shape[-1] * widths.itemsize
    adjacent = heights.data_ptr() == start + step and derivatives.data_ptr() == start + 2 * step
    if adjacent and strides == heights.stride() == derivatives.stride() == _packed(shape)[1]:
        return spline.PACKED
    return spline.STRIDED


@functools.lru_cache(maxsize=256)
def _packed(widths_shape: torch.Size) -> tuple[torch.Size, tuple[int, ...]]:
    """Return the shape and strides of the contiguous tensor that such widths are a slice of."""
    whole = torch.empty(*widths_shape[:-1], 3 * widths_shape[-1] - 1, device="meta")
    return whole.shape, whole.stride()


@functools.lru_cache(maxsize=1024)
def _plan_for(
    shape: torch.Size,
    groups: int,
    dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    layout: str,
    options: tuple[Any, ...],
    device: int,
) -> Launches:
    inverse, event_dims, _, *settings = options
    bins = (shape[-1] + 1) // 3 if groups == 1 else shape[-1]
    dtypes = DTYPE_NAME[dtype], DTYPE_NAME[parameter_dtype]
    problem = shape[:-1], event_dims, bins, *dtypes, layout, inverse, Settings(*settings)
    return spline.plan(*problem, get_device(device))


def _plan(tensors: Sequence[Tensor], options: tuple[Any, ...]) -> tuple[Launches, Sequence[Any]]:
    """Return the launches, and the input and parameter arguments that both start with."""
    x, first, groups = tensors[0], tensors[1], tensors[1:]
    layout = _layout(groups)
    launches = _plan_for(
        first.shape, len(groups), x.dtype, first.dtype, layout, options, x.get_device()
    )
    if layout == spline.PACKED:
        whole = first if len(groups) == 1 else first.as_strided(*_packed(first.shape))
        return launches, (x, whole, None, None)
    return launches, (x, first, first, first) if len(groups) == 1 else tensors


def _allocate(tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> tuple[Tensor, ...]:
    x, event_dims = tensors[0], options[1]
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    return y, x.new_empty(size=x.shape[:-event_dims]) if event_dims else torch.empty_like(y)


def _forward(
    tensors: Sequence[Tensor], options: tuple[Any, ...], outputs: Sequence[Tensor]
) -> None:
    launches, inputs = _plan(tensors, options)
    run_forward(launches, outputs[1], *inputs, *outputs)


def _backward(
    tensors: Sequence[Tensor],
    options: tuple[Any, ...],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    launches, inputs = _plan(tensors, options)
    x, joined = tensors[0], options[2] and inputs[2] is None
    grad_x = x.new_empty(size=x.shape) if needs[0] else None
    packed = None
    groups: list[Tensor | None] = [None] * 3
    if joined or (len(tensors) == 2 and needs[1]):
        packed = inputs[1].new_empty(size=inputs[1].shape)
    elif len(tensors) == 4:
        groups = [
            tensors[i].new_empty(size=tensors[i].shape) if needs[i] else None for i in (1, 2, 3)
        ]
    upstream = grads[0], grads[1].flatten()
    run(launches.backward, *inputs, *upstream, grad_x, *groups, packed, *launches.structs)
    if joined and packed is not None:
        return [grad_x, *split_gradient(packed, [tensor.shape[-1] for tensor in tensors[1:]])]
    return [grad_x, packed] if len(tensors) == 2 else [grad_x, *groups]


_op = FusedOp(
    "rq_spline", formula=_formula, allocate=_allocate, forward=_forward, backward=_backward
)
