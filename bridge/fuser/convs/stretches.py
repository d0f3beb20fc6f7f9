"""Chooses the layout for each stretch of convs, where one's output leads to the next's input."""

import math
from collections.abc import Sequence

from cupy_kernels.reductions.ir.nodes import Shape

from ..lower.layout import same_layout
from .choices import Choice
from .epilogue import adds_only_its_bias
from .region import ConvRegion, chain_of, is_channels_last, only_copies, reads_channels_last
from .variants import EAGER, Variant

# A chain that changes the layout as it works takes this share of a copy's time longer.
_TRANSPOSING = 0.3
# Eager's layout must gain this share of a conv's time, since its chains were not measured.
_MARGIN = 0.05


def with_layouts(
    regions: Sequence[ConvRegion], choices: Sequence[Choice | None], is_trained: bool
) -> list[Choice | None]:
    """The choices, with eager's own conv wherever that is known, or measured, to be faster."""
    result = list(choices)
    for indices in _stretches(regions):
        stretch, chosen = [regions[i] for i in indices], [choices[i] for i in indices]
        is_bare = _has_nothing_to_fuse(stretch)
        if any(choice and choice.times for choice in chosen):
            if is_trained or len(stretch) > 1:  # Otherwise the race had its chains in it.
                chosen = _cheapest(stretch, chosen, is_bare, passes=2 if is_trained else 1)
        elif is_bare and not any(chosen):
            chosen = [Choice(EAGER)] * len(stretch)
        for index, choice in zip(indices, chosen, strict=True):
            result[index] = choice
    return result


def _stretches(regions: Sequence[ConvRegion]) -> list[list[int]]:
    stretches: list[list[int]] = []
    by_result: dict[int, list[int]] = {}
    for index, region in enumerate(regions):
        x = region.step.reads[0]
        stretch = by_result.pop(x, None)
        if stretch is None:
            stretches.append(stretch := [])
        stretch.append(index)
        if len(results := (region.after or region.step).written) == 1:
            by_result[results[0]] = stretch
    return stretches


def _has_nothing_to_fuse(stretch: Sequence[ConvRegion]) -> bool:
    """Whether our chains would only add biases, and convert from eager's layout and back."""
    first, last = stretch[0], stretch[-1]
    shape = last.conv.output_shape
    if not all(map(adds_only_its_bias, stretch)):
        return False
    if not (only_copies(first.before) if first.before else first.step.reads[0] >= 0):
        return False
    wanted = last.conv.eager_strides(shape)
    if not last.after:
        return last.step.written[0] >= 0 or not last.conv.eager_last
    is_eagers = same_layout(shape, chain_of(last.after).outputs[0].strides or wanted, wanted)
    return is_eagers and (last.after.written[0] >= 0 or not last.conv.eager_last)


def _cheapest(
    stretch: Sequence[ConvRegion], choices: Sequence[Choice | None], is_bare: bool, passes: int
) -> list[Choice | None]:
    """The shortest path through the stretch, on which each change of layout has its price."""
    byte = min(choice.times.byte for choice in choices if choice and choice.times) * passes

    def price(region: ConvRegion, shape: Shape, is_a_pass_more: bool) -> float:
        copy = byte * math.prod(shape) * region.conv.dtype.itemsize
        return copy if is_a_pass_more else _TRANSPOSING * copy

    # By whether the tensor at hand is in channels_last: the least time so far, and its choices.
    before = stretch[0].before
    paths: dict[bool, tuple[float, list[Choice | None]]]
    paths = {before is None or reads_channels_last(before): (0.0, [])}
    is_a_pass_more = before is None or only_copies(before)
    for region, choice in zip(stretch, choices, strict=True):
        change = price(region, region.conv.shape, is_a_pass_more)
        paths = {
            is_last: min(
                (
                    (total + own + change * (was_last != is_last), [*path, option])
                    for was_last, (total, path) in paths.items()
                ),
                key=lambda path: path[0],
            )
            for is_last, (own, option) in _options(region, choice, is_bare).items()
        }
        is_a_pass_more = adds_only_its_bias(region) and not region.conv.has_bias

    last, ends_last = stretch[-1], True
    if last.after:
        node, _, strides = max(chain_of(last.after).outputs, key=lambda output: output.node.numel)
        ends_last = is_channels_last(node.shape, strides)
    change = price(last, last.conv.output_shape, is_a_pass_more)
    best = min(paths, key=lambda is_last: paths[is_last][0] + change * (is_last != ends_last))
    return paths[best][1]


def _options(
    region: ConvRegion, choice: Choice | None, is_bare: bool
) -> dict[bool, tuple[float, Choice | None]]:
    """A conv's time and choice in channels_last, and where it can, in eager's contiguous layout."""
    if not (choice and choice.times):  # It is too small to matter.
        is_free = is_bare and not choice and not region.conv.eager_last
        return {True: (0.0, choice)} | ({False: (0.0, Choice(EAGER))} if is_free else {})
    is_last = choice.variant not in (EAGER, Variant("contiguous"))
    return {
        True: (choice.times.channels_last * (1 + _MARGIN * is_bare), choice if is_last else None),
        False: (choice.times.eager * (1 + _MARGIN * (not is_bare)), Choice(EAGER)),
    }
