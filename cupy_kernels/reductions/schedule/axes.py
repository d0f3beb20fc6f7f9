"""The axes that a kernel iterates over, and how the dims of a tensor map onto them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir.nodes import Shape

# Choices that shape the source assume this batch, so that the real one never causes a compile.
TYPICAL_BATCH = 256


@dataclass(eq=False)
class Axis:
    """One loop of a kernel. A reshape may later split it into `parts`, slowest first."""

    size: int
    # Whether the size changes with the batch. The source then assumes `typical`, and no divisor.
    batched: bool = False
    typical: int = TYPICAL_BATCH
    # A window slides along a pinned axis, so it is neither split nor merged.
    pinned: bool = False
    # Inside a window, a dim runs over the pool's input. This is the axis of its output.
    slides_with: Axis | None = None
    parts: tuple[Axis, ...] = ()

    @property
    def root(self) -> Axis:
        """The kernel's own axis, outside all windows."""
        return self.slides_with.root if self.slides_with else self

    def split(self, leading: int) -> None:
        """Becomes two axes, of which the slower has size `leading`."""
        self.parts = (Axis(leading, self.batched), Axis(self.size // leading))


# For each dim of a tensor, the axes that it runs over, slowest first. A dim of size 1 has none.
Placement = tuple[tuple[Axis, ...], ...]


def leaves(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes, with each that was split replaced by its parts."""
    found: tuple[Axis, ...] = ()
    for axis in axes:
        found += leaves(axis.parts) if axis.parts else (axis,)
    return found


def refined(placement: Placement) -> Placement:
    return tuple(map(leaves, placement))


def flattened(placement: Placement) -> tuple[Axis, ...]:
    return leaves(sum(placement, ()))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def typical_volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.typical if axis.batched else axis.size for axis in axes)


def fixed_volume(axes: Iterable[Axis]) -> int:
    """The factor of the volume that holds at any batch size."""
    return math.prod(axis.size for axis in axes if not axis.batched)


def broadcast(placement: Placement, shape: Shape) -> Placement:
    """The placement of an operand of `shape` in a pointwise op whose result has `placement`."""
    aligned = placement[len(placement) - len(shape) :]
    return tuple(axes if size != 1 else () for axes, size in zip(aligned, shape, strict=True))


def regroup(axes: Sequence[Axis], shape: Sequence[int]) -> Placement | None:
    """Deals the axes out to the dims of `shape`, splitting where needed; None if none fit."""
    queue = [axis for axis in leaves(axes) if axis.size != 1]
    placement = []
    for size in shape:
        taken = []
        while size > 1:
            axis = queue.pop(0)
            if size % axis.size:
                if axis.size % size or axis.pinned:
                    return None
                axis.split(size)
                axis, rest = axis.parts
                queue.insert(0, rest)
            taken.append(axis)
            size //= axis.size
        placement.append(tuple(taken))
    return tuple(placement)


def strides_along(placement: Placement, strides: Shape) -> dict[Axis, int]:
    """A tensor's non-zero stride along each axis of the kernel."""
    result = {}
    for axes, stride in zip(placement, strides, strict=True):
        for axis in reversed(leaves(axes)):
            if stride:
                result[axis.root] = stride
            stride *= axis.size
    return result
