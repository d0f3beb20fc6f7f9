"""The arithmetic of posing a conv, one spatial dim at a time.

Any conv, transposed or not, repeats itself: when its input moves by `step` pixels, its output moves
by `period`. So it equals a plain conv of stride `step` that has `period` times the output channels,
one set for each phase. A transposed conv of stride s has period s and step 1, and folding by f
multiplies both by f. A conv of pixels that each repeat r times, as after a nearest upsampling, has
period r too, and the taps that meet one pixel add up.

Where a phase does not read a tap, the posed weight is zero.

Neighbouring pixels can also move into the input's channels, as one cell. That gives the tensor
cores longer rows, and a depth that lies wholly in the channels leaves a 2-d conv.
"""

from typing import Literal, NamedTuple

# How a dim of the posed conv's input is laid out:
#   pixels   as it was
#   cells    `step` pixels in each cell: a view, if the sizes and the alignment allow
#   copies   the same with the padding copied in, which can save taps
#   windows  each cell holds all that one position reads, so cells overlap
#   patches  the same, without the pixels that a dilation skips
Form = Literal["pixels", "cells", "copies", "windows", "patches"]


class Dim(NamedTuple):
    """One spatial dim of the given conv. `padding` is that before the first pixel.

    A conv of stride 1 may see each of its `input` pixels `repeat` times, or if it is transposed,
    add up that many outputs into each of its own. Its padding and dilation count those repeats.
    """

    input: int = 1
    output: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    repeat: int = 1


class PosedDim(NamedTuple):
    """Position j reads `taps` pixels from j * step - reach on.

    Its phase r is the output j * period + r - shift. Cell i of the input holds `cell` pixels from
    i * advance - lead on, with zeros for those outside. In both, the pixels are `gap` apart.
    """

    period: int
    shift: int
    step: int
    reach: int
    taps: int
    cells: int
    cell: int = 1
    advance: int = 1
    lead: int = 0
    gap: int = 1

    @property
    def kernel(self) -> int:
        """The posed conv's kernel size. This and the next two count cells."""
        return self.taps // self.cell

    @property
    def stride(self) -> int:
        return self.step // self.advance

    @property
    def padding(self) -> int:
        return (self.reach - self.lead) // self.advance

    @property
    def positions(self) -> int:
        """The size of the posed conv's output."""
        return (self.cells + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def readers(self) -> int:
        """The fewest neighbouring positions that read one pixel."""
        return 1 if self.gap > 1 else max(self.taps // self.step, 1)

    def reads_outside(self, pixels: int) -> bool:
        """Whether a position reads past either end of that many pixels."""
        last = (self.positions - 1) * self.step - self.reach + (self.taps - 1) * self.gap
        return self.reach > 0 or last >= pixels


def pose_dim(dim: Dim, transposed: bool, fold: int = 1, form: Form = "pixels") -> PosedDim:
    """The dim with `fold` of its repeats in each position. Cells must divide the input."""
    span = (dim.kernel - 1) * dim.dilation
    if transposed:
        period, step, shift = fold * dim.stride, fold, dim.padding % dim.stride
        reach = (span + shift - dim.padding) // dim.stride
        last = (period - 1 - shift + dim.padding) // dim.stride
    elif dim.repeat > 1:
        # With this shift, the first phase starts at a pixel's first repeat.
        period, step, shift = fold * dim.repeat, fold, -dim.padding % dim.repeat
        reach = (dim.padding + shift) // dim.repeat
        last = (period - 1 - shift + span - dim.padding) // dim.repeat
    else:
        period, step, shift, reach = fold, fold * dim.stride, 0, dim.padding
        last = (fold - 1) * dim.stride + span - dim.padding

    if form in ("copies", "windows", "patches"):
        gap = dim.dilation if form == "patches" and period == 1 else 1
        positions, taps = _ceil_div(dim.output + shift, period), (reach + last) // gap + 1
        cell = step if form == "copies" else taps
        kernel = _ceil_div(taps, cell)
        cells = positions + kernel - 1
        return PosedDim(period, shift, step, reach, kernel * cell, cells, cell, step, reach, gap)

    cell = step if form == "cells" else 1
    reach = _ceil_div(reach, cell) * cell
    taps = _ceil_div(reach + last + 1, cell) * cell
    posed = PosedDim(period, shift, step, reach, taps, dim.input // cell, cell, cell)
    # torch pads both ends alike, so a position more at the end brings one more at the start.
    while posed.reach < 0 or posed.positions * period < dim.output + posed.shift:
        posed = posed._replace(reach=posed.reach + step, shift=posed.shift + period)
    return posed


def unposed_dim(dim: Dim, transposed: bool) -> PosedDim:
    """The dim as it is. Its `taps` are the fewest neighbouring outputs that read one pixel."""
    readers = dim.kernel if transposed else dim.kernel // dim.stride
    return PosedDim(1, 0, 1, 0, readers if dim.dilation == 1 else 1, dim.input)


def waste(dim: Dim, transposed: bool, posed: PosedDim) -> float:
    """The posed weight's taps over those that are not zero."""
    return posed.period * posed.taps / (dim.kernel * (posed.step if transposed else posed.period))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
