"""Runs a transposed conv, and so a data gradient, as a plain conv. It has no gradient.

With groups, cuDNN's forward kernels are often twice as fast as its transposed ones.
"""

import dataclasses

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
            self.kernels.append(self._spread_plan.kernel)
        if flip.needs_mending:
            self.kernels.append(self._mend_plan.kernel)
        self._before, self._after = Replays(), Replays()

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = in_channels_last(x.resolve_neg()), weight.resolve_neg()
        given = x.clone() if self._flip.spreads and x.data_ptr() % 16 else x, weight
        spread, flipped, flags = self._before.run(None, given, self._operands, *given)
        result = in_channels_last(self._plain(x if spread is None else spread, flipped)).detach()
        if flags is not None:
            self._after.run(None, (*given, result, flags), self._mend, *given, result, flags)
        return result

    def _operands(self, x: Tensor, weight: Tensor) -> Results:
        """The pixels if it spreads them, the flipped weight, and if it needs mending its flags."""
        finish_compiling(self.kernels, self._card)
        flip, spread = self._flip, None
        if flip.spreads:
            spread = self._empty(self._plain.shape)
            run(self._spread_plan, in_5d(x), in_5d(spread), flip.struct)
        flipped = self._empty(self._plain.weight_shape)
        flags = self._flags(flip) if flip.needs_mending else None
        run(self._weight_plan, in_5d(weight), in_5d(flipped), flags, flip.struct)
        return spread, flipped, flags

    def _mend(self, x: Tensor, weight: Tensor, result: Tensor, flags: Tensor) -> Results:
        run(self._mend_plan, *map(in_5d, (x, weight, result)), flags, len(flags), self._flip.struct)
        return (None,)
