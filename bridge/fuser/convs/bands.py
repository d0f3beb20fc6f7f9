"""Runs a depthwise conv as banded matrices on the tensor cores. It has no gradient."""

import torch.nn.functional as F
from torch import Tensor

from bridge.launch import run
from bridge.op.replay import Replays, Results
from cupy_kernels.convs.bands import Bands
from cupy_kernels.runtime.background import finish_compiling

from ..lower.lazy import dtype_name
from .conv import Conv, in_channels_last
from .posed import Launching, in_5d

# With fewer taps, in a row or in all, the two copies would take longer than cuDNN's own kernel.
_FEWEST_COLUMNS, _FEWEST_TAPS = 7, 15


def bands_of(conv: Conv) -> Bands | None:
    """The pose, if the conv can take it."""
    if conv.numeric_geometry is None or len(conv.shape) > 4:
        return None
    bands = Bands(conv.problem)
    return bands if bands.fits else None


def is_worth_banding(conv: Conv) -> bool:
    _, height, width = conv.problem.dims
    is_large = width.kernel >= _FEWEST_COLUMNS and height.kernel * width.kernel >= _FEWEST_TAPS
    return is_large and bands_of(conv) is not None


class BandedConv(Launching):
    """`conv` of an input in channels_last."""

    def __init__(self, conv: Conv, bands: Bands) -> None:
        super().__init__(conv)
        self._bands, self._shape, weight_dtype = (
            bands,
            conv.output_shape,
            dtype_name(conv.weight_dtype),
        )
        self._settings = 1, (0, bands.padding), (1, bands.problem.dims[1].dilation), bands.groups
        self._make_plan, self._weight_blocks = bands.make_plan(weight_dtype)
        self._read_plan = bands.read_plan(weight_dtype)
        self.kernels = [self._make_plan.kernel, self._read_plan.kernel]
        self._before, self._after = Replays(), Replays()

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        x = in_channels_last(x.resolve_neg())
        given = x.clone() if x.data_ptr() % 16 else x, weight.resolve_neg()
        cells = self._convolve(*self._before.run(None, given, self._operands, *given))
        result: Tensor = self._after.run(None, (cells, *given), self._read, cells, *given)[0]
        return result

    def _operands(self, x: Tensor, weight: Tensor) -> Results:
        finish_compiling(self.kernels, self._card)
        bands = self._bands
        made = self._empty(bands.cells_shape), self._empty(bands.weight_shape)
        operands = map(in_5d, (x, weight, *made))
        run(self._make_plan, *operands, bands.struct, bands.tiling, self._weight_blocks)
        return made

    def _convolve(self, cells: Tensor, weight: Tensor) -> Tensor:
        return in_channels_last(F.conv2d(cells, weight, None, *self._settings))

    def _read(self, cells: Tensor, x: Tensor, weight: Tensor) -> Results:
        bands, result = self._bands, self._empty(self._shape)
        run(self._read_plan, *map(in_5d, (cells, x, weight, result)), bands.struct, bands.tiling)
        return (result,)
