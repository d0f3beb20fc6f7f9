"""What a check found: the errors of each tensor beside their limits."""

from __future__ import annotations

from dataclasses import dataclass

from bridge.workbench.tables import html_table, text_table


@dataclass(frozen=True)
class Comparison:
    """The errors of one tensor, relative to the exact result's norm or largest value.

    `index` is the worst element, and `values` holds the actual and exact values there. `fault`
    is a failure that no tolerance excuses, such as a wrong shape or a misplaced NaN. If some
    elements are huge, `rest` compares the others on their own: those up to its `bound`.
    """

    name: str
    l2: float = 0.0
    l2_limit: float = 0.0
    worst: float = 0.0
    worst_limit: float = 0.0
    index: tuple[int, ...] | None = None
    values: tuple[float, float] | None = None
    fault: str | None = None
    norm: float = 0.0
    rest: Comparison | None = None
    bound: float | None = None
    # Zeros would be within the limits too, so being within them shows nothing.
    noisy: bool = False

    @property
    def excess(self) -> float:
        """The larger of the two errors, as a multiple of its limit."""
        pairs = (self.l2, self.l2_limit), (self.worst, self.worst_limit)
        return max(error / (limit or 1.0) for error, limit in pairs)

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
        if reasons:
            return self.among + "; ".join(reasons)
        if self.noisy:
            return (
                "the reference is too noisy to judge by: it is so far from its own float64 "
                f"result that an L2 error of {self.l2_limit:.2e} would pass; "
                "use milder inputs, a wider dtype or a more stable reference"
            )
        return None if self.rest is None else self.rest.problem

    @property
    def among(self) -> str:
        """The start of a sentence that says which elements were compared, unless all were."""
        return "" if self.bound is None else f"among the elements up to {self.bound:.3g}, "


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
