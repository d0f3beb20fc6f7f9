"""Allocates and launches one planned chain on torch tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bridge.launch import launch
from cupy_kernels.reductions.ir import Chain, Node, Shape, dense_strides, is_dense
from cupy_kernels.reductions.plan import ChainPlan, Layout, compile_plans, plan_chain
from cupy_kernels.runtime.device import Device, get_device

Signature = tuple[tuple[object, ...], ...]


def signature_of(tensors: Sequence[Tensor]) -> Signature:
    """All that a plan depends on."""
    return tuple([(t.shape, t.stride(), t.dtype, t.data_ptr() & 15, t.device) for t in tensors])


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.stride(), math.gcd(tensor.data_ptr(), 16))


def gradient_strides(tensor: Tensor) -> Shape:
    """The tensor's own strides if they are dense, and otherwise dense ones in the same order."""
    shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
    if is_dense(shape, strides):
        return strides
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    return dense_strides(shape, None if 0 in strides else order)


class Launcher:
    """A chain's kernels for one layout of its inputs. Kept nodes come and go as flat tensors."""

    def __init__(
        self,
        chain: Chain,
        layouts: Sequence[Layout],
        device: torch.device,
        keep: Sequence[Node] = (),
    ) -> None:
        self.device = device
        self.card: Device = get_device(device.index if device.type == "cuda" else -1)
        self.plan: ChainPlan = plan_chain(chain, layouts, self.card, keep)
        self.kept_layouts = [Layout(self._strides(slot)) for slot in self.plan.kept]
        buffers = self.plan.buffers
        first, last = len(chain.inputs), len(chain.inputs) + len(chain.outputs)
        self._outputs = slice(first, last)
        self._new = [
            (b.shape, b.strides or (), getattr(torch, b.dtype))
            if b.role == "out"
            else ((b.span,), (1,), getattr(torch, b.dtype))
            for b in buffers[first:]
        ]
        # A raw pointer takes only contiguous tensors, so the others go as views of their memory.
        used = {slot for step in self.plan.steps for slot in step.slots}
        self._views = [
            (slot, (buffer.span,))
            for slot, buffer in enumerate(buffers[:last])
            if slot in used and not _is_contiguous(buffer.shape, self._strides(slot))
        ]
        self._compiled = False

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the kept nodes."""
        if not self._compiled:
            compile_plans([self.plan], self.card)
            self._compiled = True
        device, arrays = self.device, list(tensors)
        for shape, strides, dtype in self._new:
            arrays.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        outputs = arrays[self._outputs]
        for slot, span in self._views:
            arrays[slot] = arrays[slot].as_strided(span, (1,))
        for (kernel, grid, block, shared), slots, numbers, _ in self.plan.steps:
            launch(kernel, grid, block, [*[arrays[slot] for slot in slots], numbers], shared)
        return outputs, [arrays[slot] for slot in self.plan.kept]

    def _strides(self, slot: int) -> Shape:
        strides = self.plan.buffers[slot].strides
        assert strides is not None
        return strides


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return all(
        n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape), strict=True)
    )
