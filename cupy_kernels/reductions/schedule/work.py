"""Measures how a kernel's operands lie along its groups of axes: packs, turns and sectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..ir.nodes import REDUCERS
from .axes import Axis, fixed_volume, typical_volume, volume
from .grouping import Grouping, Operand, X, Y
from .strips import for_windows, most_taps, taps_per_dim, windows_of
from .tiling import SECTOR, WARP, Work
from .trace import Value

# Their merge divides or takes exponentials, so each thread should merge several rows at once.
_COSTLY_MERGES = ("moments", "softmax")


def work_of(grouping: Grouping, cluster: int) -> Work:
    """What the choice of a tile depends on, where `cluster` blocks share each line along x."""
    inner, outer = grouping.groups
    large = [o for o in grouping.large(grouping.operands) if o.buffer]
    direct = [o for o in large if not is_turned(grouping, o) and o.strides.keys() & set(inner)]
    itemsize = max(
        (o.buffer.itemsize for o in direct if o.buffer), default=grouping.policy.real_size
    )
    pack = min((longest_pack(operand, inner) for operand in direct), default=1)
    pack = min(pack, 16 // max(itemsize, 2))

    reads_along = [
        (bool(o.strides.keys() & set(inner)), bool(o.strides.keys() & set(outer)))
        for o in grouping.reads.values()
    ]
    per_column = reads_along.count((True, False))
    if per_column > 2 or grouping.swept == Y:
        pack = min(pack, 4)  # Each column takes registers for its parameters and states.

    # A thread keeps about 64 bytes of each large operand in flight, counting a window's taps.
    elements = 16 if grouping.policy.real_size == 4 else 8
    if itemsize == 2 and pack >= 4:
        elements *= 2
    if len(grouping.large(grouping.reads.values())) > 2:
        elements //= 2
    drifts = pack == 1 and _is_plain_column_sweep(grouping) and not per_column
    if drifts:
        elements //= 2
    most = elements
    for value in grouping.trace.values:
        if value.kind == "pool":
            elements = min(elements, _elements_beside(value, inner, itemsize, pack))

    turned = [o.buffer.itemsize for o in grouping.operands if o.buffer and is_turned(grouping, o)]
    split = max((_split_sectors(grouping, o) for o in grouping.writes.values()), default=0.0)
    work = Work(
        extents=(_typical_extent(grouping, X, cluster), _typical_extent(grouping, Y, 1)),
        pack=pack,
        itemsize=itemsize,
        elements=elements,
        resident=grouping.resident,
        swept=grouping.swept,
        sweeps_alone=grouping.swept is not None and not grouping.partials,
        state_words=sum(map(state_size, grouping.reductions)),
        per_column=per_column,
        per_row=reads_along.count((False, True)),
        turned_itemsize=min(turned, default=0),
        split_sectors=split,
        may_overlap=split > 0 and _may_overlap(grouping),
        is_light=_is_light(grouping),
        is_plain_row_sweep=_is_plain_row_sweep(grouping),
        parts=_parts(grouping),
        drifts=drifts,
    )
    return for_windows(grouping, work, most)


def _is_plain_column_sweep(grouping: Grouping) -> bool:
    """Whether it has one cheap reduction of one large tensor along y, in rows of several warps."""
    if grouping.swept != Y or grouping.trace.merges or grouping.turn_order or windows_of(grouping):
        return False
    reducers = [value.node.reduction.reducer for value in grouping.reductions]
    is_cheap = len(reducers) == 1 and reducers[0] not in _COSTLY_MERGES
    return is_cheap and _is_light(grouping) and fixed_volume(grouping.inner) > 4 * WARP


def _is_plain_row_sweep(grouping: Grouping) -> bool:
    """As in a loss: forward along x, with no window."""
    return grouping.swept == X and most_taps(grouping) == 1 and _is_float32_forward(grouping)


def _parts(grouping: Grouping) -> int:
    if not grouping.trace.merges or grouping.swept != Y:
        return 0
    # A wave of blocks leaves about 2^18 states, however many results there are.
    return min(typical_volume(grouping.outer), 2**18 // typical_volume(grouping.inner))


def _is_light(grouping: Grouping) -> bool:
    return _is_float32_forward(grouping) and len(grouping.large(grouping.reads.values())) < 2


def _is_float32_forward(grouping: Grouping) -> bool:
    is_gradient = any(value.node.is_gradient for value in grouping.trace.values)
    return grouping.policy.real_size == 4 and not is_gradient


def _split_sectors(grouping: Grouping, operand: Operand) -> float:
    """The share of a turned operand's rows that do not start on a sector."""
    if not is_turned(grouping, operand) or operand.buffer is None:
        return 0.0
    strides = [step for axis, step in operand.strides.items() if axis not in grouping.outer]
    return 1 - math.gcd(SECTOR, math.gcd(*strides) * operand.buffer.itemsize) / SECTOR


def _may_overlap(grouping: Grouping) -> bool:
    """Nothing may be reduced along y, and each turned output must be whole and linear in y."""
    outer = grouping.outer
    return (
        grouping.swept is None
        and grouping.resident != Y
        and not any(axis.pinned for axis in outer)
        and all(
            len(operand.strides) == len(grouping.order)
            and not operand.start
            and all(operand.strides[a] == volume(outer[:i]) for i, a in enumerate(outer))
            for operand in grouping.writes.values()
            if is_turned(grouping, operand)
        )
    )


def _typical_extent(grouping: Grouping, group: int, blocks: int) -> int | None:
    axes = grouping.groups[group]
    if grouping.trace.merges and group == grouping.swept:
        return typical_volume(axes)
    if any(axis.batched for axis in axes):
        return None
    return math.ceil(volume(axes) / blocks)


def is_turned(grouping: Grouping, operand: Operand) -> bool:
    """Whether an operand is contiguous along y, and so goes through shared memory."""
    inner, outer = grouping.groups
    return (
        bool(inner and outer and operand.buffer and grouping.turn_order)
        and operand.order[:1] == outer[:1]
        and inner[0] in operand.strides
        and operand.may_turn
    )


def _elements_beside(pool: Value, inner: Sequence[Axis], itemsize: int, pack: int) -> int:
    """How many elements a thread should hold at most, for one loop over taps."""
    if pool.node.op == "resample":
        # Each pack has its own lists of sources. Those of varying length are read in turn.
        taps = max(pool.node.resampling.fixed_taps, 1) ** len(pool.pool.along)
        return int(max(4, min(4 * pack, 128 // itemsize // taps)))
    is_strided = pool.node.op != "unpool" and pool.node.window.stride[-1] * itemsize > SECTOR // 2
    if is_strided and pool.pool.along[-1].root in inner[:1]:
        return 1  # A warp's windows are far apart, and more of them would not stay in the L1 cache.
    return max(4, 128 // itemsize // math.prod(taps_per_dim(pool)))


def state_size(reduction: Value) -> int:
    return REDUCERS[reduction.node.reduction.reducer].state_size


def leading(axes: Sequence[Axis], allowed: Sequence[Axis]) -> list[Axis]:
    """The axes up to the first that is not allowed."""
    count = next((i for i, axis in enumerate(axes) if axis not in allowed), len(axes))
    return list(axes[:count])


def longest_pack(operand: Operand, axes: Sequence[Axis]) -> int:
    """The most elements along `axes` that always lie side by side and aligned."""
    if operand.buffer is None:
        return 1
    broken = {*operand.steps, *(axis for index in operand.jumps.values() for axis in index.strides)}
    contiguous = [
        axis
        for i, axis in enumerate(axes)
        if operand.strides.get(axis) == volume(axes[:i]) and axis not in broken
    ]
    run = leading(axes, contiguous)
    others = [stride for axis, stride in operand.strides.items() if axis not in run]
    others += [operand.start, *(jump.distance for jump in operand.jumps)]
    # A longer pack than 16 bytes moves in several accesses, and needs no more alignment.
    alignment = operand.buffer.alignment
    aligned = 8 if alignment == 16 else alignment // operand.buffer.itemsize
    if operand.is_partial:
        # The words of a state lie one node apart, and the node's size may vary with the batch.
        assert operand.buffer.strides is not None
        kept = [
            axis for axis, stride in operand.strides.items() if stride < operand.buffer.strides[1]
        ]
        others.append(fixed_volume(kept))
    return math.gcd(fixed_volume(run), aligned, *others)
