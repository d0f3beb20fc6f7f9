"""The results of `bridge.bench`, as a table, as HTML and as a plot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from bridge.workbench.stopwatch import Timing
from bridge.workbench.tables import html_table, text_table


class Timings(Mapping[str, Timing]):
    """Each candidate's `Timing` by name. `card` is the GPU's name."""

    def __init__(self, timings: Mapping[str, Timing], card: str, cold: bool = False) -> None:
        self._timings = dict(timings)
        self.card = card
        self.cold = cold

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def __repr__(self) -> str:
        return "\n".join([_caption(self), text_table(self._rows()), *_warnings(self)])

    def _repr_html_(self) -> str:
        return html_table(self._rows(), _caption(self), _warnings(self))

    def _rows(self) -> list[list[str]]:
        fastest = min(timing.median for timing in self.values())
        rows = [["", "median", "spread", "host", "device", "of copy", "vs best"]]
        for name, timing in self.items():
            rows.append(
                [
                    name,
                    format_time(timing.median),
                    f"{timing.spread:.1%}",
                    format_time(timing.host),
                    "?" if timing.other_stream else format_time(timing.device),
                    "" if timing.bandwidth is None else f"{timing.bandwidth:.0%}",
                    f"{timing.median / fastest:.2f}x",
                ]
            )
        return rows


class Sweep(Mapping[Any, Timings]):
    """The `Timings` at each size."""

    def __init__(self, results: Mapping[Any, Timings]) -> None:
        self._results = dict(results)
        self._first = next(iter(results.values()))

    def __getitem__(self, size: Any) -> Timings:
        return self._results[size]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return "\n".join([_caption(self._first), text_table(self._rows()), *self._warnings()])

    def _repr_html_(self) -> str:
        return html_table(self._rows(), _caption(self._first), self._warnings())

    def plot(self, metric: str = "median", axes: Any = None) -> Any:
        """Draw one line per candidate and return the matplotlib axes.

        `metric` is "median", "wall", "host", "device" or "bandwidth".
        """
        if metric not in ("median", "wall", "host", "device", "bandwidth"):
            raise ValueError(f"cannot plot {metric!r}: use median, wall, host, device or bandwidth")
        if axes is None:
            axes = _new_axes()
        numeric = all(isinstance(size, int | float) and size > 0 for size in self)
        positions = list(self) if numeric else [str(size) for size in self]
        for name in self._first:
            values = [getattr(timings[name], metric) for timings in self.values()]
            axes.plot(positions, values, marker="o", label=name)
        if numeric:
            axes.set_xscale("log", base=2)
        if metric == "bandwidth":
            axes.set(ylabel="share of copy bandwidth", ylim=(0, None))
        else:
            axes.set(ylabel=f"{metric} time per call (µs)", yscale="log")
        axes.set(xlabel="size", title=self._first.card)
        axes.grid(alpha=0.3)
        axes.legend()
        return axes

    def _rows(self) -> list[list[str]]:
        def cell(timing: Timing) -> str:
            share = "" if timing.bandwidth is None else f" ({timing.bandwidth:.0%} of copy)"
            return format_time(timing.median) + share

        body = [[str(size), *map(cell, timings.values())] for size, timings in self.items()]
        return [["size", *self._first], *body]

    def _warnings(self) -> list[str]:
        return sorted({line for timings in self.values() for line in _warnings(timings)})


def format_time(microseconds: float) -> str:
    """A time in the unit that suits it."""
    if microseconds < 1e3:
        return f"{microseconds:.1f} µs"
    if microseconds < 1e6:
        return f"{microseconds / 1e3:.2f} ms"
    return f"{microseconds / 1e6:.2f} s"


def _caption(timings: Timings) -> str:
    return f"{timings.card}, time per call" + (", cold L2" if timings.cold else "")


def _warnings(timings: Timings) -> list[str]:
    return [
        f"warning: {name} leaves work on another stream that the current one does not wait for; "
        "its time is wall clock over the whole device"
        for name, timing in timings.items()
        if timing.other_stream
    ]


def _new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(layout="constrained")[1]
