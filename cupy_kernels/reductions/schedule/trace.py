"""Lays the nodes that one kernel computes over a common set of axes.

The walk goes from the targets down to values that lie in memory. It hands each operand a placement,
and raises `MustStore` at a node that cannot be computed in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.builder import reduced_count
from ..ir.nodes import REDUCERS, Node, Shape
from .axes import Axis, Placement, broadcast, flattened, leaves, refined, regroup, volume
from .memory import Buffer, Read, Stored, Target, interleaved, sliced, state_key

# Past these, a chain is split: they bound the recursion, the compile time and the parameters' size.
MAX_DEPTH = 96
MAX_VALUES = 256
MAX_READS = 32
MAX_WRITES = 32
MAX_AXES = 40  # tile.cuh's sets hold 62. The last ops of a kernel may add a few.

POOLS = ("max_pool", "max_pool_winner", "avg_pool", "unpool", "resample")
# These are another way to read their operand's memory.
_READS = {"interleave": interleaved, "slice": sliced}


class MustStore(Exception):
    """`node` has to come from an earlier kernel."""

    def __init__(self, node: Node) -> None:
        self.node = node


class PoolAxes(NamedTuple):
    """The axes that a window slides along, and those of the pool's input inside the window."""

    along: tuple[Axis, ...]
    inside: tuple[Axis, ...]


@dataclass(eq=False)
class Value:
    """A node at one placement: one line of the kernel.

    | kind          | detail                                                   |
    |---------------|----------------------------------------------------------|
    | read          | a Read                                                   |
    | reduce, merge | the reduced axes; a merge's operands are partial states  |
    | pool          | PoolAxes                                                 |
    | result        | none: it finishes its operand, a reduce, merge or pool   |
    | compute       | none                                                     |
    """

    kind: str
    node: Node
    placement: Placement
    args: tuple[Value, ...] = ()
    detail: Read | tuple[Axis, ...] | PoolAxes | None = None

    @property
    def axes(self) -> frozenset[Axis]:
        """The axes of the kernel along which it can vary."""
        return frozenset(axis.root for axis in flattened(self.placement))

    @property
    def reduced(self) -> frozenset[Axis]:
        assert isinstance(self.detail, tuple) and not isinstance(self.detail, Read | PoolAxes)
        return frozenset(leaves(self.detail))

    @property
    def read(self) -> Read:
        assert isinstance(self.detail, Read)
        return self.detail

    @property
    def pool(self) -> PoolAxes:
        assert isinstance(self.detail, PoolAxes)
        return self.detail


@dataclass
class Memory:
    """What earlier kernels have left."""

    stored: dict[Node, Stored] = field(default_factory=dict)
    partials: dict[tuple[object, ...], Buffer] = field(default_factory=dict)
    # These are stored before any other node uses them.
    to_store: set[Node] = field(default_factory=set)

    def limited_to(self, buffers: set[Buffer]) -> Memory:
        return Memory(
            {node: stored for node, stored in self.stored.items() if stored.buffer in buffers},
            {key: states for key, states in self.partials.items() if states in buffers},
        )


class Trace:
    """The values that compute `targets`, operands first, and the axes that they span."""

    def __init__(self, targets: Sequence[Target], memory: Memory) -> None:
        self.targets = list(targets)
        self.values: list[Value] = []
        self.results: list[Value] = []
        self._memory = memory
        self._roots = {target.node for target in targets}
        self._seen: dict[object, list[tuple[Placement, Value]]] = {}
        self._depth = self._read_count = 0
        self._windows = 0
        self._may_grow = True
        self._axes: list[Axis] = []
        self.placements: list[Placement] = []
        for target in targets:
            if len(self.results) == MAX_WRITES or self._is_full():
                raise MustStore(target.node)
            placement = self._place(target.node) if self.results else self._start(target.node)
            visit = self._reduce if target.partial else self._visit
            self.results.append(visit(target.node, placement))
            self.placements.append(placement)
            self._may_grow = False

    @property
    def axes(self) -> tuple[Axis, ...]:
        return leaves(self._axes)

    @property
    def merges(self) -> bool:
        return any(value.kind == "merge" for value in self.values)

    @property
    def reads(self) -> set[Buffer]:
        return {value.read.buffer for value in self.values if value.kind == "read"}

    def _start(self, node: Node) -> Placement:
        placement = _new_axes(node.shape, range(len(node.shape)))
        self._axes = list(flattened(placement))
        return placement

    def _place(self, node: Node) -> Placement:
        """Fits a further target onto the axes of the first."""
        placement = self._infer(node, {})
        if placement is None and node.numel == self.targets[0].node.numel:
            placement = regroup(flattened(self.placements[0]), node.shape)
        if placement is None or len(set(flattened(placement))) < len(flattened(placement)):
            raise MustStore(node)
        return placement

    def _infer(self, node: Node, known: dict[Node, Placement | None]) -> Placement | None:
        """The placement at which `node` would share operands with what is traced already."""
        if node not in known:
            is_near = len(known) < MAX_VALUES and self._depth <= MAX_DEPTH
            self._depth += 1
            known[node] = self._infer_anew(node, known) if is_near else None
            self._depth -= 1
        return known[node]

    def _infer_anew(self, node: Node, known: dict[Node, Placement | None]) -> Placement | None:
        for key in (node, state_key(node)) if node.op in (*POOLS, "reduce") else (node,):
            for placement, _ in self._seen.get(key, ()):
                if _is_outside_windows(placement):
                    return placement
        if node.op in (*POOLS, *_READS, "cat") or node in self._memory.stored:
            return None
        for arg in node.args:
            below = self._infer(arg, known)
            if below is None:
                continue
            if node.op == "reshape":
                return regroup(flattened(below), node.shape)
            if node.op == "permute":
                return tuple(below[dim] for dim in node.order)
            if node.op == "reduce" or arg.shape == node.shape:
                return broadcast(below, node.shape)
        return None

    def _find(self, key: object, placement: Placement) -> Value | None:
        for seen, value in self._seen.get(key, ()):
            if seen == placement or refined(seen) == refined(placement):
                return value
        return None

    def _add(self, value: Value, key: object = None) -> Value:
        self.values.append(value)
        self._read_count += value.kind == "read"
        if key is not None:
            self._seen.setdefault(key, []).append((value.placement, value))
        return value

    def _visit(self, node: Node, placement: Placement) -> Value:
        if found := self._find(node, placement):
            return found
        self._depth += 1
        value = self._compute(node, placement)
        self._depth -= 1
        # Again on the way up: in a run of adds, the walk meets no tensor until it has turned.
        is_computed = node.args and node not in self._memory.stored
        if is_computed and node not in self._roots and self._is_full():
            raise MustStore(node)
        self._seen.setdefault(node, []).append((placement, value))
        return value

    def _compute(self, node: Node, placement: Placement) -> Value:
        if stored := self._memory.stored.get(node):
            return self._add(Value("read", node, placement, detail=Read(*stored)))
        if node.op in _READS:
            if not (source := self._memory.stored.get(node.args[0])):
                raise MustStore(node.args[0])
            return self._add(Value("read", node, placement, detail=_READS[node.op](node, source)))
        if node.op == "cat":
            raise MustStore(node)
        if node not in self._roots and node.args:
            is_wanted = node in self._memory.to_store or node.op == "copy"
            if is_wanted or self._depth > MAX_DEPTH or self._is_full():
                raise MustStore(node)
        if node.op == "reshape":
            below = regroup(flattened(placement), node.args[0].shape)
            if below is None:
                raise MustStore(node)
            return self._visit(node.args[0], below)
        if node.op == "permute":
            back = tuple(placement[node.order.index(dim)] for dim in range(len(placement)))
            return self._visit(node.args[0], back)
        if node.op in ("detach", "copy"):
            return self._visit(node.args[0], placement)
        if node.op in POOLS:
            return self._add(Value("result", node, placement, (self._pool(node, placement),)))
        if node.op == "reduce" and reduced_count(node) > 1:
            return self._add(Value("result", node, placement, (self._reduce(node, placement),)))
        args = tuple(self._visit(arg, broadcast(placement, arg.shape)) for arg in node.args)
        return self._add(Value("compute", node, placement, args))

    def _is_full(self) -> bool:
        return (
            len(self.values) > MAX_VALUES
            or self._read_count > MAX_READS
            or len(self.axes) > MAX_AXES
        )

    def _reduce(self, node: Node, placement: Placement) -> Value:
        key = state_key(node)
        if self._windows:
            raise MustStore(node)
        if found := self._find(key, placement):
            return found
        kept = set(flattened(placement))
        free = [axis for axis in self.axes if axis not in kept]
        partial = self._memory.partials.get(key)
        if partial is not None:
            return self._add(self._merge(node, placement, partial, free), key)

        source, dims = node.args[0], node.reduction.dims
        if not free and self._may_grow:
            along: Placement | None = _new_axes(source.shape, dims)
        elif volume(free) == reduced_count(node):
            along = regroup(free, [source.shape[dim] for dim in dims])
        else:
            along = None
        if along is None:
            raise MustStore(node)
        below = tuple(along[dims.index(d)] if d in dims else p for d, p in enumerate(placement))
        if not free:
            self._may_grow = False
            self._axes = list(flattened(below)) + [a for a in self.axes if a.size == 1]
            _mark_batch(below)
        if len(source.shape) == 1 or node.reduction.reducer not in ("sum", "moments"):
            # Statistics and gradients are summed over a batch. For a softmax, dim 0 is just a dim.
            for axis in flattened(along):
                axis.batched = False
        operands = tuple(self._visit(arg, broadcast(below, arg.shape)) for arg in node.args)
        return self._add(Value("reduce", node, placement, operands, flattened(along)), key)

    def _merge(self, node: Node, placement: Placement, states: Buffer, free: list[Axis]) -> Value:
        count = states.shape[0]
        if not free and self._may_grow:
            self._may_grow = False
            _mark_batch(placement)
            free = [Axis(count, batched=True, typical=states.typical_parts)]
            self._axes = [*free, *self._axes]
        elif len(self.targets) == 1 or free != self._axes[:1] or free[0].size != count:
            raise MustStore(node)
        assert states.strides is not None
        strides = (states.strides[0], *states.strides[2:])
        spread = (tuple(free), *placement)
        words = tuple(
            self._add(Value("read", node, spread, detail=Read(states, strides, word)))
            for word in range(REDUCERS[node.reduction.reducer].state_size)
        )
        return Value("merge", node, placement, words, tuple(free))

    def _pool(self, node: Node, placement: Placement) -> Value:
        key = state_key(node)
        dims = node.resampling.dims if node.op == "resample" else _pooled_dims(node)
        # Within a window, there is room for one more that only moves elements, as a pad does.
        nests = self._windows == 1 and node.op == "resample" and node.resampling.only_moves
        if (self._windows and not nests) or any(len(leaves(placement[dim])) > 1 for dim in dims):
            raise MustStore(node)
        if found := self._find(key, placement):
            return found
        along = []
        for axes in (placement[dim] for dim in dims):
            if not axes:
                self._axes.append(Axis(1))
            along.append(leaves(axes)[0] if axes else self._axes[-1])
            along[-1].pinned = True
        inside = [
            Axis(node.args[0].shape[dim], pinned=True, slides_with=axis)
            for dim, axis in zip(dims, along, strict=True)
        ]
        moved = {d: (axis,) if axis.size > 1 else () for d, axis in zip(dims, inside, strict=True)}
        below = tuple(moved.get(dim, axes) for dim, axes in enumerate(placement))
        self._windows, self._may_grow = self._windows + 1, False
        args = tuple(self._visit(arg, below) for arg in node.args)
        self._windows -= 1
        return self._add(
            Value("pool", node, placement, args, PoolAxes(tuple(along), tuple(inside))), key
        )


def _pooled_dims(node: Node) -> tuple[int, ...]:
    return tuple(range(len(node.shape))[-len(node.window.kernel) :])


def _new_axes(shape: Shape, dims: Sequence[int]) -> Placement:
    return tuple((Axis(shape[dim], batched=dim == 0),) if shape[dim] > 1 else () for dim in dims)


def _mark_batch(placement: Placement) -> None:
    """The batch is the first dim of the largest value, which may not be that of the target."""
    for axis in flattened(placement):
        axis.batched = axis in leaves(placement[0])[:1]


def _is_outside_windows(placement: Placement) -> bool:
    return all(axis.slides_with is None for axis in flattened(placement))
