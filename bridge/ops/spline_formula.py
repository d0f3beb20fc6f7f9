"""The rational-quadratic spline in plain torch: for CPU tensors and for second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.flows.spline import Settings


def spline_formula(
    x: Tensor,
    widths: Tensor,
    heights: Tensor,
    derivatives: Tensor,
    inverse: bool,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """Return the values and the log-det of each element, in the arguments' dtype.

    ``x`` is ``(...)``, ``widths`` and ``heights`` are ``(..., K)``, ``derivatives`` ``(..., K-1)``.
    """
    tails = x.abs() >= settings.bound
    # Tails go through the spline as 0, which keeps the gradients of the unused branch finite.
    inside = x.masked_fill(tails, 0).unsqueeze(-1)
    x_knots, widths = _knots(widths, settings.min_width, settings)
    y_knots, heights = _knots(heights, settings.min_height, settings)
    if settings.slope:
        derivatives = soft_clip(derivatives, settings.clip).exp()
    else:
        derivatives = settings.min_derivative - F.logsigmoid(-derivatives)
    derivatives = F.pad(derivatives, (1, 1), value=1.0)

    index = ((y_knots if inverse else x_knots)[..., 1:] <= inside).sum(-1, keepdim=True)
    x0, width = x_knots.gather(-1, index), widths.gather(-1, index)
    y0, height = y_knots.gather(-1, index), heights.gather(-1, index)
    d0, d1 = derivatives.gather(-1, index), derivatives.gather(-1, index + 1)
    s = height / width

    if inverse:
        t, u = _solve(_into_unit((inside - y0) / height), s, d0, d1)
    else:
        t = _into_unit((inside - x0) / width)
        u = 1 - t
    lower, upper = t * (s * t + d0 * u), u * (s * u + d1 * t)
    bend = d1 * t * t + 2 * s * t * u + d0 * u * u
    log_det = ((s / (lower + upper)).square() * bend).log().squeeze(-1)
    value = x0 + width * t if inverse else y0 + height * lower / (lower + upper)
    log_det = (-log_det if inverse else log_det).masked_fill(tails, 0)
    return torch.where(tails, x, value.squeeze(-1)), log_det


def split_packed(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the widths, heights and derivatives in ``(..., 3K - 1)`` parameters."""
    bins = (parameters.shape[-1] + 1) // 3
    widths, heights, derivatives = parameters.split([bins, bins, bins - 1], dim=-1)
    return widths, heights, derivatives


def soft_clip(raw: Tensor, clip: float) -> Tensor:
    """Return ``raw / (1 + clip |raw|)``."""
    return raw / (1 + clip * raw.abs())


def _knots(raw: Tensor, min_fraction: float, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return where each bin starts, and its size."""
    logits = soft_clip(raw, 2 * settings.clip) if settings.slope else raw * settings.logit_scale
    fractions = min_fraction + (1 - min_fraction * raw.shape[-1]) * logits.softmax(-1)
    sizes = 2 * settings.bound * fractions
    return F.pad(sizes[..., :-1].cumsum(-1), (1, 0)) - settings.bound, sizes


def _into_unit(position: Tensor) -> Tensor:
    """Undo rounding that left a point just outside its bin, and keep its gradient."""
    return position + (position.clamp(0, 1) - position).detach()


def _solve(e: Tensor, s: Tensor, d0: Tensor, d1: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``t`` and ``1 - t`` where the bin has risen by the fraction ``e`` of its height."""
    q = d0 * (1 - e) - d1 * e
    product = 4 * s * s * e * (1 - e)
    total = torch.where(q < 0, -q, q) + (q * q + product).sqrt()
    left, right = 2 * s * e, torch.where(q < 0, product / total, total)
    return left / (left + right), right / (left + right)
