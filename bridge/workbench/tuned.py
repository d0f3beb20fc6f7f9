"""The result of `bridge.tune`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bridge.launch import TorchKernel, launch
from bridge.rules import Rule, launch_shape
from bridge.workbench.tables import html_table, text_table
from bridge.workbench.timings import format_time
from cupy_kernels.runtime.arguments import Strided
from cupy_kernels.runtime.kernel import Kernel

_ROWS_SHOWN = 12


@dataclass
class Candidate:
    """One point of the search: its time on the GPU, or the reason that it was rejected."""

    config: dict[str, Any]
    kernel: TorchKernel
    microseconds: float | None = None
    rejected: str | None = None

    @property
    def label(self) -> str:
        """The config as `NAME=value` pairs."""
        return " ".join(f"{name}={value}" for name, value in self.config.items())

    def launch(self, rule: Rule, args: Sequence[Any]) -> None:
        """Launch with the shape that `rule` gives for this config and these arguments."""
        grid, block, shared = launch_shape(rule(by_name(self.kernel, args) | self.config))
        launch(self.kernel, grid, block, args, shared)


class Tuned:
    """The winner of a search. Call it with the kernel's arguments to launch it.

    Attributes:
        kernel: The kernel, compiled with the winning defines.
        config: The winning value of each define and launch parameter.
        microseconds: Its time on the GPU, or None in the emulator.
        remembered: Whether it came from an earlier search.
        candidates: All that were tried, the fastest first and the rejected last.
    """

    def __init__(self, candidates: Sequence[Candidate], rule: Rule, remembered: bool) -> None:
        self.candidates = sorted(candidates, key=lambda c: (bool(c.rejected), c.microseconds or 0))
        self.kernel = self.candidates[0].kernel
        self.config = self.candidates[0].config
        self.microseconds = self.candidates[0].microseconds
        self.remembered = remembered
        self._rule = rule

    def __call__(self, *args: Any) -> None:
        self.candidates[0].launch(self._rule, args)

    def __repr__(self) -> str:
        return "\n".join([self._caption(), text_table(self._rows()), *self._notes()])

    def _repr_html_(self) -> str:
        return html_table(self._rows(), self._caption(), self._notes())

    def _caption(self) -> str:
        if self.microseconds is None:
            how = "the first that passed the check; timing needs a GPU"
        else:
            how = "remembered from an earlier search" if self.remembered else "the fastest"
        return f"{self.kernel.name}: {self.candidates[0].label} ({how})"

    def _rows(self) -> list[list[str]]:
        passed = [candidate for candidate in self.candidates if not candidate.rejected]
        rows = [["", "device time"]]
        for candidate in passed[:_ROWS_SHOWN]:
            time = candidate.microseconds
            rows.append([candidate.label, "not timed" if time is None else format_time(time)])
        if len(passed) > _ROWS_SHOWN:
            rows.append([f"and {len(passed) - _ROWS_SHOWN} more", ""])
        return rows

    def _notes(self) -> list[str]:
        return rejections(self.candidates)


def rejections(candidates: Sequence[Candidate]) -> list[str]:
    """One line for each rejected candidate, up to a screenful."""
    lines = [f"rejected {c.label}: {c.rejected}" for c in candidates if c.rejected]
    hidden = len(lines) - _ROWS_SHOWN
    return lines[:_ROWS_SHOWN] + ([f"and {hidden} more rejected"] if hidden > 0 else [])


def by_name(kernel: Kernel, args: Sequence[Any]) -> dict[str, Any]:
    """Return a launch's arguments under their parameters' names, without `strided` wrappers."""
    parameters = kernel.signature.parameters
    if len(args) != len(parameters):
        raise TypeError(f"{kernel.signature} takes {len(parameters)} arguments, got {len(args)}")
    return {
        parameter.name: arg.array if isinstance(arg, Strided) else arg
        for parameter, arg in zip(parameters, args, strict=True)
    }
