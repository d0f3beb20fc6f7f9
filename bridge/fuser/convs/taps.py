"""Runs a conv with its taps in the output channels, and adds up their parts. It has no gradient."""

import dataclasses

import torch
from torch import Tensor

from bridge.launch import run, strided
from bridge.op.replay import Replays, Results
from cupy_kernels.convs.taps import Taps
from cupy_kernels.runtime.background import finish_compiling

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from .conv import Conv, in_channels_last, rows_of
from .posed import Launching, in_5d

TAP_FORMS = ("columns", "rows")

# "columns" is for outputs that leave the tensor cores' tiles at least half empty.
_MOST_OUTPUTS = 64
# "rows" is for dilations that leave out this share of the work. Its parts may be this many times
# as large as the input.
_LEAST_LEFT_OUT, _MOST_GROWTH = 0.05, 3


def taps_of(conv: Conv, form: str) -> Taps | None:
    """The pose that a form names, if the conv can take it."""
    if form not in TAP_FORMS or conv.numeric_geometry is None:
        return None
    taps = Taps(conv.problem, by_rows=form == "rows")
    return taps if taps.fits and (len(conv.shape) == 4 or not taps.by_rows) else None


def promising_tap_forms(conv: Conv, matmul: bool) -> list[str]:
    """Those that are worth measuring."""
    problem, forms = conv.problem, []
    _, height, width = problem.dims
    channels = width.kernel * problem.outputs
    is_narrow = width.kernel > 1 and problem.outputs <= _MOST_OUTPUTS and channels <= problem.inputs
    if is_narrow and taps_of(conv, "columns"):
        forms.append("columns")
    if matmul and height.dilation > 1 and (taps := taps_of(conv, "rows")):
        left_out = 1 - sum(map(len, taps.lines)) / (height.kernel * height.output)
        is_small = height.kernel * channels <= _MOST_GROWTH * problem.inputs
        forms += ["rows"] * (is_small and left_out >= _LEAST_LEFT_OUT)
    return forms


class TapsConv(Launching):
    """`conv` of an input in channels_last."""

    def __init__(self, conv: Conv, taps: Taps) -> None:
        super().__init__(conv)
        self._taps, self._lines, self._shape = taps, taps.lines, conv.output_shape
        weight_dtype = dtype_name(conv.weight_dtype)
        self._weight_plan, self._sum_plan = (
            taps.weight_plan(weight_dtype),
            taps.sum_plan(weight_dtype),
        )
        self.kernels = [self._weight_plan.kernel, self._sum_plan.kernel]
        self._before, self._after = Replays(), Replays()

        geometry, rank = conv.numeric_geometry, len(conv.shape) - 2
        assert geometry and not isinstance(geometry.padding, str)
        shape = (*taps.weight_shape[:2], *taps.weight_shape[-rank:])
        self._one_wide = dataclasses.replace(
            conv,
            geometry=geometry._replace(
                padding=(*geometry.padding[:-1], 0), dilation=(*geometry.dilation[:-1], 1)
            ),
            weight_shape=shape,
            weight_strides=channels_last(shape),
            weight_dtype=conv.dtype,
            plain_gradient=False,
        )

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = x.resolve_neg(), weight.resolve_neg()
        posed, of_padding = self._before.run(None, (weight,), self._operands, weight)
        operands = self._convolve(x, posed), of_padding, x, weight
        result: Tensor = self._after.run(None, operands, self._sum, *operands)[0]
        return result

    def _operands(self, weight: Tensor) -> Results:
        finish_compiling(self.kernels, self._card)
        posed = self._empty(self._one_wide.weight_shape)
        of_padding = posed.new_empty(len(posed))
        run(self._weight_plan, in_5d(weight), in_5d(posed), of_padding, self._taps.struct)
        return posed, of_padding

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """The parts, dense in channels_last. Rows of pixels that no output needs stay unwritten."""
        if not self._taps.by_rows:
            return in_channels_last(self._one_wide(x, weight))
        batch, inputs, height, width = x.shape
        channels = self._taps.parts_shape[1]
        pixels = rows_of(x).view(batch, -1, inputs)
        parts = pixels.new_empty(len(self._lines), batch, height * width, channels)
        matrices = weight.view(-1, channels, inputs).mT
        for lines, matrix, part in zip(self._lines, matrices, parts, strict=True):
            if len(lines) == height:
                torch.mm(pixels.flatten(0, 1), matrix, out=part.flatten(0, 1))
            elif lines:
                met = slice(lines.start * width, lines.stop * width)
                torch.bmm(pixels[:, met], matrix.expand(batch, -1, -1), out=part[:, met])
        return parts.view(-1, height, width, channels).movedim(-1, 1)

    def _sum(self, parts: Tensor, of_padding: Tensor, x: Tensor, weight: Tensor) -> Results:
        taps, result = self._taps, self._empty(self._shape)
        whole = strided(parts.as_strided(taps.parts_shape, channels_last(taps.parts_shape)))
        operands = whole, of_padding, in_5d(x), in_5d(weight), in_5d(result)
        run(self._sum_plan, *operands, taps.struct, int(taps.by_rows))
        return (result,)
