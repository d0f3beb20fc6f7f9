"""What a section makes of its rows: leads, figures beside their targets, and tables."""

import re
from collections.abc import Callable, Mapping
from statistics import geometric_mean
from typing import Any, NamedTuple

from .harness import EVERY_MODE, Row
from .timing import GPU

Rows = Mapping[str, Row]
# The text of a table's cell. It raises KeyError if the row lacks what it needs.
Cell = Callable[[Row], str]


class Figure(NamedTuple):
    """A result beside its target, which is a floor unless `at_most`.

    A mean has a `worst`, which is named after its case.
    """

    name: str
    value: float
    target: float | None = None
    unit: str = "×"
    at_most: bool = False
    worst: "Figure | None" = None

    @property
    def met(self) -> bool:
        """Whether the value reaches the target."""
        if self.target is None:
            return True
        return self.value <= self.target if self.at_most else self.value >= self.target


class Table(NamedTuple):
    """A line for each case whose name matches `cases`, and that has the first column."""

    title: str
    cases: str
    columns: Mapping[str, Cell]


def show(value: Any, unit: str = "") -> str:
    """A number to three digits, with its unit."""
    if isinstance(value, float):
        value = f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
    return f"{value}{unit}" if unit[:1] in "×%" else f"{value} {unit}"


def time_key(side: str, job: str = "") -> str:
    """What a row calls a time."""
    return f"{side} {job} ms" if job else f"{side} ms"


def among(rows: Rows, pattern: str) -> dict[str, Row]:
    """The rows whose names match."""
    return {name: row for name, row in rows.items() if re.search(pattern, name)}


def values(rows: Rows, key: str) -> dict[str, Any]:
    """One column, by case, where it was measured."""
    return {name: row[key] for name, row in rows.items() if key in row}


def ratios(rows: Rows, above: str, below: str) -> dict[str, float]:
    """One column over another, by case, where both were measured."""
    return {name: r[above] / r[below] for name, r in rows.items() if above in r and below in r}


def leads(rows: Rows, peer: str, job: str = "") -> dict[str, float]:
    """The peer's time over ours, by case. That of "compile" is its fastest mode's."""
    return ratios(rows, time_key(peer, job), time_key("ours", job))


def leads_over_gpu_time(rows: Rows) -> dict[str, float]:
    """Compile's GPU time over our whole call, where its own call is not timed in every mode."""
    untimed = {name: row for name, row in rows.items() if time_key("compile") not in row}
    return ratios(untimed, time_key("compile", GPU), time_key("ours"))


def mean(
    name: str,
    cases: Mapping[str, float],
    target: float | None = None,
    worst: float | None = None,
    unit: str = "×",
    at_most: bool = False,
) -> list[Figure]:
    """The geometric mean with the worst case, each with its target. Nothing if there is no case."""
    if len(cases) < 2:
        bound = worst if target is None else target
        return [Figure(name, value, bound, unit, at_most) for value in cases.values()]
    last = (max if at_most else min)(cases, key=cases.__getitem__)
    extreme = Figure(last, cases[last], worst, unit, at_most)
    value = geometric_mean(cases.values())
    return [Figure(f"{name}, mean of {len(cases)}", value, target, unit, at_most, extreme)]


def passing(name: str, rows: Rows, key: str) -> list[Figure]:
    """How many cases pass a check, which all should."""
    passed = values(rows, key).values()
    return [Figure(name, sum(passed), len(passed), f"of {len(passed)}")] if passed else []


def column(key: str, unit: str = "") -> Cell:
    """A value as it is."""
    return lambda row: show(row[key], unit)


def ms(side: str, job: str = "") -> Cell:
    """A time in milliseconds."""
    return column(time_key(side, job))


def us(side: str, job: str = "") -> Cell:
    """A time in microseconds."""
    return lambda row: show(1e3 * row[time_key(side, job)])


def over(peer: str, job: str = "") -> Cell:
    """Our lead."""
    return lambda row: show(row[time_key(peer, job)] / row[time_key("ours", job)], "×")


def fastest_mode(job: str = "") -> Cell:
    """The mode whose time stands for torch.compile."""

    def cell(row: Row) -> str:
        best = row[time_key("compile", job)]
        return next(mode for mode in EVERY_MODE if row.get(time_key(mode, job)) == best)

    return cell


def beside(time: Callable[[str, str], Cell], eager: str = "eager") -> dict[str, Cell]:
    """The usual columns of a call: each side's time, in `ms` or `us`, and our leads."""
    return {
        **{side.capitalize(): time(side, "") for side in ("ours", eager, "compile")},
        "Its fastest mode": fastest_mode(),
        f"Lead over {eager}": over(eager),
        "Over compile": over("compile"),
    }
