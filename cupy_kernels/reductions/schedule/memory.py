"""The tensors that a schedule reads and writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...runtime.dtypes import ITEMSIZE
from ..ir.nodes import Node, Shape


@dataclass(eq=False)
class Buffer:
    """One allocation. Scratch gets its strides from the first pass that is planned to write it."""

    role: str  # "in", "out", "scratch" or "states"; it begins the name of a kernel's parameter.
    shape: Shape
    dtype: str
    strides: Shape | None = None
    alignment: int = 16  # Of the first element, in bytes.
    typical_parts: int = 1  # For partial states: how many there are at the typical batch size.

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def span(self) -> int:
        """The number of elements from the first to just past the last."""
        assert self.strides is not None
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class Stored(NamedTuple):
    """Where a node's value lies. The strides differ from the buffer's after a reshape."""

    buffer: Buffer
    strides: Shape


class Jump(NamedTuple):
    """At index i of `dim`, an address lies (i + shift) // period * distance beyond the strides'."""

    dim: int
    period: int
    shift: int
    distance: int


class Read(NamedTuple):
    """Where a kernel finds a value: one `word` of partial states, or interleaved by `jumps`."""

    buffer: Buffer
    strides: Shape
    word: int | None = None
    start: int = 0
    jumps: tuple[Jump, ...] = ()


def interleaved(node: Node, source: Stored) -> Read:
    """An `interleave` node within the memory of its operand."""
    strides, start, jumps = list(source.strides), 0, []
    phase_stride = source.strides[1] * node.shape[1]
    for dim, (period, shift) in reversed(list(enumerate(zip(*node.phases, strict=True), 2))):
        if period > 1:
            jumps.append(Jump(dim, period, shift, strides[dim] - period * phase_stride))
            strides[dim] = phase_stride
            phase_stride *= period
        start += shift * strides[dim]
    return Read(source.buffer, tuple(strides), None, start, tuple(jumps))


def sliced(node: Node, source: Stored) -> Read:
    """A `slice` node within the memory of its operand."""
    return Read(*source, start=node.cut.start * source.strides[node.cut.dim])


class Target(NamedTuple):
    """One thing that a pass writes: a node, or for a `partial` one, unmerged states of a reducer.

    Partial states lie in a buffer of shape (parts, words of a state, *node.shape). A piece of a
    cat lies in the cat's buffer, from element `start`.
    """

    node: Node
    buffer: Buffer
    partial: bool = False
    start: int = 0


def state_key(node: Node) -> tuple[object, ...]:
    """Equal for nodes that come from one computation, such as a mean and its variance."""
    if node.op == "reduce":
        return (node.args[0], node.reduction.reducer, node.reduction.dims)
    return (node.args, node.op.removesuffix("_winner"), node.detail)
