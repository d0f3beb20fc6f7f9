"""Shapes a thread's share of a tile so that its windows have work in common; see window.cuh."""

from __future__ import annotations

import math

from ..ir.nodes import Shape
from .axes import volume
from .grouping import Grouping, Y
from .tiling import SECTOR, WARP, Tiling, Work
from .trace import Value

_LONGEST_STRIP = 8
# The compiler starts all of a thread's loads at once, so they should fit in this many registers.
_LOAD_REGISTERS = 84
# Past this estimate, a kernel spills if three blocks share a multiprocessor's registers.
_CROWDED = 120


def windows_of(grouping: Grouping) -> list[Value]:
    """The kernel's pools, and gradients of pools."""
    return [v for v in grouping.trace.values if v.kind == "pool" and v.node.op != "resample"]


def taps_per_dim(pool: Value) -> Shape:
    """How many taps a pool loops over, or for its gradient, how many windows cover an input."""
    window = pool.node.window
    if pool.node.op != "unpool":
        return window.kernel
    return tuple(math.ceil(n / s) for n, s in zip(window.spans, window.stride, strict=True))


def most_taps(grouping: Grouping) -> int:
    """Of any pool in the kernel, or 1."""
    return max((math.prod(taps_per_dim(pool)) for pool in windows_of(grouping)), default=1)


def most_unrolled(pool: Value) -> int:
    """The most taps whose loop is unrolled whole."""
    return 9 if pool.node.op == "unpool" else 27


def for_windows(grouping: Grouping, work: Work, elements: int) -> Work:
    """`work`, with rows that share their taps or their tests. `elements` is a thread's most."""
    pools = windows_of(grouping)
    if (
        not (pools and grouping.inner and grouping.outer)
        or work.turned_itemsize
        or any(math.prod(taps_per_dim(pool)) > most_unrolled(pool) for pool in pools)
        or any(map(_gathers, grouping.trace.values))
    ):
        return work
    if rows := _strip_length(grouping, work, elements // work.pack):
        height = work.extents[Y]
        size = grouping.outer[0].size
        padded = height and height // size * math.ceil(size / rows) * rows
        held = max(work.elements, rows * work.pack)
        return work._replace(extents=(work.extents[0], padded), elements=held, strip=rows)
    if all(_overlaps(pool) and pool.pool.along == tuple(grouping.inner[:1]) for pool in pools):
        # Which taps lie inside depends on the column alone.
        return work._replace(per_column=work.per_column + most_taps(grouping))
    return work


def is_crowded(grouping: Grouping, tiling: Tiling, itemsize: int) -> bool:
    """Whether a thread's strip needs many registers: for its loads, its results and its winners."""
    loads = _load_registers(grouping, tiling.rows, tiling.pack * itemsize)
    has_winners = any(value.node.op == "max_pool_winner" for value in grouping.trace.values)
    states = tiling.rows * tiling.columns * (4 if has_winners else 2)
    return loads * tiling.columns // tiling.pack + states > _CROWDED or loads > _CROWDED // 2


def _gathers(value: Value) -> bool:
    return value.node.op == "resample" and not value.node.resampling.only_moves


def _overlaps(pool: Value) -> bool:
    window = pool.node.window
    return any(span > stride for span, stride in zip(window.spans, window.stride, strict=True))


def _sliding(grouping: Grouping) -> dict[Value, int]:
    """The pools that gain from strips, each with its dim along the first outer axis."""
    axis = grouping.outer[0]
    return {
        pool: pool.pool.along.index(axis)
        for pool in windows_of(grouping)
        if axis in pool.pool.along and (pool.node.op == "unpool" or _overlaps(pool))
    }


def _load_registers(grouping: Grouping, rows: int, pack_bytes: int) -> int:
    loads = sum(_loads(pool, dim, rows) for pool, dim in _sliding(grouping).items())
    return loads * math.ceil(pack_bytes / 4)


def _strip_length(grouping: Grouping, work: Work, most: int) -> int:
    """How many neighbours along the first outer axis a thread should hold, or 0 for no strips."""
    axis, width = grouping.outer[0], volume(grouping.inner)
    sliding = _sliding(grouping)
    is_wide = work.resident is not None and width > WARP * work.pack
    # A warp's strips lie apart, so each row must fill its sectors alone.
    is_narrow = width * work.itemsize < 2 * SECTOR
    if not sliding or axis.batched or work.resident == Y or is_wide or is_narrow:
        return 0
    strides = [p.node.window.stride[dim] for p, dim in sliding.items() if p.node.op == "unpool"]

    def fits(rows: int) -> bool:
        return _load_registers(grouping, rows, work.pack * work.itemsize) <= _LOAD_REGISTERS

    def cost(rows: int) -> float:
        """A strip's setup takes as long as one more row. One that may be cut has more tests."""
        is_in_phase = all(rows % stride == 0 for stride in strides)
        factor = (1 if is_in_phase else 1.5) * (1.15 if axis.size % rows else 1)
        return math.ceil(axis.size / rows) * (rows + 1) * factor

    lengths = range(2, min(most, _LONGEST_STRIP, axis.size) + 1)
    return min(filter(fits, lengths), key=cost, default=0)


def _loads(pool: Value, dim: int, rows: int) -> int:
    """About how many different elements are read for so many neighbours along one pooled dim."""
    window, taps = pool.node.window, taps_per_dim(pool)
    stride, dilation = window.stride[dim], window.dilation[dim]
    if pool.node.op == "unpool":
        along = (rows - 1) // stride + taps[dim]
    else:
        along = len({row * stride + i * dilation for row in range(rows) for i in range(taps[dim])})
    return along * math.prod(taps) // taps[dim]
