"""What a flow asks of each of its steps: event axes, shapes, domains and one call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints

from .conditioner import joins_context
from .context import call_in_rows, common_batch, takes_context, unwrap
from .coupling import Coupling
from .permutation import Permutation


def event_dims(step: Any, inverse: bool, context: Tensor | None = None) -> tuple[int, int]:
    """Return how many trailing axes ``step`` treats as one event, in its input and its output."""
    if isinstance(step, (Coupling, Permutation)):  # A module is slow to say what it lacks.
        return step.event_dim, step.event_dim
    if hasattr(step, "_event_axes"):
        before, after = step._event_axes(context if takes_context(step) else None)
    else:
        before = after = getattr(step, "event_dim", 1)
    return (after, before) if inverse else (before, after)


def support(step: Any, output: bool, dims: int) -> constraints.Constraint:
    """Return the domain or, for ``output``, the codomain of ``step``, with ``dims`` event axes."""
    if hasattr(step, "_support"):
        found = step._support(output)
    else:
        found = getattr(step, "codomain" if output else "domain", None)
    if not isinstance(found, constraints.Constraint):
        found = constraints.real
    return (
        constraints.independent(found, dims - found.event_dim) if dims > found.event_dim else found
    )


def map_shape(step: Any, shape: torch.Size, inverse: bool) -> torch.Size:
    """Return the shape that ``step`` makes of ``shape``, whatever its context adds."""
    method = getattr(step, "inverse_shape" if inverse else "forward_shape", None)
    return shape if method is None else torch.Size(method(shape))


def sum_trailing(tensor: Tensor, dims: int) -> Tensor:
    """Sum over the last ``dims`` axes, which may be none."""
    return tensor.flatten(-dims).sum(-1) if dims else tensor


def batch_for_rows(
    step: Any, x: Tensor, context: Tensor | None, dims: tuple[int, int]
) -> torch.Size | None:
    """Return the batch that ``x`` and ``context`` must be spread over before ``step`` gets them."""
    if context is None:
        return None
    batch = common_batch(x.shape[: x.dim() - dims[0]], context, dims[1])
    if batch is None:
        return None
    inner = unwrap(step)
    return None if isinstance(inner, Coupling) and joins_context(inner.conditioner) else batch


def call_step(
    step: Any, x: Tensor, context: Tensor | None, inverse: bool, dims: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return values and a log-det for each event. Events and contexts have ``dims`` axes."""
    call = partial(_call, step, inverse, dims[0])
    batch = batch_for_rows(step, x, context, dims)
    if batch is None or context is None:
        return call(x, context)
    return call_in_rows(call, (x, context), dims, batch)


def _call(
    step: Any, inverse: bool, event_dim: int, x: Tensor, context: Tensor | None
) -> tuple[Tensor, Tensor]:
    call = step.inverse if inverse else step
    result = call(x) if context is None else call(x, context=context)
    before, after = event_dims(step, inverse, context)
    if before > event_dim:
        raise ValueError(f"{_name(step)} has events of {before} axes, but its flow of {event_dim}")
    y, log_det = checked(step, result, after, event_dim - before)
    return y, sum_trailing(log_det, event_dim - before)


def checked(step: Any, result: Any, dims: int, summed: int = 0) -> tuple[Tensor, Tensor]:
    """Return the values and a log-det for each of their events, which have ``dims`` axes.

    The caller adds up the log-det's last ``summed`` axes.
    """
    if not isinstance(result, (tuple, list)) or len(result) != 2 or result[1] is None:
        raise TypeError(f"{_name(step)} must return values and a log-det")
    y, log_det = result
    if not isinstance(log_det, Tensor):
        log_det = y.new_full((), log_det)
    shape = y.shape[: max(y.dim() - dims, 0)]
    if log_det.shape == shape:
        return y, log_det
    pairs = zip(reversed(log_det.shape), reversed(shape), strict=False)
    fits = log_det.dim() <= len(shape) and all([own in (1, size) for own, size in pairs])
    # With axes left out, nothing says whether a module's log-det has been summed over them.
    ambiguous = summed and 0 < log_det.dim() < len(shape) and not _is_torch(step)
    if not fits or ambiguous:
        raise ValueError(
            f"{_name(step)} gave a log-det of shape {tuple(log_det.shape)} for "
            f"values of shape {tuple(y.shape)}. With event_dim={dims} it must have shape "
            f"{tuple(shape)}; set the module's event_dim to the number of axes that it sums over"
        )
    return y, log_det.expand(shape)


def _name(step: nn.Module) -> str:
    return type(step.transform if _is_torch(step) else unwrap(step)).__name__


def _is_torch(step: nn.Module) -> bool:
    return isinstance(getattr(step, "transform", None), Transform)
