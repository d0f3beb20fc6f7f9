"""A cat that extends an earlier one where it lies, so that only the new pieces are copied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_traced, needs_formula, plain_apply
from cupy_kernels.reductions.ir.nodes import Shape


@dataclass(frozen=True)
class GrowingCat:
    """``torch.cat(pieces, dim)``, as a slice from `start` of a tensor with room for later cats.

    Nothing may write to the result, since it shares memory with the others but no version counter.

    Attributes:
        shape, strides, dtype: those of the whole tensor.
        copies: for each piece, ``copy(destination, piece)``.
        earlier: which piece is the cat before this one, if any.
        of_convs: the pieces that convs made. torch would make their gradients dense twice.
    """

    dim: int
    start: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    copies: tuple[Callable[[Tensor, Tensor], object], ...]
    earlier: int | None
    of_convs: tuple[int, ...] = ()

    def __call__(self, *pieces: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or is_traced() or needs_formula():
            order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
            joined = torch.cat(pieces, self.dim).permute(order).contiguous()
            return joined.movedim(tuple(range(len(order))), order)
        result: Tensor = _grow(self, *pieces)
        return result

    def fill(self, pieces: Sequence[Tensor]) -> Tensor:
        in_place = self.earlier if self._holds_room(pieces) else None
        if in_place is None:
            whole = pieces[0].new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        else:
            whole = pieces[in_place].data.as_strided(self.shape, self.strides, 0)
        end = self.start
        for index, (piece, copy) in enumerate(zip(pieces, self.copies, strict=True)):
            if index != in_place:
                copy(whole.narrow(self.dim, end, piece.shape[self.dim]), piece)
            end += piece.shape[self.dim]
        return whole.narrow(self.dim, self.start, end - self.start).data

    def _holds_room(self, pieces: Sequence[Tensor]) -> bool:
        """Whether the earlier cat still lies in the whole tensor, and is not a copy."""
        if self.earlier is None:
            return False
        earlier = pieces[self.earlier]
        size = torch.Size(self.shape).numel() * self.dtype.itemsize
        return earlier.stride() == self.strides and earlier.untyped_storage().nbytes() == size


class _Grow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cat: GrowingCat, *pieces: Tensor) -> Tensor:
        ctx.cat, ctx.sizes = cat, [piece.shape[cat.dim] for piece in pieces]
        ctx.set_materialize_grads(False)
        return cat.fill(pieces)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(ctx.sizes))
        parts = list(grad.split(ctx.sizes, ctx.cat.dim))
        for index in ctx.cat.of_convs:
            parts[index] = parts[index].movedim(1, -1).contiguous().movedim(-1, 1)
        return None, *parts


_grow = plain_apply(_Grow)
