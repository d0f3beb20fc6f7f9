"""Decides which axes of a trace become the tile's x and y, and how each reduction runs.

A reduction runs in one of three ways:

- resident: one tile covers it, so the kernel can go on to use its result on the same elements;
- swept: one block loops over it, and can then finish its result;
- partial: many blocks each sweep a share and leave states, which a later kernel merges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..ir.nodes import Node, Shape, dense_strides
from .axes import Axis, Placement, flattened, strides_along, typical_volume, volume
from .memory import Buffer, Jump, Target
from .trace import MustStore, Trace, Value

X, Y = 0, 1

# The longest resident line, in float32 registers: 1024 threads hold 32 each. Across the contiguous
# axis a tile also needs some width.
RESIDENT_ALONG, RESIDENT_ACROSS = 32768, 1024
# Up to these, a reduction whose result is not used again needs no loop; and up to these, one block.
LOOPLESS_ALONG, LOOPLESS_ACROSS = 2048, 64
SWEPT_ALONG, SWEPT_ACROSS = 32768, 512
# A turn of at most this many elements is too short to fill one side of a tile.
_FEW = 16


class Policy(NamedTuple):
    """What grouping depends on, beside the trace."""

    real_size: int  # The bytes of one number in the arithmetic.
    largest_cluster: int  # How many blocks can hold one resident line between them.
    # Sweep only short reductions: partial ones can share a kernel with others over other axes.
    prefer_partial: bool
    # These are stored for backward, but stay resident if they can, so that their users join them.
    kept: frozenset[Node]


@dataclass(eq=False)
class Operand:
    """A read or write of one kernel. `buffer` is None for a `position`, which has strides only."""

    buffer: Buffer | None
    strides: dict[Axis, int]
    # Inside a window, the operand's size over that of the axis along which the window slides.
    steps: dict[Axis, float] = field(default_factory=dict)
    word: int = 0  # Of a partial state.
    is_partial: bool = False
    start: int = 0
    # Of an interleaved read: each jump, with an operand whose offset is the index along its dim.
    jumps: dict[Jump, Operand] = field(default_factory=dict)

    @property
    def may_turn(self) -> bool:
        """Whether it can go through shared memory, which takes plain strides."""
        return not (self.steps or self.is_partial or self.jumps)

    @cached_property
    def weight(self) -> float:
        """About how many bytes it moves."""
        itemsize = self.buffer.itemsize if self.buffer else 0
        return typical_volume(self.strides) * math.prod(self.steps.values()) * itemsize

    @cached_property
    def order(self) -> list[Axis]:
        """Its axes, fastest first."""
        return sorted((a for a in self.strides if a.size > 1), key=self.strides.__getitem__)


class Grouping:
    """The axes of a trace in three groups, each fastest first; see tile.cuh."""

    def __init__(self, trace: Trace, policy: Policy) -> None:
        self.trace = trace
        self.reads = {value: _operand(value) for value in trace.values if _is_operand(value)}
        self.writes = {
            target: Operand(
                target.buffer, strides_along(placement, target.buffer.strides), start=target.start
            )
            for target, placement in zip(trace.targets, trace.placements, strict=True)
            if target.buffer.strides is not None and not target.partial
        }
        self.order = self._memory_order()
        self.turn_order = self._turn_order()
        self.reductions = [v for v in trace.values if v.kind in ("reduce", "merge")]
        self.partials = [v for t, v in zip(trace.targets, trace.results, strict=True) if t.partial]
        self.resident: int | None = None
        self.swept: int | None = None
        self.inner: list[Axis] = []
        self.outer: list[Axis] = []
        self.policy = policy
        self._group()
        assert not set(self.inner).intersection(self.outer)
        self.block = [axis for axis in self.order if axis not in (*self.inner, *self.outer)]
        if self._scatters_a_result() and not (self.partials or trace.merges):
            raise MustStore(self.reductions[0].node)

    @property
    def groups(self) -> tuple[list[Axis], list[Axis]]:
        return self.inner, self.outer

    @property
    def operands(self) -> list[Operand]:
        return [*self.reads.values(), *self.writes.values()]

    def large(self, operands: Iterable[Operand]) -> list[Operand]:
        """Those that are not just a bias or a statistic."""
        heaviest = max((operand.weight for operand in self.operands), default=0)
        return [operand for operand in operands if operand.weight * 4 > heaviest]

    def registers(self, axes: Iterable[Axis]) -> int:
        """About how many registers a resident line over `axes` takes."""
        held = max(1, len(self.large(self.reads.values()))) * (2 if self.partials else 1)
        return volume(axes) * held * self.policy.real_size // 4

    def natural_strides(self, target: Target) -> Shape:
        """The dense layout of a target's node that this kernel writes best."""
        placement = self.trace.placements[self.trace.targets.index(target)]
        return layout_following(self.order, placement, target.node.shape)

    def can_merge(self, fast: Axis, slow: Axis) -> bool:
        """Whether two axes act as one everywhere."""
        indices = [index for read in self.reads.values() for index in read.jumps.values()]
        return (
            not (fast.pinned or slow.pinned)
            and all((fast in r.reduced) == (slow in r.reduced) for r in self.reductions)
            and all(
                operand.strides.get(slow, 0) == operand.strides.get(fast, 0) * fast.size
                for operand in (*self.operands, *indices)
            )
        )

    def _memory_order(self) -> list[Axis]:
        """The axes, fastest first, in the layout in which most bytes move."""
        votes: dict[Axis, float] = {}
        operands = [operand for operand in self.operands if operand.order]
        for operand in operands:
            # What is read through a window cannot be turned, so the others had better follow it.
            weight = operand.weight * (2 if operand.steps else 1)
            votes[operand.order[0]] = votes.get(operand.order[0], 0) + weight
        fastest = sorted(votes, key=lambda axis: -votes[axis])[:1]
        operands.sort(key=lambda operand: (operand.order[:1] != fastest, -operand.weight))
        axes = [axis for operand in operands for axis in operand.order]
        rest = sorted(reversed(self.trace.axes), key=lambda axis: axis.size == 1)
        return list(dict.fromkeys([*axes, *rest]))

    def _turn_order(self) -> list[Axis]:
        """The axes of the heaviest operand in another layout, which goes through shared memory."""
        turned = [
            operand
            for operand in self.operands
            if self.order
            and self.order[0] in operand.order[1:]
            and operand.weight >= 4096
            and operand.may_turn
        ]
        if not turned:
            return []
        order = max(turned, key=lambda operand: operand.weight).order
        return order[: order.index(self.order[0])]

    def _group(self) -> None:
        whole = [r for r in self.reductions if r not in self.partials or self._is_reused(r)]
        if not whole:
            self._group_freely()
            return
        reused = [reduction for reduction in whole if self._is_reused(reduction)]
        first = (reused or whole)[0]
        axes = first.reduced
        if reused or self.partials:
            if first in self.partials or not self._fits_in_tile(first):
                raise MustStore(first.node)
            resident = True
        else:
            along = self._runs_along(axes, shortest=32)
            taps = max([1.0, *(math.prod(o.steps.values()) for o in self.operands)])
            size = typical_volume(axes) * taps
            longest = SWEPT_ALONG if along else SWEPT_ACROSS
            longest = LOOPLESS_ACROSS if self.policy.prefer_partial else longest
            is_long = first.kind == "reduce" and (_is_batched(axes) or size > longest)
            is_short = size <= (LOOPLESS_ALONG if along else LOOPLESS_ACROSS)
            is_kept = is_long and first.node in self.policy.kept
            resident = (is_short or is_kept) and self._fits_in_tile(first)
            if is_long and not resident:
                raise MustStore(first.node)
        for other in whole:
            if other.reduced != axes or other in self.partials:
                raise MustStore(other.node)

        along_x = self.order[0] in axes
        line = self._sorted(axes, turned=not along_x)
        rest = [axis for axis in self.order if axis not in axes]
        if self.partials:
            rest = [axis for axis in rest if axis in self._common_axes()]
            if not rest or not (along_x or self.order[0] in rest):
                raise MustStore(first.node)
            self.swept = Y if along_x else X
        if along_x:
            self.inner = line
            self.outer = self._take_outer(rest)
        else:
            self.inner, self.outer = self._take_inner(rest), line
        if resident:
            self.resident = X if along_x else Y
        else:
            self.swept = X if along_x else Y

    def _group_freely(self) -> None:
        """No reduction fixes a group. Partial ones need a sweep along axes that all reduce."""
        self.inner = self._take_inner(self.order)
        rest = [axis for axis in self.order if axis not in self.inner]
        if not self.partials:
            turned = [axis for axis in self.turn_order if axis in rest]
            if _are_few(turned) and not self._has_windows():
                # As in a shuffle: the tile is only a few rows high, so it has to be long.
                others = [axis for axis in rest if axis not in turned]
                self.inner = self._extend(self.inner, others, _is_short)
                self.outer = turned
            else:
                self.outer = self._take_outer(rest)
            return
        common = self._common_axes()
        short, long = sorted((self.inner, self.turn_order), key=typical_volume)
        if _are_few(short) and common.isdisjoint([*short, *long]):
            # The sweep takes y, so nothing can turn. A warp spans both layouts' fastest axes.
            self.inner = list(dict.fromkeys([*short, *long[:1]]))
            rest = [axis for axis in self.order if axis not in self.inner]
        others = [axis for axis in rest if axis in common]
        turns_along_others = bool(self.turn_order) and self.turn_order[0] in others
        long_enough = typical_volume(self.inner) >= 128 and not turns_along_others
        if common.issuperset(self.inner) and (long_enough or typical_volume(others) < 32):
            self.swept = X
            self.inner = self._extend(self.inner, others, lambda axes, _: volume(axes) < 4096)
            self.outer = self._take_outer([axis for axis in rest if axis not in self.inner])
        elif others:
            self.swept = Y
            self.outer = self._take_outer(others)
        elif self.order[0] in common:
            self.swept, self.inner = X, self._sorted(common, turned=False)
            self.outer = self._take_outer([axis for axis in self.order if axis not in common])
        else:
            raise MustStore(self.partials[-1].node)

    def _scatters_a_result(self) -> bool:
        """Whether a sizeable reduced output would be written one element to a sector.

        It is then faster to store it as it comes, and to transpose it in another kernel.
        """
        heaviest = max((operand.weight for operand in self.operands), default=0)
        return bool(self.reductions) and any(
            target.buffer.role == "out"
            and operand.weight * 48 > heaviest > 2**22
            and self.order[0] in operand.order[1:]
            and operand.order[0] in self.block
            and not self.reductions[0].reduced & operand.strides.keys()
            for target, operand in self.writes.items()
        )

    def _has_windows(self) -> bool:
        return any(axis.pinned for axis in self.order)

    def _common_axes(self) -> frozenset[Axis]:
        return frozenset.intersection(*(partial.reduced for partial in self.partials))

    def _is_reused(self, reduction: Value) -> bool:
        """Whether its result meets the reduced axes again, or goes into another reduction."""
        after = {reduction}
        for value in self.trace.values:
            if after.intersection(value.args):
                if value.axes & reduction.reduced or value in self.reductions:
                    return True
                after.add(value)
        return False

    def _runs_along(self, axes: frozenset[Axis], shortest: int = 8) -> bool:
        """Whether a line over `axes` is made of contiguous runs that are worth a load."""
        run = []
        for axis in self.order:
            if axis not in axes:
                break
            run.append(axis)
        return len(run) == len(axes) or typical_volume(run) >= shortest

    def _fits_in_tile(self, reduction: Value) -> bool:
        axes = reduction.reduced
        if reduction.kind == "merge" or _is_batched(axes):
            return False
        limit = RESIDENT_ALONG if self._runs_along(axes) else RESIDENT_ACROSS
        if self._runs_along(axes, shortest=32):
            limit *= self.policy.largest_cluster
        if self.order[0] in axes and self.turn_order:
            # A transposition needs rows to turn into runs, and cannot happen within x.
            limit = 64 if self.turn_order[0] in axes else RESIDENT_ACROSS
        return self.registers(axes) <= limit

    def _sorted(self, axes: Iterable[Axis], turned: bool) -> list[Axis]:
        chosen = set(axes)
        order = [*self.turn_order, *self.order] if turned else self.order
        return [axis for axis in dict.fromkeys(order) if axis in chosen]

    def _take_inner(self, axes: Sequence[Axis]) -> list[Axis]:
        """The fastest axis, with the next ones if it is short, as the channels of one group are."""

        def wants(taken: list[Axis], axis: Axis) -> bool:
            small = volume(taken) < 32 and volume(taken) * axis.size <= 1024
            # A partial reduction's long axis is better swept than left over.
            to_sweep = any(axis in p.reduced and taken[-1] not in p.reduced for p in self.partials)
            is_special = axis.batched or axis.pinned or axis in self.turn_order[:1]
            return small and not (to_sweep or is_special)

        return self._extend(list(axes[:1]), axes[1:], wants)

    def _take_outer(self, axes: Sequence[Axis]) -> list[Axis]:
        """Enough axes to fill the rows of many tiles. The rest stay constant within a block."""
        ordered = self._sorted(axes, turned=True)
        rows = min(2048, 2**16 // typical_volume(self.inner))
        if self.turn_order and volume(self.inner) >= 64:
            # The turned operand is contiguous along x next, so further axes would break its runs.
            rows = min(rows, volume(self.turn_order))
        return self._extend(ordered[:1], ordered[1:], lambda taken, _: volume(taken) < rows)

    def _extend(
        self, taken: list[Axis], axes: Sequence[Axis], wants: Callable[[list[Axis], Axis], bool]
    ) -> list[Axis]:
        for axis in axes:
            wanted = not _is_batched(taken) and wants(taken, axis)
            if not (wanted or self.can_merge(taken[-1], axis)):
                break
            taken = [*taken, axis]
        return taken


def layout_following(order: Sequence[Axis], placement: Placement, shape: Shape) -> Shape:
    """Dense strides whose dims lie as their axes do in `order`, fastest first."""

    def speed(dim: int) -> int:
        return min(map(order.index, flattened(placement[dim : dim + 1])), default=len(order))

    return dense_strides(shape, sorted(range(len(shape)), key=speed, reverse=True))


def _are_few(axes: Sequence[Axis]) -> bool:
    return bool(axes) and typical_volume(axes) <= _FEW


def _is_short(taken: list[Axis], _: Axis) -> bool:
    return volume(taken) < 1024


def _is_batched(axes: Iterable[Axis]) -> bool:
    return any(axis.batched for axis in axes)


def _is_operand(value: Value) -> bool:
    return value.kind == "read" or value.node.op == "position"


def _operand(value: Value) -> Operand:
    if value.kind != "read":
        return Operand(None, strides_along(value.placement, dense_strides(value.node.shape)))
    buffer, strides, word, start, jumps = value.read
    operand = _placed(buffer, value.placement, strides)
    operand.word, operand.is_partial, operand.start = word or 0, word is not None, start
    operand.jumps = {jump: _placed(None, (value.placement[jump.dim],), (1,)) for jump in jumps}
    return operand


def _placed(buffer: Buffer | None, placement: Placement, strides: Shape) -> Operand:
    operand = Operand(buffer, strides_along(placement, strides))
    for axis in flattened(placement):
        if axis.slides_with and axis.root in operand.strides:
            operand.steps[axis.root] = axis.size / axis.root.size
    return operand
