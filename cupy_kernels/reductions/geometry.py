"""Turns a grouping into the numbers of one launch: tile, grid, strides and shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..runtime.device import Device
from .axes import Axis, fixed_volume, strides_along, typical_volume, volume
from .grouping import Grouping, Operand, X, Y
from .ir import REDUCERS, Window
from .memory import Target
from .tiling import SECTOR, WARP, Work, choose_tiling
from .trace import Value

# Sweeping blocks run long, so their number is kept just under a whole number of waves.
BLOCKS_IN_A_WAVE, MOST_WAVES = 4, 8
# This many tiles in a sweep pay for merging the block's threads, and later their states.
AMPLE_STEPS = 12
# A line of more registers than this is dealt to a cluster, in shares of the second size if it can:
# a block that fills a multiprocessor alone leaves memory idle while it computes.
CLUSTER_ABOVE, CLUSTER_SHARE = 32768, 16384


class Geometry:
    """`axes` lists the kernel's axes, each a run of the trace's axes that act as one."""

    def __init__(self, grouping: Grouping, device: Device) -> None:
        self.grouping = grouping
        self.real_size = grouping.policy.real_size
        self.groups = (grouping.inner, grouping.outer)
        self.extents = (volume(grouping.inner), volume(grouping.outer))
        self.cluster = self._cluster_size()
        self.tiling = choose_tiling(self._work())
        self.tiles = [math.ceil(e / t) for e, t in zip(self.extents, self.tiling.own, strict=True)]
        if self.cluster > 1:
            self.tiles[X] = self.cluster

        # The first axis of the block group numbers the blocks that share a sweep.
        self.shares = Axis(1)
        self.sweep = 0
        if grouping.swept is not None:
            self._share_sweep(grouping.swept, device)
        self.writes = dict(grouping.writes)
        for target, result in zip(grouping.trace.targets, grouping.trace.results, strict=True):
            if target.partial:
                self.writes[target] = self._place_partial(target, result)

        inner, outer, block = map(self._merged, (grouping.inner, grouping.outer, grouping.block))
        if grouping.swept is not None:
            block = [[self.shares], *(run for run in block if run)]
        self.ranks = (len(inner), len(outer), len(block))
        self.axes = [*inner, *outer, *block]
        self.blocks = math.prod(self.tiles) * volume(axis for run in block for axis in run)

    @property
    def operands(self) -> list[Operand]:
        return [*self.grouping.reads.values(), *self.writes.values()]

    @property
    def index_size(self) -> int:
        """4 bytes if no offset or coordinate can overflow them, and otherwise 8."""
        spans = [operand.buffer.span for operand in self.operands if operand.buffer]
        return 4 if max(*spans, *self.extents) < 2**31 - 2**17 else 8

    @property
    def shared_bytes(self) -> int:
        """The most that any one step of access.cuh or reduce.cuh needs."""
        tiling, (width, height) = self.tiling, self.tiling.tile
        words = 0
        if any(self.turn_run(operand) for operand in self.operands):
            words = width * height + width // tiling.pack * max(1, WARP // tiling.threads_x)
        for reduction in self.grouping.reductions:
            if self.along(reduction) == X:
                states = height * (tiling.threads_x // WARP)
            else:
                states = width * min(tiling.threads_y, tiling.threads // WARP)
            words = max(words, states * _state_size(reduction))
        return words * self.real_size

    @property
    def reuses_shared(self) -> bool:
        uses = sum(self.turn_run(o) > 0 for o in self.operands) + len(self.grouping.reductions)
        return uses > 1

    @property
    def occupancy(self) -> int:
        """The blocks per multiprocessor that the compiler must leave registers for.

        Unasked, it aims for as many as possible, and then keeps few loads in flight.
        """
        threads = 1024 if self.tiling.columns * self.tiling.rows <= 16 else 768
        if self.grouping.resident is not None and self.tiling.threads > 256:
            threads = 1024
        return max(1, (threads if self._is_light() else 512) // self.tiling.threads)

    def along(self, reduction: Value) -> int:
        """The group, x or y, along which a reduction runs."""
        group = self.grouping.resident if self.is_resident(reduction) else self.grouping.swept
        assert group is not None
        return group

    def is_resident(self, reduction: Value) -> bool:
        return self.grouping.resident is not None and reduction not in self.grouping.partials

    def number_of(self, axis: Axis) -> int:
        return next(number for number, run in enumerate(self.axes) if axis in run)

    def strides(self, operand: Operand) -> list[int]:
        """One for each axis, then for x and y, which stand in for their groups where they can."""
        along, flat = dict(operand.strides), []
        for group in self.groups:
            step = along.get(group[0], 0) if group else 0
            is_flat = all(
                along.get(axis) == step * volume(group[:i]) and axis not in operand.steps
                for i, axis in enumerate(group)
            )
            flat.append(step if is_flat else 0)
            along.update(dict.fromkeys(group if is_flat else (), 0))
        return [along.get(run[0], 0) if run else 0 for run in self.axes] + flat

    def access(self, operand: Operand) -> str:
        """How a pack of the operand lies in memory: an `Access` of access.cuh."""
        pack, inner = self.tiling.pack, self.grouping.inner
        if pack > 1 and _longest_pack(operand, inner) >= pack:
            return "PACKED"
        constant = _leading(inner, [axis for axis in inner if axis not in operand.strides])
        return "REPEATED" if pack > 1 and fixed_volume(constant) % pack == 0 else "SCATTERED"

    def turn_run(self, operand: Operand) -> int:
        """The run along y in which an operand passes through shared memory, or 0 if it does not."""
        if not self._is_turned(operand):
            return 0
        assert operand.buffer is not None
        run = min(_longest_pack(operand, self.grouping.outer), max(1, 4 // operand.buffer.itemsize))
        return math.gcd(run, self.tiling.tile[Y])

    def _is_turned(self, operand: Operand) -> bool:
        inner, outer = self.groups
        return (
            bool(inner and outer and operand.buffer and self.grouping.turn_order)
            and operand.order[:1] == outer[:1]
            and inner[0] in operand.strides
            and not (operand.steps or operand.is_partial)
        )

    def _cluster_size(self) -> int:
        """How many blocks share a resident line along x."""
        registers = self.grouping.registers(self.grouping.inner)
        if self.grouping.resident != X or registers <= CLUSTER_ABOVE:
            return 1
        wanted = 2 ** math.ceil(math.log2(registers / CLUSTER_SHARE))
        return min(wanted, self.grouping.policy.largest_cluster)

    def _work(self) -> Work:
        grouping, (inner, outer) = self.grouping, self.groups
        large = [o for o in grouping.large(grouping.operands) if o.buffer]
        direct = [o for o in large if not self._is_turned(o) and o.strides.keys() & set(inner)]
        itemsize = max((o.buffer.itemsize for o in direct if o.buffer), default=self.real_size)
        pack = min((_longest_pack(operand, inner) for operand in direct), default=1)
        pack = min(pack, 16 // max(itemsize, 2))

        reads_along = [
            (bool(o.strides.keys() & set(inner)), bool(o.strides.keys() & set(outer)))
            for o in grouping.reads.values()
        ]
        per_column = reads_along.count((True, False))
        if per_column > 2 or grouping.swept == Y:
            pack = min(pack, 4)  # Each column takes registers for its parameters and states.

        elements = 16 if self.real_size == 4 else 8
        if itemsize == 2 and pack >= 4:
            elements *= 2
        if len(grouping.large(grouping.reads.values())) > 2:
            elements //= 2
        for value in grouping.trace.values:
            if value.kind == "pool":
                elements = min(elements, max(4, 128 // itemsize // tap_count(value)))

        turned = [o.buffer.itemsize for o in grouping.operands if o.buffer and self._is_turned(o)]
        split = max(map(self._split_sectors, grouping.writes.values()), default=0.0)
        return Work(
            extents=(self._typical_extent(X), self._typical_extent(Y)),
            pack=pack,
            itemsize=itemsize,
            elements=elements,
            resident=grouping.resident,
            swept=grouping.swept,
            sweeps_alone=grouping.swept is not None and not grouping.partials,
            state_words=sum(map(_state_size, grouping.reductions)),
            per_column=per_column,
            per_row=reads_along.count((False, True)),
            turned_itemsize=min(turned, default=0),
            split_sectors=split,
            may_overlap=split > 0 and self._may_overlap(),
            is_light=self._is_light(),
        )

    def _is_light(self) -> bool:
        reads = self.grouping.reads.values()
        is_gradient = any(v.node.op in ("grad", "unpool") for v in self.grouping.trace.values)
        return self.real_size == 4 and len(self.grouping.large(reads)) < 2 and not is_gradient

    def _split_sectors(self, operand: Operand) -> float:
        """The share of a turned operand's rows that do not start on a sector."""
        if not self._is_turned(operand) or operand.buffer is None:
            return 0.0
        strides = [step for axis, step in operand.strides.items() if axis not in self.groups[Y]]
        return 1 - math.gcd(SECTOR, math.gcd(*strides) * operand.buffer.itemsize) / SECTOR

    def _may_overlap(self) -> bool:
        """Nothing may be reduced along y, and each turned output must be whole and linear in y."""
        grouping, outer = self.grouping, self.groups[Y]
        return (
            grouping.swept is None
            and grouping.resident != Y
            and not any(axis.pinned for axis in outer)
            and all(
                len(operand.strides) == len(grouping.order)
                and all(operand.strides[a] == volume(outer[:i]) for i, a in enumerate(outer))
                for operand in filter(self._is_turned, grouping.writes.values())
            )
        )

    def _typical_extent(self, group: int) -> int | None:
        axes = self.groups[group]
        if self.grouping.trace.merges and group == self.grouping.swept:
            return typical_volume(axes)
        if any(axis.batched for axis in axes):
            return None
        return math.ceil(volume(axes) / (self.cluster if group == X else 1))

    def _share_sweep(self, group: int, device: Device) -> None:
        steps, self.tiles[group] = self.tiles[group], 1
        if self.grouping.partials:
            lines = math.prod(self.tiles) * volume(self.grouping.block)
            wave = BLOCKS_IN_A_WAVE * device.multiprocessors
            waves = max(1, min(MOST_WAVES, lines * steps // (wave * AMPLE_STEPS)))
            each = math.ceil(steps / max(1, waves * wave // lines))
            self.shares.size = math.ceil(steps / each)
            steps = math.ceil(steps / self.shares.size)
        self.sweep = min(steps * self.tiling.tile[group], self.extents[group])

    def _place_partial(self, target: Target, reduction: Value) -> Operand:
        """Each share of the sweep, at each point of the other reduced axes, leaves one state."""
        assert self.grouping.swept is not None
        buffer, swept = target.buffer, self.groups[self.grouping.swept]
        if buffer.strides is None:
            numel = target.node.numel
            natural = self.grouping.natural_strides(target)
            buffer.strides = (_state_size(reduction) * numel, numel, *natural)
        strides = strides_along(reduction.placement, buffer.strides[2:])
        parts = 1
        for axis in (*self.grouping.inner, *self.grouping.outer, *self.grouping.block, self.shares):
            if axis is self.shares or (axis in reduction.reduced and axis not in swept):
                strides[axis] = parts * buffer.strides[0]
                parts *= axis.size
        buffer.shape = (parts, *buffer.shape[1:])
        # Up to 2^20 states are left in all, and each stands for many elements.
        kept = min(typical_volume(reduction.axes), 16 * fixed_volume(reduction.axes))
        most = (
            4096 if any(a.batched for a in reduction.reduced) else volume(reduction.reduced) // 64
        )
        buffer.typical_parts = max(1, min(2**20 // kept, most, 4096))
        return Operand(buffer, strides, is_partial=True)

    def _merged(self, axes: Sequence[Axis]) -> list[list[Axis]]:
        """Runs of axes that act as one. An empty group has one empty run, of size 1."""
        runs: list[list[Axis]] = []
        for axis in axes:
            if runs and self._act_as_one(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs or [[]]

    def _act_as_one(self, fast: Axis, slow: Axis) -> bool:
        return self.grouping.can_merge(fast, slow) and all(
            operand.strides.get(slow, 0) == operand.strides.get(fast, 0) * fast.size
            for operand in self.writes.values()
        )


def tap_count(pool: Value) -> int:
    """How many taps a pool loops over, or for its gradient, how many windows cover an input."""
    window: Window = pool.node.detail
    if pool.node.op != "unpool":
        return math.prod(window.kernel)
    return math.prod(math.ceil(n / s) for n, s in zip(window.spans, window.stride, strict=True))


def _state_size(reduction: Value) -> int:
    return REDUCERS[reduction.node.detail.reducer].state_size


def _leading(axes: Sequence[Axis], allowed: Sequence[Axis]) -> list[Axis]:
    """The axes up to the first that is not allowed."""
    count = next((i for i, axis in enumerate(axes) if axis not in allowed), len(axes))
    return list(axes[:count])


def _longest_pack(operand: Operand, axes: Sequence[Axis]) -> int:
    """The most elements along `axes` that always lie side by side and aligned."""
    if operand.buffer is None:
        return 1
    contiguous = [
        axis
        for i, axis in enumerate(axes)
        if operand.strides.get(axis) == volume(axes[:i]) and axis not in operand.steps
    ]
    run = _leading(axes, contiguous)
    others = [stride for axis, stride in operand.strides.items() if axis not in run]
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
