"""The accuracy rule, applied to tensors that are already computed.

With `exact` the float64 result and `eager` torch's result in the working dtype:

    ‖actual - exact‖₂  <=  max( 3 ‖eager - exact‖₂, floor ‖exact‖₂)
    ‖actual - exact‖∞  <=  max(10 ‖eager - exact‖∞, floor ‖exact‖∞)

where floor = max(2e-6, the dtype's epsilon). NaN and infinity must stand where `exact` has them.
Integer and boolean results must be equal. Huge elements would set both limits for all, so the rule
is applied again without them. Limits so wide that zeros would pass are refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridge.workbench.report import Comparison

L2_FACTOR = 3.0
WORST_FACTOR = 10.0
SMALLEST_FLOOR = 2e-6

# Elements are huge at this many times the size of most, or beyond an empty gap this wide.
_HUGE, _GAP = 64.0, 1024.0
# The rest gets wider limits, since some of it is small only because huge terms have cancelled.
_REST_SLACK = 10.0
# A value this small may be what rounding leaves of terms near 1 that cancel.
_SMALL = 1e-3
# What float64 leaves of such terms, with room for long sums, and beside what float32 leaves.
RESIDUE, _RESIDUE_OF_NOISE = 1e-11, 1e-7

# Tensors are compared piece by piece, so that float64 temporaries stay small beside them.
_PIECE = 1 << 25
# The sizes of this many elements show how those of a tensor are spread.
_SAMPLE = 1 << 14


class _Norms(NamedTuple):
    l2: float
    peak: float


class _Measures(NamedTuple):
    """The exact values, our errors and eager's, and the flat position of our worst."""

    exact: _Norms
    ours: _Norms
    eager: _Norms
    position: int


def compare(name: str, actual: Tensor, exact: Tensor, eager: Tensor | None = None) -> Comparison:
    """Measure one tensor against the rule. Without `eager`, only the floor is allowed."""
    if actual.shape != exact.shape:
        return Comparison(name, fault=f"shape {list(actual.shape)}, expected {list(exact.shape)}")
    if eager is not None and eager.shape != exact.shape:
        return Comparison(name, fault="has another shape in the reference's float64 run")
    if eager is not None and actual.dtype != eager.dtype:
        return Comparison(name, fault=f"dtype {actual.dtype}, expected {eager.dtype}")
    if actual.numel() == 0:
        return Comparison(name)
    actual = actual.detach()
    exact = exact.detach().to(actual.device)
    alone = eager is None
    eager = exact if eager is None else eager.detach().to(actual.device)
    if actual.is_complex():
        actual, exact, eager = (
            torch.view_as_real(tensor.resolve_conj()) for tensor in (actual, exact, eager)
        )
    if actual.is_floating_point():
        return _compare_floats(name, actual, exact, eager, alone)
    # An index, such as an argmax, may rightly depend on the precision: either one is accepted.
    wrong = (actual != exact) & (actual != eager)
    return Comparison(name, fault=describe_elements(wrong, "differ", actual, exact))


def floor_of(dtype: torch.dtype) -> float:
    """The relative error that is allowed however accurate eager is."""
    return max(SMALLEST_FLOOR, torch.finfo(dtype).eps)


def describe_elements(
    mask: Tensor, what: str, actual: Tensor | None = None, expected: Tensor | None = None
) -> str | None:
    """Say how many elements `mask` marks and where the first is, or None if it marks none."""
    if not mask.any():
        return None
    index = _unravel(int(mask.reshape(-1).to(torch.uint8).argmax()), mask.shape)
    text = f"{int(mask.count_nonzero())} of {mask.numel()} elements {what}, first at {list(index)}"
    if actual is not None and expected is not None:
        text += f": got {actual[index].item():.9g}, expected {expected[index].item():.9g}"
    return text


def differs(first: Tensor, second: Tensor) -> Tensor:
    """Mark the elements that differ, counting NaN as equal to NaN."""
    return (first != second) & ~(first.isnan() & second.isnan())


def _compare_floats(
    name: str, actual: Tensor, exact: Tensor, eager: Tensor, alone: bool
) -> Comparison:
    if not (actual.isfinite().all() and exact.isfinite().all()):
        special = ~(actual.isfinite() & exact.isfinite())
        # A value too large for the dtype rightly becomes an infinity.
        overflow = exact.isfinite() & ((actual == exact.to(actual.dtype)) | (actual == eager))
        misplaced = special & differs(actual, exact) & ~overflow
        if fault := describe_elements(misplaced, "disagree on NaN or infinity", actual, exact):
            return Comparison(name, fault=fault)

    def judge(found: _Measures, floor: float, slack: float = 1.0) -> Comparison:
        # Beside an exact result of zero there is nothing to be relative to: errors stay absolute.
        norm, peak = found.exact
        index = _unravel(found.position, actual.shape)
        return Comparison(
            name,
            l2=found.ours.l2 / (norm or 1.0),
            l2_limit=max(slack * L2_FACTOR * found.eager.l2, floor * norm) / (norm or 1.0),
            worst=found.ours.peak / (peak or 1.0),
            worst_limit=max(slack * WORST_FACTOR * found.eager.peak, floor * peak) / (peak or 1.0),
            index=index,
            values=(actual[index].item(), exact[index].item()),
            norm=norm,
        )

    flat = [tensor.reshape(-1) for tensor in (actual, exact, eager)]
    whole, floor = _measure(flat), floor_of(actual.dtype)
    peak = whole.exact.peak
    # Without eager's errors to go by, any small value may be a residue. Kernels flush subnormals.
    lowest = _SMALL if alone else min(_SMALL, RESIDUE * peak)
    lowest = max(lowest, torch.finfo(actual.dtype).tiny * _HUGE)
    rests = []
    for bound in _bounds(flat[1], peak, lowest):
        found = _measure(flat, bound)
        if L2_FACTOR * found.eager.l2 >= found.exact.l2:
            break  # From here down, eager has lost the values too.
        # A formula such as 1 + tanh(x) is accurate only beside 1: small values get two bits right.
        beside_one = min(0.25, floor * min(1.0, peak) * math.sqrt(actual.numel()) / found.exact.l2)
        rest = judge(found, max(_REST_SLACK * floor, beside_one), _REST_SLACK)
        rests.append(replace(rest, bound=bound))
    rest_or_none = max(rests, key=lambda rest: rest.excess, default=None)
    return replace(judge(whole, floor), rest=rest_or_none, noisy=_is_noisy(whole, floor))


def _is_noisy(found: _Measures, floor: float) -> bool:
    """Tell whether zeros would pass as well as our result does, and be wrong."""
    exact, ours, eager, _ = found
    if L2_FACTOR * eager.l2 < exact.l2 or ours.l2 <= L2_FACTOR * floor * exact.l2:
        return False
    # A result that cancels is all rounding in any precision, and zeros are a right answer.
    cancels = exact.l2 <= _RESIDUE_OF_NOISE * eager.l2 or eager.peak <= WORST_FACTOR * floor
    return not cancels


def _bounds(exact: Tensor, peak: float, lowest: float) -> Iterator[float]:
    """The powers of two, from the top, above which elements are huge beside those below."""
    if len(exact) > _SAMPLE:
        chosen = np.random.default_rng(0).integers(len(exact), size=_SAMPLE)
        exact = exact[torch.from_numpy(chosen).to(exact.device)]
    sizes = exact.double().abs().numpy(force=True)
    sizes = sizes[(sizes > 0) & (sizes <= peak)]
    exponents, counts = np.unique(np.frexp(sizes)[1], return_counts=True)
    top = above = peak
    for exponent, count in zip(exponents[::-1], counts.cumsum()[::-1], strict=True):
        bound = math.ldexp(1.0, min(int(exponent), 1023))
        if bound < lowest:
            return
        most = 2 * count >= len(sizes)
        if bound * _HUGE <= top and (most or (bound * _GAP <= above and bound >= _SMALL)):
            yield (top := bound)
        above = bound


def _measure(flat: Sequence[Tensor], bound: float | None = None) -> _Measures:
    """Measure the actual, exact and eager values where the exact ones are within `bound`."""
    pieces = zip(*(tensor.split(_PIECE) for tensor in flat), strict=True)
    table = torch.stack([_measure_piece(piece, bound) for piece in pieces]).tolist()
    norms, largest, l2s, worsts, eager_l2s, eager_worsts, positions = zip(*table, strict=True)
    piece = worsts.index(max(worsts))
    return _Measures(
        _Norms(math.hypot(*norms), max(largest)),
        _Norms(math.hypot(*l2s), max(worsts)),
        _Norms(math.hypot(*eager_l2s), max(eager_worsts)),
        piece * _PIECE + int(positions[piece]),
    )


def _measure_piece(piece: Sequence[Tensor], bound: float | None) -> Tensor:
    """The L2 and max norms of the exact values, our errors and eager's, then our worst's place."""
    actual, exact, eager = piece
    exact = exact.double()
    huge = None if bound is None else exact.abs() > bound
    columns = []
    for values in (exact, actual - exact, eager - exact):
        sizes = values.abs().nan_to_num_(nan=0.0, posinf=0.0)
        if huge is not None:
            sizes.masked_fill_(huge, 0.0)
        peak, position = sizes.max(dim=0)
        # Scaling first keeps the squares of very large or small float64 values in range.
        scale = peak.clamp_min(torch.finfo(torch.float64).tiny)
        columns.append((torch.linalg.vector_norm(sizes.div_(scale)) * scale, peak, position))
    whole, ours, theirs = columns
    return torch.stack([*whole[:2], *ours[:2], *theirs[:2], ours[2].double()])


def _unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.unravel_index(position, tuple(shape)))
