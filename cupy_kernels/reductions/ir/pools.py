"""Splits a pool with large, overlapping windows into one pass for each dim."""

from __future__ import annotations

import math

from .nodes import Shape, Window

# Storing an element between two passes, and reading it again, takes as long as this many taps.
_STORE_TAPS = 24


def pool_stages(window: Window, shape: Shape) -> list[Window]:
    """Windows that, one after another, pool a tensor of `shape` as `window` does.

    The last dim comes first, so that of tied elements a max still takes the first in the window.
    """
    rank = len(window.kernel)
    if not 1 <= rank <= min(3, len(shape)):
        raise ValueError(f"cannot pool shape {shape} over {rank} dims")
    sizes = shape[-rank:]
    if min(window.pooled(sizes)) < 1:
        raise ValueError(f"{window} does not fit in shape {shape}")

    stages = [_along(window, dim) for dim in reversed(range(rank))]
    stages = [stage for stage in stages if max(*stage.kernel, *stage.stride) > 1]
    at_once, in_stages = math.prod(window.pooled(sizes)) * math.prod(window.kernel), 0
    for index, stage in enumerate(stages):
        in_stages += math.prod(sizes) * _STORE_TAPS * (index > 0)
        sizes = stage.pooled(sizes)
        in_stages += math.prod(sizes) * max(stage.kernel)
    is_split = len(stages) > 1 and in_stages < at_once and window.divisor_override is None
    return stages if is_split else [window]


def _along(window: Window, dim: int) -> Window:
    """The window along one dim, and single elements along the others."""

    def only(values: Shape, otherwise: int) -> Shape:
        return tuple(value if i == dim else otherwise for i, value in enumerate(values))

    return window._replace(
        kernel=only(window.kernel, 1),
        stride=only(window.stride, 1),
        padding=only(window.padding, 0),
        dilation=only(window.dilation, 1),
    )
