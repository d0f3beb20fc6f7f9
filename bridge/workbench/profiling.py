"""`bridge.profile`: where does a call's time go, and is the host or the GPU the limit?"""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from bridge.internals import is_profiling
from bridge.modes import trace
from bridge.workbench.tables import html_table, text_table
from bridge.workbench.timings import format_time

_SECONDS = 0.05
_MOST_CALLS = 20
# The GPU is the limit if it is busy for this share of the time. Even then kernels leave gaps.
_BUSY = 0.8
_ROWS, _NAME_WIDTH = 12, 64


class Entry(NamedTuple):
    """A kernel or a torch operator: how often one call runs it, and for how many microseconds."""

    name: str
    calls: float
    time: float


@dataclass(frozen=True, repr=False)
class Profile:
    """One call, in microseconds. It prints as tables, the longest entries first.

    Attributes:
        wall: Wall clock for each of several calls in a row, taken without the profiler.
        busy: The time in which a GPU runs a kernel or a copy.
        kernels: What the GPU runs. Those of the emulator are counted, and have no time.
        operators: The host's time in each torch operator and CUDA call, without its callees.
    """

    wall: float
    busy: float
    kernels: tuple[Entry, ...]
    operators: tuple[Entry, ...]

    @property
    def limit(self) -> str:
        """`"GPU"` or `"host"`."""
        return "GPU" if self.busy >= _BUSY * self.wall else "host"

    def __repr__(self) -> str:
        return "\n\n".join([self._verdict(), *map(text_table, self._tables())])

    def _repr_html_(self) -> str:
        tables = [html_table(rows, "") for rows in self._tables()]
        return "".join([f"<p>{self._verdict()}</p>", *tables])

    def _verdict(self) -> str:
        took = f"A call takes {format_time(self.wall)}"
        if not self.busy:
            return f"{took}, and runs nothing on a GPU: the host is the limit."
        share = min(self.busy / self.wall, 1.0)
        verdict = (
            f"{took}, and the GPU is busy for {share:.0%} of it: the {self.limit} is the limit."
        )
        if self.limit == "host":
            verdict += " Faster kernels will not help; fewer launches or a CUDA graph will."
        return verdict

    def _tables(self) -> list[list[list[str]]]:
        titled = (("Kernels", self.kernels), ("Host, under the profiler", self.operators))
        return [_rows(title, entries) for title, entries in titled if entries]


def profile(function: Callable[..., Any], *inputs: Any) -> Profile:
    """Call `function(*inputs)` several times, and return where the time of one call goes.

    Profile after you have timed: torch's profiler slows every later launch of its process.
    """
    if not callable(function):
        raise TypeError(f"profile takes a callable and its inputs, got {type(function).__name__}")
    if is_profiling():
        raise RuntimeError("profile cannot run inside torch's profiler, which does not nest")

    def timed(calls: int) -> float:
        _synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            function(*inputs)
        _synchronize()
        return (time.perf_counter() - began) / calls

    with trace() as launches:
        timed(1)
    timed(2)  # Replays and graphs are recorded in a second or third call.
    calls = max(1, min(int(_SECONDS / timed(1)), _MOST_CALLS))
    wall = statistics.median(timed(calls) for _ in range(3)) * 1e6
    events = _record(lambda: timed(calls))
    on_gpu = [event for event in events if _is_gpu_work(event)]
    emulated = [(each.name, 0.0) for each in launches if each.device.type == "cpu"]
    on_host = [event for event in events if event.device_type == DeviceType.CPU]
    # The first wait and the last two are not the function's.
    waits = [event for event in on_host if event.name == "cudaDeviceSynchronize"]
    ours = {id(event) for event in (*waits[:1], *waits[-2:])}
    return Profile(
        wall,
        _covered(on_gpu) / calls,
        _entries([(e.name, e.time_range.elapsed_us()) for e in on_gpu] + emulated * calls, calls),
        _entries([(e.name, e.self_cpu_time_total) for e in on_host if id(e) not in ours], calls),
    )


def kernels_outside_torch(call: Callable[[], object]) -> list[str]:
    """Name the kernels that `call` runs on a GPU and that no ATen operator launched."""
    events = _record(call)
    torchs = {k.name for event in events if event.name.startswith("aten::") for k in event.kernels}
    names = (event.name for event in events if _is_gpu_work(event))
    return [
        name for name in names if name not in torchs and not name.startswith(("Memcpy", "Memset"))
    ]


def _record(call: Callable[[], object]) -> Sequence[Any]:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_initialized()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # There is one cycle.
        with torch.profiler.profile(activities=activities) as profiler:
            call()
            _synchronize()
        return [
            event for event in profiler.events() or () if event.name != "Activity Buffer Request"
        ]


def _is_gpu_work(event: Any) -> bool:
    return event.device_type == DeviceType.CUDA and not event.is_user_annotation


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _covered(events: Iterable[Any]) -> float:
    """Return the time in which any of them runs: streams may overlap."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total


def _entries(samples: Iterable[tuple[str, float]], calls: int) -> tuple[Entry, ...]:
    times: dict[str, list[float]] = {}
    for name, microseconds in samples:
        times.setdefault(name.removeprefix("void "), []).append(microseconds)
    entries = [Entry(name, len(each) / calls, sum(each) / calls) for name, each in times.items()]
    return tuple(sorted(entries, key=lambda entry: -entry.time))


def _rows(title: str, entries: Sequence[Entry]) -> list[list[str]]:
    shown, rest = list(entries[:_ROWS]), entries[_ROWS:]
    if rest:
        totals = sum(entry.calls for entry in rest), sum(entry.time for entry in rest)
        shown.append(Entry(f"{len(rest)} others", *totals))
    total = sum(entry.time for entry in entries)
    rows = [[title, "calls", "time", "share"]]
    for name, calls, spent in shown:
        short = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 1] + "…"
        timing = [format_time(spent), f"{spent / total:.0%}"] if spent else ["", ""]
        rows.append([short, f"{calls:.4g}", *timing])
    return rows
