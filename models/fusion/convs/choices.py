"""A choice for a site: the conv's way, and how the work around it is spread over memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupy_kernels.reductions.ir import dense_strides
from cupy_kernels.runtime.device import CPU, get_device

from ..lazy import dtype_name
from ..steps import Step, executor_of
from .site import Site, chain_of
from .slicing import exceeds_eager, in_slices
from .ways import Way, steps_of

FINISHES = ("whole", "in place", "halves", "L2 slices")

# The conv's output shares the cache with its input and the chain's results.
_SHARE_OF_L2 = 0.5
# With more, the host could not launch them as fast as the GPU runs them.
_MOST_SLICES = 32


class Choice(NamedTuple):
    way: Way = Way()
    finish: str = "whole"


def usual_choice(site: Site) -> Choice:
    """The choice where nothing is measured. It never needs more memory than eager torch."""
    return Choice(finish="halves" if exceeds_eager(site) else "whole")


def chosen_steps(site: Site, choice: Choice, registers: Iterator[int]) -> list[Step]:
    """The steps of a choice. Where its finish does not apply, they are those of its way."""
    return finished(site, choice, registers) or steps_of(site, choice.way, registers)


def finished(site: Site, choice: Choice, registers: Iterator[int]) -> list[Step] | None:
    """The steps of a choice, or None if its finish does not apply."""

    def in_its_way(part: Site) -> list[Step]:
        return steps_of(part, choice.way, registers)

    match choice.finish:
        case "in place":
            return _in_place(site, in_its_way(site))
        case "halves" if exceeds_eager(site):
            return in_slices(site, 2, in_its_way, registers, "half of the batch, to save memory")
        case "L2 slices" if (count := _slices_for_l2(site)) <= _MOST_SLICES:
            return in_slices(site, count, in_its_way, registers, "a slice that fits the L2 cache")
    return in_its_way(site) if choice.finish == "whole" else None


def _in_place(site: Site, steps: list[Step]) -> list[Step] | None:
    """The chain writes a result over the conv's output, which takes the same layout."""
    if not site.after:
        return None
    last, chain = steps[-1], chain_of(steps[-1])
    form = chain.inputs[site.place].shape, dtype_name(site.conv.dtype), last.layouts[site.place]
    if form not in [(n.shape, t, s or dense_strides(n.shape)) for n, t, s in chain.outputs]:
        return None
    in_place = executor_of(chain, private=(site.place,))
    return [*steps[:-1], last._replace(function=in_place)]


def _slices_for_l2(site: Site) -> int:
    conv = site.conv
    batch, *sample = conv.output_shape
    cache = get_device(conv.device.index if conv.device.type == "cuda" else CPU).l2_bytes
    samples = int(_SHARE_OF_L2 * cache) // (math.prod(sample) * conv.dtype.itemsize)
    return -(-batch // samples) if samples else 0
