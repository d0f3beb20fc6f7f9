"""Converts many weights in one launch, and their gradients back in another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge import tensors as library
from bridge.launch import DTYPE_NAME, launch
from bridge.op.base import Needs, Op
from cupy_kernels.reductions.casts import Cast, plan_casts
from cupy_kernels.reductions.ir.nodes import Shape
from cupy_kernels.runtime.arguments import Converted, bind


def is_channels_last(tensor: Tensor) -> bool:
    """Whether it is dense with dim 1 fastest, for any rank from 3."""
    return tensor.ndim > 2 and tensor.movedim(1, -1).is_contiguous()


def _convert(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Each target is contiguous or in channels_last."""
    casts, read = [], []
    for source, target in zip(sources, targets, strict=True):
        source = source.resolve_neg()
        source = source if is_channels_last(source) else source.contiguous()
        sides: tuple[int, ...] = ()
        if source.is_contiguous() != target.is_contiguous():
            sides = source.shape[1], source.shape[2:].numel()
            sides = sides if source.is_contiguous() else sides[::-1]
        casts.append(Cast(library.describe(source)[0], target.data_ptr(), target.numel(), *sides))
        read.append(source)
    plan, jobs = plan_casts(casts, DTYPE_NAME[read[0].dtype], DTYPE_NAME[targets[0].dtype])
    args = Converted([jobs, len(casts)])
    args.values, _, _ = bind(plan.kernel.signature, tuple(args), library)
    args.device, args.reachable = targets[0].get_device(), (*read, *targets)
    launch(plan.kernel, plan.grid, plan.block, args)


class Casts(Op):
    """Gives tensors like `given` in `dtype`, with `strides`. Gradients lie as their tensors do.

    All tensors have one dtype and device, and each layout is contiguous or channels_last.
    """

    reads = ()

    def __init__(
        self, given: Sequence[Tensor], dtype: torch.dtype, strides: Sequence[Shape]
    ) -> None:
        self._given = [(tuple(tensor.shape), tensor.stride()) for tensor in given]
        self._given_dtype, self._dtype, self._strides = given[0].dtype, dtype, strides
        super().__init__(
            None,
            formula=self._formula,
            allocate=lambda tensors, options, save: self._allocate(tensors),
            forward=lambda tensors, options, outputs: _convert(tensors, outputs),
            backward=self._backward,
            results=len(given),
            replay=False,  # A recording would not find the addresses in the kernel's table.
        )

    def constants(self, needs: Needs) -> Sequence[int]:
        return [place for place, need in enumerate(needs) if not need]

    def reached(self, needs: Needs, grads: Sequence[Tensor | None]) -> Needs:
        return tuple(need and grad is not None for need, grad in zip(needs, grads, strict=True))

    def _allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, self._strides, strict=True)
        return [t.new_empty_strided(t.shape, strides, dtype=self._dtype) for t, strides in pairs]

    def _formula(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Backward through these views makes a contiguous weight's gradient contiguous.
        viewed = [t.reshape(-1).view(t.shape) if t.is_contiguous() else t for t in tensors]
        return tuple(map(Tensor.copy_, self._allocate(tensors), viewed))

    def _backward(
        self, tensors: Any, options: Any, kept: Any, grads: Sequence[Tensor], needs: Needs
    ) -> list[Tensor | None]:
        found = {
            place: grads[place].new_empty_strided(*self._given[place], dtype=self._given_dtype)
            for place, need in enumerate(needs)
            if need
        }
        if found:
            _convert([grads[place] for place in found], list(found.values()))
        return [found.get(place) for place in range(len(needs))]
