"""The accuracy rule, applied to tensors that are already computed.

With `exact` the float64 result and `eager` torch's result in the working dtype:

    ‖actual - exact‖₂  <=  max( 3 ‖eager - exact‖₂, floor ‖exact‖₂)
    ‖actual - exact‖∞  <=  max(10 ‖eager - exact‖∞, floor ‖exact‖∞)

where floor = max(2e-6, the dtype's epsilon). NaN and infinity must stand where `exact` has them.
Integer and boolean results must be equal.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bridge.workbench.tables import html_table, text_table

L2_FACTOR = 3.0
WORST_FACTOR = 10.0
SMALLEST_FLOOR = 2e-6

# Tensors are compared piece by piece, so that float64 temporaries stay small beside them.
_PIECE = 1 << 25


@dataclass(frozen=True)
class Comparison:
    """The errors of one tensor, relative to the exact result's norm or largest value.

    `index` is the worst element, and `values` holds the actual and exact values there. `fault`
    is a failure that no tolerance excuses, such as a wrong shape or a misplaced NaN.
    """

    name: str
    l2: float = 0.0
    l2_limit: float = 0.0
    worst: float = 0.0
    worst_limit: float = 0.0
    index: tuple[int, ...] | None = None
    values: tuple[float, float] | None = None
    fault: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the tensor fails the rule, or None if it passes."""
        if self.fault:
            return self.fault
        reasons = []
        if not self.l2 <= self.l2_limit:
            reasons.append(f"L2 error {self.l2:.2e} is over the limit {self.l2_limit:.2e}")
        if not self.worst <= self.worst_limit:
            reasons.append(f"worst error {self.worst:.2e} is over the limit {self.worst_limit:.2e}")
        if reasons and self.index is not None and self.values is not None:
            got, expected = self.values
            reasons.append(f"worst at {list(self.index)}: got {got:.9g}, expected {expected:.9g}")
        return "; ".join(reasons) or None


@dataclass(frozen=True, repr=False)
class Report:
    """What a check compared, one `Comparison` per tensor. It prints as a table."""

    comparisons: tuple[Comparison, ...]

    @property
    def problems(self) -> list[str]:
        """One line for each tensor that fails."""
        return [f"{item.name}: {item.problem}" for item in self.comparisons if item.problem]

    def require(self) -> Report:
        """Return the report if every tensor passes, or else raise AssertionError with it."""
        __tracebackhide__ = True
        if self.problems:
            raise AssertionError(repr(self))
        return self

    def __repr__(self) -> str:
        problems = [f"  {line}".replace("; ", "\n    ") for line in self.problems]
        verdict = "check failed" if problems else "check passed"
        rows = self._rows()
        return "\n".join([verdict, *problems, *([text_table(rows)] if len(rows) > 1 else [])])

    def _repr_html_(self) -> str:
        verdict = "check failed" if self.problems else "check passed"
        return html_table(self._rows(), verdict, self.problems)

    def _rows(self) -> list[list[str]]:
        rows = [["", "L2 error", "limit", "worst error", "limit", "at"]]
        for item in self.comparisons:
            if item.fault is None:
                errors = (item.l2, item.l2_limit, item.worst, item.worst_limit)
                where = "" if item.index is None else str(list(item.index))
                rows.append([item.name, *(f"{error:.1e}" for error in errors), where])
        return rows


def compare(name: str, actual: Tensor, exact: Tensor, eager: Tensor | None = None) -> Comparison:
    """Measure one tensor against the rule. Without `eager`, only the floor is allowed."""
    if actual.shape != exact.shape:
        return Comparison(name, fault=f"shape {list(actual.shape)}, expected {list(exact.shape)}")
    if eager is not None and actual.dtype != eager.dtype:
        return Comparison(name, fault=f"dtype {actual.dtype}, expected {eager.dtype}")
    if actual.numel() == 0:
        return Comparison(name)
    actual = actual.detach()
    exact = exact.detach().to(actual.device)
    eager = exact if eager is None else eager.detach().to(actual.device)
    if actual.is_complex():
        parts = (torch.view_as_real(tensor.resolve_conj()) for tensor in (actual, exact, eager))
        return _compare_floats(name, *parts)
    if actual.is_floating_point():
        return _compare_floats(name, actual, exact, eager)
    # An index, such as an argmax, may rightly depend on the precision: either one is accepted.
    wrong = (actual != exact) & (actual != eager)
    return Comparison(name, fault=describe_elements(wrong, "differ", actual, exact))


def median_comparison(samples: Sequence[Comparison]) -> Comparison:
    """Merge one tensor's comparisons from several seeds. A fault on any seed stays a fault."""
    for seed, sample in enumerate(samples):
        if sample.fault:
            return replace(sample, fault=f"with seed {seed}, {sample.fault}")
    return Comparison(
        samples[0].name,
        l2=statistics.median(sample.l2 for sample in samples),
        l2_limit=statistics.median(sample.l2_limit for sample in samples),
        worst=statistics.median(sample.worst for sample in samples),
        worst_limit=statistics.median(sample.worst_limit for sample in samples),
    )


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


def _compare_floats(name: str, actual: Tensor, exact: Tensor, eager: Tensor) -> Comparison:
    if not (actual.isfinite().all() and exact.isfinite().all()):
        special = ~(actual.isfinite() & exact.isfinite())
        # A value too large for the dtype rightly becomes an infinity.
        overflow = exact.isfinite() & ((actual == exact.to(actual.dtype)) | (actual == eager))
        misplaced = special & differs(actual, exact) & ~overflow
        if fault := describe_elements(misplaced, "disagree on NaN or infinity", actual, exact):
            return Comparison(name, fault=fault)

    pieces = (tensor.reshape(-1).split(_PIECE) for tensor in (actual, exact, eager))
    table = torch.stack([_measure_piece(*piece) for piece in zip(*pieces, strict=True)]).tolist()
    norms, largest, l2s, worsts, eager_l2s, eager_worsts, positions = zip(*table, strict=True)
    piece = worsts.index(max(worsts))
    index = _unravel(piece * _PIECE + int(positions[piece]), actual.shape)

    # Beside an exact result of zero there is nothing to be relative to: errors stay absolute.
    norm, peak = math.hypot(*norms), max(largest)
    floor = max(SMALLEST_FLOOR, torch.finfo(actual.dtype).eps)
    return Comparison(
        name,
        l2=math.hypot(*l2s) / (norm or 1.0),
        l2_limit=max(L2_FACTOR * math.hypot(*eager_l2s), floor * norm) / (norm or 1.0),
        worst=max(worsts) / (peak or 1.0),
        worst_limit=max(WORST_FACTOR * max(eager_worsts), floor * peak) / (peak or 1.0),
        index=index,
        values=(actual[index].item(), exact[index].item()),
    )


def _measure_piece(actual: Tensor, exact: Tensor, eager: Tensor) -> Tensor:
    """The L2 and max norms of the exact values, our errors and eager's, then our worst's place."""
    exact = exact.double()
    columns = []
    for values in (exact, actual - exact, eager - exact):
        sizes = values.abs().nan_to_num_(nan=0.0, posinf=0.0)
        peak, position = sizes.max(dim=0)
        # Scaling first keeps the squares of very large or small float64 values in range.
        scale = peak.clamp_min(torch.finfo(torch.float64).tiny)
        columns.append((torch.linalg.vector_norm(sizes.div_(scale)) * scale, peak, position))
    whole, ours, theirs = columns
    return torch.stack([*whole[:2], *ours[:2], *theirs[:2], ours[2].double()])


def _unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.unravel_index(position, tuple(shape)))
