"""Lets autograd join the gradients of neighbouring slices of one tensor without copying them.

When widths, heights and derivatives are slices of a conditioner's output, the kernel writes their
gradients side by side in one buffer, which is the gradient of that output. Autograd does not know
this. It concatenates the three after a ``split``; after ``output[..., a:b]`` it pads each with
zeros and adds them up. Either takes several times as long as the spline's two kernels.

The tensors here have the values that plain ones would have, so hooks and ``autograd.grad`` see the
usual gradients. They only recognise those three operations, and answer them with the buffer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_SLICING_NODES = ("SliceBackward0", "SplitBackward0", "SplitWithSizesBackward0")

Span = tuple[int, int]


def are_slices(tensors: Sequence[Tensor]) -> bool:
    """Tell whether autograd will pass the gradient of each tensor on to its source."""
    return all([type(tensor.grad_fn).__name__ in _SLICING_NODES for tensor in tensors])


def split_gradient(buffer: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Return ``buffer.split(sizes, -1)``, as parts that cost nothing to join."""
    parts: list[Tensor] = []
    start = 0
    for size in sizes:
        parts.append(GradientColumns(buffer, [(start, start + size)], padded=False))
        start += size
    return parts


class GradientColumns(Tensor):
    """One span of the last axis of ``buffer``; if ``padded``, all of it, 0 outside ``spans``."""

    buffer: Tensor
    spans: list[Span]
    padded: bool
    plain: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, buffer: Tensor, spans: list[Span], padded: bool) -> "GradientColumns":
        width = buffer.shape[-1] if padded else spans[0][1] - spans[0][0]
        self: GradientColumns = Tensor._make_wrapper_subclass(
            cls,
            (*buffer.shape[:-1], width),
            buffer.stride(),
            dtype=buffer.dtype,
            device=buffer.device,
        )
        self.buffer, self.spans, self.padded, self.plain = buffer, spans, padded, None
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        shortcut = None if kwargs else _SHORTCUTS.get(operator)
        result = shortcut(*args) if shortcut else None
        if result is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.to_plain, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def to_plain(self) -> Tensor:
        """Return an ordinary tensor with these values, which from now on holds them."""
        if self.plain is None and not self.padded:
            self.plain = self.buffer[..., slice(*self.spans[0])]
        elif self.plain is None:
            self.plain = torch.zeros_like(self.buffer)
            for start, end in self.spans:
                self.plain[..., start:end] = self.buffer[..., start:end]
        return self.plain


def _untouched(tensors: Sequence[Any], padded: bool) -> bool:
    """Tell whether all are columns of one buffer that no other operation has had access to."""
    return all(
        type(tensor) is GradientColumns
        and tensor.buffer is tensors[0].buffer
        and tensor.padded == padded
        and tensor.plain is None
        for tensor in tensors
    )


def _is_whole(spans: Sequence[Span], buffer: Tensor) -> bool:
    starts, ends = zip(*spans, strict=True)
    return (*starts, buffer.shape[-1]) == (0, *ends)


def _concatenate(parts: Sequence[Any], dim: int = 0) -> Tensor | None:
    if not _untouched(parts, padded=False) or dim not in (-1, parts[0].dim() - 1):
        return None
    buffer = parts[0].buffer
    return buffer if _is_whole([part.spans[0] for part in parts], buffer) else None


def _pad(
    part: Any, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor | None:
    if not _untouched([part], padded=False) or dim not in (-1, part.dim() - 1):
        return None
    place = slice(start, end, step).indices(shape[-1])
    if tuple(shape) != part.buffer.shape or place != (*part.spans[0], 1):
        return None
    return GradientColumns(part.buffer, part.spans, padded=True)


def _add(first: Any, second: Any) -> Tensor | None:
    if not _untouched([first, second], padded=True) or set(first.spans) & set(second.spans):
        return None
    spans, buffer = sorted(first.spans + second.spans), first.buffer
    return buffer if _is_whole(spans, buffer) else GradientColumns(buffer, spans, padded=True)


_SHORTCUTS: dict[Any, Any] = {
    _aten.cat.default: _concatenate,
    _aten.slice_backward.default: _pad,
    _aten.add.Tensor: _add,
}
