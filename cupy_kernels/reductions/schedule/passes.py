"""Cuts a chain into the fewest kernels.

First each result gets a kernel of its own, which recomputes all that it can and asks for the rest
to be stored by earlier kernels. Then kernels that read the same memory are joined.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping, Sequence

from ...runtime.device import Device
from ...runtime.dtypes import ITEMSIZE
from ..ir.nodes import REDUCERS, Node, Shape, dense_strides, stored_dtype
from .axes import volume
from .geometry import Geometry
from .grouping import Grouping, Policy
from .memory import Buffer, Stored, Target, state_key
from .repeats import better_stored
from .trace import Memory, MustStore, Trace

# The bytes that move in the time that one more launch takes.
_LAUNCH_BYTES = 2**22
# Pieces of a cat that start within this many bytes share cache lines, and so a kernel.
_LINE_BYTES = 128

# A task yields each task that must come first: calls would nest as deep as the chain is long.
Task = Iterator["Task"]


def best_schedule(
    given: Mapping[Node, Stored],
    targets: Sequence[Target],
    keep: Sequence[Node],
    real: str,
    device: Device,
    readable: Sequence[Target] = (),
) -> Schedule:
    """Where some reductions are partial and others are not, all partial may take fewer passes.

    The targets `readable` may be read back, rounded, where that moves less than their operands do.
    """
    schedules = [Schedule(given, targets, keep, real, device)]
    groupings = [kernel.grouping for kernel in schedules[0].kernels]
    if any(g.partials for g in groupings) and any(
        g.reductions and not (g.partials or g.trace.merges) for g in groupings
    ):
        schedules.append(Schedule(given, targets, keep, real, device, prefer_partial=True))
    if readable and len(groupings) > 1:
        schedules.append(Schedule(given, targets, keep, real, device, read_back=readable))
    return min(schedules, key=Schedule.cost)


class Schedule:
    """The kernels that compute `targets` from what is `given`.

    The nodes in `keep` are stored on the way; `memory.stored` says where. The targets `read_back`
    come first, and the others read them.
    """

    def __init__(
        self,
        given: Mapping[Node, Stored],
        targets: Sequence[Target],
        keep: Sequence[Node],
        real: str,
        device: Device,
        prefer_partial: bool = False,
        read_back: Sequence[Target] = (),
    ) -> None:
        self._policy = Policy(
            ITEMSIZE[real], 8 if device.has_clusters else 1, prefer_partial, frozenset(keep)
        )
        self._real, self._device = real, device
        self._keep = keep
        self._layouts = [(node.shape, stored.strides) for node, stored in given.items()]
        self._layouts[:0] = [(node.shape, buffer.strides or ()) for node, buffer, *_ in targets]
        to_store = set(keep)
        while True:
            self.memory = Memory(dict(given), to_store=set(to_store))
            self._passes: list[Trace] = []
            for target in dict.fromkeys([*read_back, *targets]):
                _run(self._realize(target))
                if target in read_back:
                    stored = Stored(target.buffer, target.buffer.strides or ())
                    self.memory.stored.setdefault(target.node, stored)
            for node in keep:
                _run(self._store(node))
            repeated = better_stored(self._passes) - to_store
            if not repeated:
                break
            to_store |= repeated
        self.kernels = self._join()

    def cost(self) -> float:
        """About how many bytes move, at the typical batch size."""
        return sum(
            _LAUNCH_BYTES + sum(o.weight for o in kernel.grouping.operands if not o.is_partial)
            for kernel in self.kernels
        )

    def _geometry(self, trace: Trace) -> Geometry:
        """Also gives a layout to the scratch that has none yet."""
        grouping = Grouping(trace, self._policy)
        unplaced = [t for t in trace.targets if t.buffer.strides is None and not t.partial]
        for target in unplaced:
            target.buffer.strides = grouping.natural_strides(target)
        return Geometry(Grouping(trace, self._policy) if unplaced else grouping, self._device)

    def _realize(self, target: Target, or_split: bool = False) -> Generator[Task, None, bool]:
        """Adds the pass that writes `target`, after those that it needs. False if it gave up."""
        if target.node.op == "cat":
            yield self._realize_pieces(target)
            return True
        while True:
            try:
                trace = Trace([target], self.memory)
                self._geometry(trace)
            except MustStore as need:
                node = need.node
                if node.op == "reshape":
                    yield self._store_reshaped(node)
                elif node is not target.node or target.buffer.role in ("in", "out"):
                    yield self._store(node, or_split=True)
                else:
                    assert not target.partial, f"no kernel can begin {node}"
                    yield self._split(node)
                    if or_split:
                        return False
            else:
                self._passes.append(trace)
                return True

    def _realize_pieces(self, target: Target) -> Task:
        """The kernel of each piece of a cat writes it in its place."""
        node, buffer, _, start = target
        if buffer.strides is None:
            buffer.strides = self._usual_strides(node.shape)
        for piece in node.args:
            yield self._realize(Target(piece, buffer, start=start))
            start += piece.shape[node.cut.dim] * buffer.strides[node.cut.dim]

    def _store(self, node: Node, or_split: bool = False) -> Task:
        """With `or_split`, a long reduction is only begun: its user may do the merge itself."""
        if node in self.memory.stored:
            return
        buffer = Buffer("scratch", node.shape, stored_dtype(node, self._real))
        if node.op == "copy":
            buffer.strides = self._usual_strides(node.shape)
            source = self.memory.stored.get(node.args[0])
            if source and _fastest(node.shape, source.strides) == _fastest(
                node.shape, buffer.strides
            ):
                self.memory.stored[node] = source
                return
        or_split = or_split and node not in self.memory.to_store
        if (yield from self._realize(Target(node, buffer), or_split)):
            assert buffer.strides is not None
            self.memory.stored[node] = Stored(buffer, buffer.strides)

    def _store_reshaped(self, node: Node) -> Task:
        """No split of the axes fits both shapes, but row-major memory does."""
        source = node.args[0]
        stored = self.memory.stored.get(source)
        if stored is None or stored.strides != dense_strides(source.shape):
            buffer = Buffer("scratch", source.shape, self._real, dense_strides(source.shape))
            yield self._realize(Target(source, buffer))
        else:
            buffer = stored.buffer
        self.memory.stored[node] = Stored(buffer, dense_strides(node.shape))

    def _split(self, node: Node) -> Task:
        """Leaves partial states of a reduction, which every later trace then merges."""
        assert node.op == "reduce" and state_key(node) not in self.memory.partials, node
        words = REDUCERS[node.reduction.reducer].state_size
        buffer = Buffer("states", (1, words, *node.shape), self._real)
        yield self._realize(Target(node, buffer, partial=True))
        self.memory.partials[state_key(node)] = buffer

    def _usual_strides(self, shape: Shape) -> Shape:
        """Dense strides in the layout of the chain's largest tensor of this rank."""
        alike = [layout for layout in self._layouts if len(layout[0]) == len(shape)]
        if not alike:
            return dense_strides(shape)
        _, strides = max(alike, key=lambda layout: math.prod(layout[0]))
        return dense_strides(shape, sorted(range(len(shape)), key=lambda dim: -strides[dim]))

    def _join(self) -> list[Geometry]:
        """Takes the passes in order, and lets each absorb the later ones that fit in its kernel."""
        waiting, kernels = list(self._passes), []
        while waiting:
            trace = self._traced_again(waiting.pop(0))
            for other in list(waiting):
                later = [rest for rest in waiting if rest is not other]
                unwritten = {target.buffer for rest in later for target in rest.targets}
                if not other.reads & unwritten and (joined := self._joined(trace, other)):
                    trace, waiting = joined, later
            needed = {buffer for other in waiting for buffer in other.reads}
            needed |= {self.memory.stored[node].buffer for node in self._keep}
            targets = [t for t in trace.targets if t.buffer.role != "scratch" or t.buffer in needed]
            kernels.append(self._fitted(targets, trace.reads) or self._geometry(trace))
        return kernels

    def _traced_again(self, trace: Trace) -> Trace:
        """Joining changes how many partial states a kernel leaves for its readers."""
        return Trace(trace.targets, self.memory.limited_to(trace.reads)) if trace.merges else trace

    def _fitted(self, targets: Sequence[Target], reads: set[Buffer]) -> Geometry | None:
        try:
            return (
                self._geometry(Trace(targets, self.memory.limited_to(reads))) if targets else None
            )
        except MustStore:
            return None

    def _joined(self, first: Trace, second: Trace) -> Trace | None:
        """One trace for both, if that saves reading something twice or a launch of a merge."""
        written = {target.buffer for target in first.targets if target.buffer.role != "in"}
        is_related = second.reads & written or _regions(first) & _regions(second)
        if not ((first.merges and second.merges) or is_related):
            return None
        # States are merged across blocks, so they cannot be read by the kernel that leaves them.
        if any(buffer.role == "states" for buffer in second.reads & written):
            return None
        # A small result is not worth a place in a large kernel, but it can follow a merge.
        sizes = {volume(first.axes), first.targets[0].node.numel if first.merges else None}
        if volume(self._traced_again(second).axes) not in sizes:
            return None
        for targets in (first.targets + second.targets, second.targets + first.targets):
            if geometry := self._fitted(targets, (first.reads | second.reads) - written):
                return geometry.grouping.trace
        return None


def _regions(trace: Trace) -> set[tuple[Buffer, int]]:
    """The memory that a pass touches. Pieces of a cat that start far apart have none in common."""
    starts = [
        (value.read.buffer, value.read.start) for value in trace.values if value.kind == "read"
    ]
    starts += [(target.buffer, target.start) for target in trace.targets]
    return {(buffer, start * buffer.itemsize // _LINE_BYTES) for buffer, start in starts}


def _run(task: Task) -> None:
    stack = [task]
    while stack:
        if (first := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(first)


def _fastest(shape: Shape, strides: Shape) -> int | None:
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    return min(moving, key=strides.__getitem__, default=None)
