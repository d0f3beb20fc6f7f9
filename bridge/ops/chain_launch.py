"""Allocates and launches one planned chain on torch tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bridge.launch import run
from cupy_kernels.reductions.emit.plan import Layout, plan_chain
from cupy_kernels.reductions.ir.nodes import Chain, Node, Shape, dense_strides, is_dense
from cupy_kernels.reductions.schedule.memory import Buffer
from cupy_kernels.runtime.background import finish_compiling, start_compiling
from cupy_kernels.runtime.device import CPU, get_device


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.stride(), math.gcd(tensor.data_ptr(), 16))


def gradient_strides(shape: Shape, strides: Shape) -> Shape:
    """A tensor's own strides if they are dense, and otherwise dense ones in the same order."""
    if is_dense(shape, strides):
        return strides
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    return dense_strides(shape, None if 0 in strides else order)


def packed(sizes: Iterable[int]) -> list[int]:
    """Where blocks of these many bytes start within one allocation, and last, where it ends."""
    return list(itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0))


class Launcher:
    """A chain's kernels, for inputs of one signature.

    An allocation takes the host as long as a launch, so all scratch is one tensor of bytes, and so
    are the nodes in `keep`. A backward chain takes that tensor once, for the inputs `from_kept`.
    Outputs may be written over the inputs `spare`, which come before those.
    """

    def __init__(
        self,
        chain: Chain,
        layouts: Sequence[Layout],
        device: torch.device,
        keep: Sequence[Node] = (),
        from_kept: range = range(0),
        spare: Sequence[int] = (),
    ) -> None:
        self._card = get_device(device.index if device.type == "cuda" else CPU)
        self.device = device
        self.plan = plan = plan_chain(chain, layouts, self._card, keep, spare)
        self.kept_strides = [plan.buffers[slot].strides or () for slot in plan.kept]

        # Each buffer lies in one of a call's tensors, at some number of bytes from its start.
        first, last = len(chain.inputs), len(chain.inputs) + len(chain.outputs)
        received = packed(plan.buffers[s].span * plan.buffers[s].itemsize for s in from_kept)
        fewer = max(len(from_kept) - 1, 0)
        self._places = {slot: (slot - fewer * (slot >= from_kept.stop), 0) for slot in range(last)}
        self._places |= {slot: (from_kept[0], received[i]) for i, slot in enumerate(from_kept)}
        self._whole = set(range(last)).difference(from_kept)
        self._new = [(b.shape, b.strides or (), _dtype(b)) for b in plan.buffers[first:last]]
        scratch = [slot for slot in range(last, len(plan.buffers)) if slot not in plan.kept]
        for slots in filter(None, (plan.kept, scratch)):
            offsets = packed(plan.buffers[s].span * plan.buffers[s].itemsize for s in slots)
            tensor = first - fewer + len(self._new)
            self._places |= {slot: (tensor, offsets[i]) for i, slot in enumerate(slots)}
            self._new.append(((offsets[-1],), (1,), torch.uint8))
        self._results = len(chain.outputs) + bool(keep)
        self._homes = {new - first: old for new, old in plan.overwritten.items()}

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The empty outputs, followed by the kept nodes' tensor if there are any."""
        return [
            tensors[self._homes[index]].detach()
            if index in self._homes
            else tensors[0].new_empty_strided(shape, strides, dtype=dtype)
            for index, (shape, strides, dtype) in enumerate(self._new[: self._results])
        ]

    def launch(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Fills what `allocate` gave."""
        scratch = [tensors[0].new_empty(n, dtype=t) for n, _, t in self._new[self._results :]]
        arrays = [*tensors, *outputs, *scratch]
        self.prepare()
        finish_compiling(self.plan.kernels, self._card)
        for plan, slots, numbers, _ in self.plan.steps:
            run(plan, *(self._flat(arrays, slot) for slot in slots), numbers)

    def prepare(self) -> None:
        """Starts compiling, unless a graph is being captured: other threads must then keep away."""
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            start_compiling(self.plan.kernels, self._card)

    def _flat(self, arrays: list[Tensor], slot: int) -> Tensor:
        """The memory of a buffer as a contiguous tensor, which is all that a raw pointer takes."""
        buffer, (array, offset) = self.plan.buffers[slot], self._places[slot]
        if slot in self._whole:
            return arrays[array].as_strided((buffer.span,), (1,))
        return arrays[array][offset : offset + buffer.span * buffer.itemsize].view(_dtype(buffer))


def _dtype(buffer: Buffer) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, buffer.dtype)
    return dtype
