"""A choice for a region: the conv's variant, and how the work around it is spread over memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupy_kernels.reductions.ir.nodes import dense_strides
from cupy_kernels.runtime.device import CPU, get_device

from ..lower.lazy import dtype_name
from ..steps import Step, executor_of
from .region import ConvRegion, chain_of
from .rewrite import steps_of
from .slicing import exceeds_eager, in_slices
from .variants import EAGER, Variant

FINISHES = ("whole", "in place", "halves", "L2 slices")

# The conv's output shares the cache with its input and the chain's results.
_SHARE_OF_L2 = 0.5
# With more, the host could not launch them as fast as the GPU runs them.
_MOST_SLICES = 32


class LayoutTimes(NamedTuple):
    """Microseconds for a conv without its chains, and for copying one byte."""

    channels_last: float
    eager: float
    byte: float


class Choice(NamedTuple):
    """In training, `data` and `weight` are the variants of the two gradients."""

    variant: Variant = Variant()
    finish: str = "whole"
    data: Variant = Variant()
    weight: Variant = Variant()
    times: LayoutTimes | None = None

    def __str__(self) -> str:
        gradients = {"data": self.data, "weight": self.weight}
        words = [f"{name} gradient {v}" for name, v in gradients.items() if v != Variant()]
        return ", ".join([str(self.variant), *[self.finish] * (self.finish != "whole"), *words])


def usual_choice(region: ConvRegion) -> Choice:
    """The choice for inference where nothing is measured. It never needs more memory than eager."""
    return Choice(finish="halves" if exceeds_eager(region) else "whole")


def chosen_steps(region: ConvRegion, choice: Choice, registers: Iterator[int]) -> list[Step]:
    """The steps of a choice. Where its finish does not apply, they are those of its variant."""
    return finished(region, choice, registers) or steps_of(region, choice.variant, registers)


def finished(region: ConvRegion, choice: Choice, registers: Iterator[int]) -> list[Step] | None:
    """The steps of a choice, or None if its finish does not apply."""

    def in_its_variant(part: ConvRegion) -> list[Step]:
        return steps_of(part, choice.variant, registers)

    if choice.finish != "whole" and (choice.variant.fused or choice.variant == EAGER):
        return None
    match choice.finish:
        case "in place":
            return _in_place(region, in_its_variant(region))
        case "halves" if exceeds_eager(region):
            return in_slices(
                region, 2, in_its_variant, registers, "half of the batch, to save memory"
            )
        case "L2 slices" if (count := _slices_for_l2(region)) <= _MOST_SLICES:
            return in_slices(
                region, count, in_its_variant, registers, "a slice that fits the L2 cache"
            )
    return in_its_variant(region) if choice.finish == "whole" else None


def _in_place(region: ConvRegion, steps: list[Step]) -> list[Step] | None:
    """The chain writes a result over the conv's output, which takes the same layout."""
    if not region.after:
        return None
    last, chain = steps[-1], chain_of(steps[-1])
    form = (
        chain.inputs[region.place].shape,
        dtype_name(region.conv.dtype),
        last.layouts[region.place],
    )
    if form not in [(n.shape, t, s or dense_strides(n.shape)) for n, t, s in chain.outputs]:
        return None
    in_place = executor_of(chain, private=(region.place,))
    return [*steps[:-1], last._replace(function=in_place)]


def _slices_for_l2(region: ConvRegion) -> int:
    conv = region.conv
    batch, *sample = conv.output_shape
    cache = get_device(conv.device.index if conv.device.type == "cuda" else CPU).l2_bytes
    samples = int(_SHARE_OF_L2 * cache) // (math.prod(sample) * conv.dtype.itemsize)
    return -(-batch // samples) if samples else 0
