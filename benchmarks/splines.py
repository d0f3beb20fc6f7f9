"""The spline alone, beside zuko's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import zuko
from torch import Tensor

import bridge
from bridge.workbench.stopwatch import copy_bandwidth
from models.functional import packed_rq_spline, rq_spline

from .harness import LARGE_CALL, SMALL_CALL, Call, Case, Compiler, Measure, Row
from .summary import Figure, Rows, Table, among, fastest_mode, leads, mean, over, us, values
from .timing import by_clock, by_size, warmed

FEATURES, BINS, BOUND = 10, 8, 5.0
GROUPS = (BINS, BINS, BINS - 1)
SMALL, LARGE = 4096, 2**20
FORWARD, BOTH = "forward", "with backward"


def our_spline(x: Tensor, *groups: Tensor) -> tuple[Tensor, Tensor]:
    function: Any = packed_rq_spline if len(groups) == 1 else rq_spline
    return function(x, *groups, BOUND, convention="zuko")


def our_sliced_spline(x: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    return our_spline(x, packed[..., :BINS], packed[..., BINS : 2 * BINS], packed[..., 2 * BINS :])


def zuko_spline(x: Tensor, *groups: Tensor) -> tuple[Tensor, Tensor]:
    parts = groups[0].split(GROUPS, -1) if len(groups) == 1 else groups
    transform = zuko.transforms.MonotonicRQSTransform(*parts, bound=BOUND)
    return transform.call_and_ladj(x)


def draw(rows: int, packed: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs and upstream gradients. A conditioner gives the parameters packed in one tensor."""
    shapes = [(sum(GROUPS),)] if packed else [(size,) for size in GROUPS]
    inputs = [torch.randn(rows, FEATURES, *shape, device="cuda") for shape in [(), *shapes]]
    return [x.requires_grad_() for x in inputs], [torch.randn_like(inputs[0]) for _ in range(2)]


def jobs(name: str, side: Any, inputs: list[Tensor], upstream: list[Tensor]) -> dict[str, Call]:
    """A side's calls. The first is for `no_grad`."""
    return {
        f"{name} {FORWARD}": partial(side, *inputs),
        f"{name} {BOTH}": lambda: torch.autograd.grad(side(*inputs), inputs, upstream),
    }


def in_its_mode(name: str) -> Any:
    """Whether gradients are on for the call of this name."""
    return torch.set_grad_enabled(not name.endswith(FORWARD))


def timed(calls: dict[str, Call], rows: int) -> Row:
    """Each call's time. Waking autograd's thread can cost more than the whole of a small call."""
    row: Row = {}
    for name, call in calls.items():
        with in_its_mode(name):
            row |= by_size({name: call}, rows == SMALL)
        if rows == SMALL and name in (f"ours {BOTH}", f"compile {BOTH}"):
            with torch.autograd.set_multithreading_enabled(False):
                row |= by_clock({f"{name} in one thread": call})
    return row


def compiled_case(rows: int, packed: bool, compiler: Compiler) -> Measure:
    """zuko's spline under torch.compile."""
    calls = jobs("compile", compiler(zuko_spline), *draw(rows, packed))
    for name, call in calls.items():
        with in_its_mode(name):
            calls[name] = compiler.warmed(call)
    return partial(timed, calls, rows)


def spline_case(rows: int, packed: bool) -> Measure:
    """Our spline; with packed parameters also cut into slices in the call."""
    inputs, upstream = draw(rows, packed)
    calls = jobs("ours", our_spline, inputs, upstream)
    if packed:
        calls |= jobs("sliced", our_sliced_spline, inputs, upstream)
    if rows == SMALL:
        calls |= jobs("eager", zuko_spline, inputs, upstream)
        calls["one torch op"] = lambda: torch.autograd.grad(-inputs[0], inputs[0], upstream[0])
    for name, call in calls.items():
        with in_its_mode(name):
            warmed(call)

    def case(seed: int) -> list[Any]:
        return [our_spline, zuko_spline, *[torch.randn_like(tensor[:SMALL]) for tensor in inputs]]

    # The log-det's gradient jumps at a knot, and now and then rounding carries a value across one.
    bridge.check_median(case, seeds=5, grad=True)
    with torch.no_grad():
        last = [tensor[-SMALL:] for tensor in inputs]
        exact = zuko_spline(*[tensor.double() for tensor in last])
        ours = tuple(result[-SMALL:] for result in our_spline(*inputs))
        bridge.check_tensors(ours, exact, zuko_spline(*last))

    def measure() -> Row:
        row = timed(calls, rows)
        # Forward moves this much, and any implementation returns as much with the gradients.
        needed = sum(tensor.nbytes for tensor in (*inputs, *upstream))
        row["% of copy"] = 1e5 * needed / row[f"ours {FORWARD} ms"] / copy_bandwidth(0)
        row["extra memory MB"] = (peak_bytes(calls[f"ours {BOTH}"]) - needed) / 1e6
        return row

    return measure


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that ``call`` asks for, before the allocator rounds it up."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


CASES = {
    f"{layout} {rows}": Case(
        partial(spline_case, rows, layout == "packed"),
        partial(compiled_case, rows, layout == "packed"),
        modes,
        seconds=25,
    )
    for layout in ("separate", "packed")
    for rows, modes in ((SMALL, SMALL_CALL), (LARGE, LARGE_CALL))
}

TABLES = [
    Table(
        f"{job.capitalize()}, in µs",
        "",
        {side.capitalize(): us(side, job) for side in ("ours", "sliced", "eager", "compile")}
        | {"Its fastest mode": fastest_mode(job), "Lead over compile": over("compile", job)},
    )
    for job in (FORWARD, BOTH)
]


def summarize(rows: Rows) -> list[Figure]:
    """The leads over compiled zuko, and what the large cases move and hold."""
    small, large = among(rows, f" {SMALL}$"), among(rows, f" {LARGE}$")
    figures = []
    for job, target in ((FORWARD, 6), (BOTH, 4)):
        figures += mean(f"Small, {job}: lead over compile", leads(small, "compile", job), worst=1)
        figures += mean(f"Large, {job}: the same", leads(large, "compile", job), worst=target)
    figures += mean("Large, forward: of copy bandwidth", values(large, "% of copy"), None, 80, "%")
    if extra := values(large, "extra memory MB").values():
        figures.append(Figure("Memory beyond outputs and gradients", max(extra), 0, "MB", True))
    return figures
