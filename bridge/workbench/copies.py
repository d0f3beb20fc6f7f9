"""Copies of tensors that lie in memory as the originals do, and show a write beside them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.tensors import addresses, span
from cupy_kernels.runtime.arguments import overlaps

# A copy keeps its address modulo this many bytes, so a misaligned view stays misaligned.
_ALIGNMENT = 64
# Memory that belongs to no element holds this, and so do this many places past the end.
_FENCE, _MARGIN = 113, 64


class _Block(NamedTuple):
    """The memory of some overlapping tensors. `gaps` marks what lies between their elements."""

    name: str
    before: Tensor
    body: Tensor
    after: Tensor
    gaps: Tensor | None


class Copies:
    """Detached copies with the same strides, gaps, misalignment and overlaps with each other."""

    def __init__(self, tensors: Mapping[str, Tensor], promote: bool = False) -> None:
        self._copies: dict[int, Tensor] = {}
        self._blocks: list[_Block] = []
        names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
        for group in _overlapping(list({id(t): t for t in tensors.values()}.values())):
            dtype = promoted(group[0].dtype) if promote else group[0].dtype
            self._copy(names[id(group[0])], group, dtype)

    def of(self, tensor: Tensor) -> Tensor:
        """The copy of one of the tensors."""
        return self._copies[id(tensor)]

    def strays(self) -> dict[str, str]:
        """Describe the writes that have landed beside the elements, by the tensor's name."""
        found = {}
        for name, before, body, after, gaps in self._blocks:
            fence = body.new_full((), _FENCE)
            counts = [(before != fence).sum(), (after != fence).sum()]
            counts += [] if gaps is None else [((body != fence) & gaps).sum()]
            places = "before its start", "past its end", "between its elements"
            for place, count in zip(places, torch.stack(counts).tolist(), strict=False):
                if count:
                    found[name] = f"{count} places {place} were overwritten"
        return found

    def _copy(self, name: str, group: list[Tensor], dtype: torch.dtype) -> None:
        first = group[0]
        if first.numel() == 0:
            self._copies[id(first)] = first.new_empty_strided(
                first.shape, first.stride(), dtype=dtype
            )
            return
        lead = first.data_ptr() % _ALIGNMENT // first.itemsize
        starts = [(tensor.data_ptr() - first.data_ptr()) // first.itemsize for tensor in group]
        length = max(start + span(tensor) for start, tensor in zip(starts, group, strict=True))
        memory = first.new_full((lead + length + _MARGIN,), _FENCE, dtype=dtype)
        before, body, after = memory.split([lead, length, _MARGIN])
        dense = first.numel() == length and not overlaps(first.shape, first.stride())
        gaps = None if dense else torch.ones_like(body, dtype=torch.bool)
        for start, tensor in zip(starts, group, strict=True):
            shape, strides, reach = tensor.shape, tensor.stride(), span(tensor)
            body[start : start + reach] = tensor.detach().as_strided((reach,), (1,))
            self._copies[id(tensor)] = memory.as_strided(shape, strides, lead + start).detach()
            if gaps is not None:
                gaps.as_strided(shape, strides, start).fill_(False)
        if gaps is not None:
            torch.where(gaps, after[0].clone(), body, out=body)
        self._blocks.append(_Block(name, before, body, after, gaps))


def promoted(dtype: torch.dtype) -> torch.dtype:
    """The dtype that stands for `dtype` in the float64 run."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def _overlapping(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group the tensors whose stretches of memory meet, each group in the order of addresses."""
    kinds: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() == 0:
            yield [tensor]
        else:
            kind = tensor.device, tensor.dtype, tensor.is_conj(), tensor.is_neg()
            kinds.setdefault(kind, []).append(tensor)
    for alike in kinds.values():
        group: list[Tensor] = []
        end = 0
        for tensor in sorted(alike, key=Tensor.data_ptr):
            if group and tensor.data_ptr() >= end:
                yield group
                group = []
            group.append(tensor)
            end = max(end, addresses(tensor).stop)
        yield group
