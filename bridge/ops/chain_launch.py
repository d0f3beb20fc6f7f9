"""Allocates and launches one planned chain on torch tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.launch import run
from bridge.modes import observers
from cupy_kernels.reductions.emit.plan import Layout, plan_chain
from cupy_kernels.reductions.ir.nodes import Chain, Node, Shape, dense_strides, is_dense
from cupy_kernels.reductions.schedule.memory import Buffer
from cupy_kernels.runtime.background import finish_compiling, start_compiling
from cupy_kernels.runtime.build import Build
from cupy_kernels.runtime.device import CPU, get_device
from cupy_kernels.runtime.dtypes import ITEMSIZE
from cupy_kernels.runtime.geometry import Triple, check_block, check_grid
from cupy_kernels.runtime.kernel import Kernel

Signature = tuple[tuple[object, ...], ...]


def signature_of(tensors: Sequence[Tensor]) -> Signature:
    """All that a plan depends on."""
    return tuple([(t.shape, t.stride(), t.dtype, t.data_ptr() & 15, t.device) for t in tensors])


def expected_signature(tensors: Sequence[Tensor], device: torch.device) -> Signature:
    """The signature that these meta tensors will have on `device`."""
    return tuple((*fields[:-1], device) for fields in signature_of(tensors))


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.stride(), math.gcd(tensor.data_ptr(), 16))


def gradient_strides(tensor: Tensor) -> Shape:
    """The tensor's own strides if they are dense, and otherwise dense ones in the same order."""
    shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
    if is_dense(shape, strides):
        return strides
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    return dense_strides(shape, None if 0 in strides else order)


def packed(sizes: Iterable[int]) -> list[int]:
    """Where blocks of these many bytes start within one allocation, and last, where it ends."""
    return list(itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0))


def kept_offsets(chain: Chain, kept: Sequence[Node]) -> list[int]:
    return packed(node.numel * ITEMSIZE[chain.stored_dtype(node)] for node in kept)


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
        received = kept_offsets(chain, [chain.inputs[slot] for slot in from_kept])
        fewer = max(len(from_kept) - 1, 0)
        self._places = {slot: (slot - fewer * (slot >= from_kept.stop), 0) for slot in range(last)}
        self._places |= {slot: (from_kept[0], received[i]) for i, slot in enumerate(from_kept)}
        self._new = [(b.shape, b.strides or (), _dtype(b)) for b in plan.buffers[first:last]]
        scratch = [slot for slot in range(last, len(plan.buffers)) if slot not in plan.kept]
        for slots in filter(None, (plan.kept, scratch)):
            offsets = packed(plan.buffers[s].span * plan.buffers[s].itemsize for s in slots)
            tensor = first - fewer + len(self._new)
            self._places |= {slot: (tensor, offsets[i]) for i, slot in enumerate(slots)}
            self._new.append(((offsets[-1],), (1,), torch.uint8))
        self._results = slice(first - fewer, last - fewer + bool(keep))
        changed = [*(target for target, _ in chain.updates), *chain.counters]
        self._homes = {new - first: old for new, old in plan.overwritten.items()}
        self._changed = [*map(chain.inputs.index, changed), *self._homes.values()]
        self._checked: list[_Checked] = []

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, followed by the kept nodes' tensor if there are any."""
        device, arrays = self.device, list(tensors)
        for index, (shape, strides, dtype) in enumerate(self._new):
            if index in self._homes:
                arrays.append(arrays[self._homes[index]].detach())
            else:
                arrays.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        if not (self._checked and self._launch_again(arrays)):
            self._launch(arrays)
        return arrays[self._results]

    def meta_results(self) -> list[Tensor]:
        """What a call returns, on the meta device."""
        new = self._new[: self._results.stop - self._results.start]
        return [torch.empty_strided(n, step, dtype=dtype, device="meta") for n, step, dtype in new]

    def prepare(self) -> None:
        """Starts compiling, unless a graph is being captured: other threads must then keep away."""
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            start_compiling(self.plan.kernels, self._card)

    def _launch(self, arrays: list[Tensor]) -> None:
        """Through the bridge, which checks every argument."""
        self.prepare()
        finish_compiling(self.plan.kernels, self._card)
        for plan, slots, numbers, _ in self.plan.steps:
            run(plan, *(self._flat(arrays, slot) for slot in slots), numbers)
        if self.device.type == "cuda":
            self._checked = [
                _Checked(
                    plan.kernel,
                    plan.kernel.build,
                    check_grid(plan.grid),
                    check_block(plan.block),
                    plan.shared_mem,
                    [self._places[slot] for slot in slots],
                    numbers.tobytes(),
                )
                for plan, slots, numbers, _ in self.plan.steps
            ]

    def _launch_again(self, arrays: list[Tensor]) -> bool:
        """Repeats launches that passed the checks with tensors of this signature, if it may."""
        index = self._card.index
        if observers or index != torch._C._cuda_getDevice():
            return False
        for step in self._checked:
            if step.kernel.build is not step.build:
                return False  # Its source was edited.
        starts = [array.data_ptr() for array in arrays]
        if not all(starts):
            return False  # A tensor with no memory: the bridge says so.
        stream = torch._C._cuda_getCurrentRawStream(index)
        for _, build, grid, block, shared, places, numbers in self._checked:
            addresses = [starts[array] + offset for array, offset in places]
            build.launch(index, stream, grid, block, [*addresses, numbers], shared)
        if self._changed:
            torch._C._increment_version([arrays[slot] for slot in self._changed])
        return True

    def _flat(self, arrays: list[Tensor], slot: int) -> Tensor:
        """The memory of a buffer as a contiguous tensor, which is all that a raw pointer takes."""
        buffer, (array, offset) = self.plan.buffers[slot], self._places[slot]
        if arrays[array].dtype != torch.uint8:
            return arrays[array].as_strided((buffer.span,), (1,))
        return arrays[array][offset : offset + buffer.span * buffer.itemsize].view(_dtype(buffer))


class _Checked(NamedTuple):
    kernel: Kernel
    build: Build
    grid: Triple
    block: Triple
    shared_mem: int
    places: list[tuple[int, int]]
    numbers: bytes


def _dtype(buffer: Buffer) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, buffer.dtype)
    return dtype
