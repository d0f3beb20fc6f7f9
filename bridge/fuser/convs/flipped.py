"""Runs a transposed conv, and so a data gradient, as a plain conv. It has no gradient.

With groups, cuDNN's forward kernels are often twice as fast as its transposed ones.
"""

import dataclasses

import torch
from torch import Tensor

from bridge.launch import run
from bridge.op.replay import Replays, Results
from cupy_kernels.convs.flip import Flip
from cupy_kernels.runtime.background import finish_compiling

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from .conv import Conv, Geometry, in_channels_last
from .posed import Launching, in_5d


class FlippedConv(Launching):
    """`conv` of an input in channels_last."""

    def __init__(self, conv: Conv) -> None:
        super().__init__(conv)
        self._flip = flip = Flip(conv.problem)
        rank, geometry = len(conv.shape) - 2, conv.geometry
        weight_shape = (*flip.weight_shape[:2], *conv.weight_shape[2:])
        settings = (1,) * rank, flip.padding[-rank:], geometry.dilation
        self._plain = dataclasses.replace(
            conv,
            geometry=Geometry(*settings, False, (0,) * rank, geometry.groups),
            shape=(*conv.shape[:2], *flip.input_shape[-rank:]),
            weight_shape=weight_shape,
            weight_strides=channels_last(weight_shape),
            weight_dtype=conv.dtype,
            plain_gradient=False,
        )
        dtype, weight_dtype = dtype_name(conv.dtype), dtype_name(conv.weight_dtype)
        self._weight_plan, self._spread_plan = flip.weight_plan(weight_dtype), flip.spread_plan()
        self._mend_plan = flip.mend_plan(dtype, weight_dtype, self._card)
        self.kernels = [self._weight_plan.kernel]
        if flip.spreads:
            self.kernels += [self._spread_plan.kernel, self._mend_plan.kernel]
        self._before, self._after = Replays(), Replays()

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = in_channels_last(x.resolve_neg()), weight.resolve_neg()
        if not self._flip.spreads:
            (flipped,) = self._before.run(None, (weight,), self._flipped, weight)
            return in_channels_last(self._plain(x, flipped)).detach()
        given = x.clone() if x.data_ptr() % 16 else x, weight
        spread, flipped, flag = self._before.run(None, given, self._operands, *given)
        result = in_channels_last(self._plain(spread, flipped)).detach()
        self._after.run(None, (*given, result, flag), self._mend, *given, result, flag)
        return result

    def _flipped(self, weight: Tensor, flag: Tensor | None = None) -> Results:
        finish_compiling(self.kernels, self._card)
        flipped = self._empty(self._plain.weight_shape)
        run(self._weight_plan, in_5d(weight), in_5d(flipped), flag, self._flip.struct)
        return (flipped,)

    def _operands(self, x: Tensor, weight: Tensor) -> Results:
        finish_compiling(self.kernels, self._card)
        spread, flag = self._empty(self._plain.shape), x.new_empty(1, dtype=torch.int32)
        run(self._spread_plan, in_5d(x), in_5d(spread), flag, self._flip.struct)
        return spread, *self._flipped(weight, flag), flag

    def _mend(self, x: Tensor, weight: Tensor, result: Tensor, flag: Tensor) -> Results:
        run(self._mend_plan, in_5d(x), in_5d(weight), in_5d(result), flag, self._flip.struct)
        return (None,)
