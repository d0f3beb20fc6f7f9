"""Turns a grouping into the numbers of one launch: tile, grid, strides and shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...runtime.device import Device
from .axes import Axis, fixed_volume, strides_along, typical_volume, volume
from .grouping import Grouping, Operand, X, Y
from .memory import Buffer, Target
from .strips import is_crowded, most_taps
from .tiling import Sharing, choose_tiling
from .trace import Value
from .work import is_turned, leading, longest_pack, state_size, work_of

# Sweeping blocks run long, so a last wave of only a few would leave memory idle. How many fit a
# multiprocessor is known only after compiling, but most such numbers divide these counts of blocks
# for each. Beside a count are the steps that pay for merging a block's threads, and then its state.
WHOLE_WAVES = ((60, 48), (24, 12), (12, 12))
FEW_WAVES = 6
# A line of more registers than this is dealt to a cluster, in shares of the second size if it can:
# a block that fills a multiprocessor alone leaves memory idle while it computes.
CLUSTER_ABOVE, CLUSTER_SHARE = 32768, 16384


class Geometry:
    """`axes` lists the kernel's axes, each a run of the trace's axes that act as one."""

    def __init__(self, grouping: Grouping, device: Device) -> None:
        self.grouping = grouping
        self.real_size = grouping.policy.real_size
        self.groups = grouping.groups
        self.extents = (volume(grouping.inner), volume(grouping.outer))
        self.cluster = self._cluster_size()
        self._work = work_of(grouping, self.cluster)
        self._sharing = Sharing(
            turns=self._work.turned_itemsize > 0,
            state_sizes=(self._largest_state(X), self._largest_state(Y)),
            room=device.shared_per_block // self.real_size,
        )
        self.tiling = choose_tiling(self._work, self._sharing)
        # How many strips lie along the first outer axis, and whether the last is whole.
        self.strips, self.has_whole_strips = 1, True
        if self.tiling.strips:
            size, rows = grouping.outer[0].size, self.tiling.rows
            self.strips, self.has_whole_strips = math.ceil(size / rows), size % rows == 0
            self.extents = (self.extents[X], self.extents[Y] // size * self.strips * rows)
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
        return self._sharing.need(self.tiling) * self.real_size

    @property
    def reuses_shared(self) -> bool:
        uses = sum(self.turn_run(o) > 0 for o in self.operands) + len(self.grouping.reductions)
        return uses > 1

    @property
    def occupancy(self) -> int:
        """The blocks per multiprocessor that the compiler must leave registers for.

        Unasked, it aims for as many as possible, and then keeps few loads in flight.
        """
        if self._work.is_light:
            threads = self._light_threads()
        else:
            threads = 768 if self._work.is_plain_row_sweep and self.tiling.rows == 1 else 512
        return max(1, threads // self.tiling.threads)

    def along(self, reduction: Value) -> int:
        """The group, x or y, along which a reduction runs."""
        group = self.grouping.resident if self.is_resident(reduction) else self.grouping.swept
        assert group is not None
        return group

    def is_resident(self, reduction: Value) -> bool:
        return self.grouping.resident is not None and reduction not in self.grouping.partials

    def number_of(self, axis: Axis) -> int:
        return next(number for number, run in enumerate(self.axes) if axis.root in run)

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
        if pack > 1 and longest_pack(operand, inner) >= pack:
            return "PACKED"
        constant = leading(inner, [axis for axis in inner if axis not in operand.strides])
        return "REPEATED" if pack > 1 and fixed_volume(constant) % pack == 0 else "SCATTERED"

    def turn_run(self, operand: Operand) -> int:
        """The run along y in which an operand passes through shared memory, or 0 if it does not."""
        if not is_turned(self.grouping, operand):
            return 0
        assert operand.buffer is not None
        run = min(longest_pack(operand, self.grouping.outer), max(1, 4 // operand.buffer.itemsize))
        return math.gcd(run, self.tiling.tile[Y])

    def may_overwrite(self, source: Buffer, target: Target) -> bool:
        """Whether each element of `source` is read only by the thread that writes the target's.

        Threads past the edge also read it, but nothing comes of what they compute.
        """
        written = self.writes[target]
        reads = [operand for operand in self.grouping.reads.values() if operand.buffer is source]
        return (
            not (self.tiling.overlap or self.turn_run(written))
            and all(axis in written.strides for axis in self.grouping.order if axis.size > 1)
            and all(read.strides == written.strides for read in reads)
            and not any(read.steps or read.start for read in reads)
        )

    def _light_threads(self) -> int:
        """How many should fit a multiprocessor, where registers are plentiful."""
        if self.grouping.resident is not None and self.tiling.threads > 256:
            return 1024
        if self.tiling.strips:
            return 512 if is_crowded(self.grouping, self.tiling, self._work.itemsize) else 768
        held = self.tiling.columns * self.tiling.rows
        loads = held // self.tiling.pack * most_taps(self.grouping)
        # In short packs of 16 bits twice as many fit, unless states or a turn take registers too.
        is_map = not (self.grouping.reductions or self._sharing.turns)
        fitting = 32 if is_map and (self._work.itemsize, self.tiling.pack) == (2, 4) else 16
        return 1024 if held <= fitting and loads < 64 else 768

    def _largest_state(self, group: int) -> int:
        reductions = [each for each in self.grouping.reductions if self.along(each) == group]
        return max(map(state_size, reductions), default=0)

    def _cluster_size(self) -> int:
        """How many blocks share a resident line along x."""
        registers = self.grouping.registers(self.grouping.inner)
        if self.grouping.resident != X or registers <= CLUSTER_ABOVE:
            return 1
        wanted = 2 ** math.ceil(math.log2(registers / CLUSTER_SHARE))
        return min(wanted, self.grouping.policy.largest_cluster)

    def _share_sweep(self, group: int, device: Device) -> None:
        steps, self.tiles[group] = self.tiles[group], 1
        if self.grouping.partials:
            lines = math.prod(self.tiles) * volume(self.grouping.block)
            blocks = self._sweeping_blocks(lines, steps, device.multiprocessors)
            each = math.ceil(steps / max(1, blocks // lines))
            self.shares.size = math.ceil(steps / each)
            steps = math.ceil(steps / self.shares.size)
        self.sweep = min(steps * self.tiling.tile[group], self.extents[group])

    def _sweeping_blocks(self, lines: int, steps: int, multiprocessors: int) -> int:
        """The most blocks that should share `lines` sweeps of `steps` each."""
        for count, fewest_steps in WHOLE_WAVES:
            if lines * steps >= count * multiprocessors * fewest_steps:
                return count * multiprocessors
        wave = self.occupancy * multiprocessors  # These are sure to run at once.
        is_filled = wave // lines * lines >= 0.75 * wave
        return wave if is_filled else FEW_WAVES * multiprocessors

    def _place_partial(self, target: Target, reduction: Value) -> Operand:
        """Each share of the sweep, at each point of the other reduced axes, leaves one state."""
        assert self.grouping.swept is not None
        buffer, swept = target.buffer, self.groups[self.grouping.swept]
        if buffer.strides is None:
            numel = target.node.numel
            natural = self.grouping.natural_strides(target)
            buffer.strides = (state_size(reduction) * numel, numel, *natural)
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
