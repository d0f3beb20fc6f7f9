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

from .harness import Case, Figure, Row, microseconds

FEATURES, BINS, BOUND = 10, 8, 5.0
GROUPS = (BINS, BINS, BINS - 1)
SMALL, LARGE = 4096, 2**20
RIVALS = ("ours", "compiled")


def our_spline(x: Tensor, *groups: Tensor) -> tuple[Tensor, Tensor]:
    function: Any = packed_rq_spline if len(groups) == 1 else rq_spline
    return function(x, *groups, BOUND, convention="zuko")


def our_sliced_spline(x: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    return our_spline(x, packed[..., :BINS], packed[..., BINS : 2 * BINS], packed[..., 2 * BINS :])


def zuko_spline(x: Tensor, *groups: Tensor) -> tuple[Tensor, Tensor]:
    parts = groups[0].split(GROUPS, -1) if len(groups) == 1 else groups
    transform = zuko.transforms.MonotonicRQSTransform(*parts, bound=BOUND)
    return transform.call_and_ladj(x)


def spline_case(rows: int, packed: bool, mode: str = "default") -> Callable[[], Row]:
    """One spline, with its parameters as three tensors or packed as a conditioner gives them."""
    shapes = [(sum(GROUPS),)] if packed else [(size,) for size in GROUPS]
    inputs = [torch.randn(rows, FEATURES, *shape, device="cuda") for shape in [(), *shapes]]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    upstream = [torch.randn_like(inputs[0]) for _ in range(2)]
    sides: dict[str, Any] = {"ours": our_spline}
    sides["compiled"] = torch.compile(zuko_spline, dynamic=False, mode=mode)
    if packed:
        sides["sliced"] = our_sliced_spline
    if rows == SMALL:
        sides["eager"] = zuko_spline

    def train(side: Any) -> Any:
        return torch.autograd.grad(side(*inputs), inputs, upstream)

    def floor() -> Any:
        return torch.autograd.grad(2 * inputs[0], inputs[0], upstream[0])

    for side in sides.values():
        for _ in range(3):
            train(side)
            with torch.no_grad():
                side(*inputs)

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
        time = partial(microseconds, small=rows == SMALL)
        with torch.no_grad():
            forward = time(sides, *inputs)
        both = time({name: partial(train, side) for name, side in sides.items()})
        row: Row = {f"{name} forward us": forward[name] for name in sides}
        row |= {f"{name} with backward us": both[name] for name in sides}
        if rows == SMALL:
            # Waking autograd's thread can cost more than the whole of our call, on every side.
            row["autograd of 2 x us"] = time({"floor": floor})["floor"]
            with torch.autograd.set_multithreading_enabled(False):
                alone = time({name: partial(train, sides[name]) for name in RIVALS})
            row |= {f"{name} with backward in one thread us": alone[name] for name in RIVALS}
        # Forward moves this much, and any implementation returns as much with the gradients.
        needed = sum(tensor.nbytes for tensor in (*inputs, *upstream))
        row["forward bandwidth"] = 1e6 * needed / forward["ours"] / copy_bandwidth(0)
        row["extra memory MB"] = (peak_bytes(partial(train, our_spline)) - needed) / 1e6
        return row

    return measure


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that ``call`` asks for, before the allocator rounds it up."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


CASES: dict[str, Case] = {
    f"{layout} {rows}": partial(spline_case, rows, layout == "packed")
    for layout in ("separate", "packed")
    for rows in (SMALL, LARGE)
} | {
    f"separate {SMALL}, reduce-overhead": partial(spline_case, SMALL, False, "reduce-overhead"),
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    return [figure for name, row in rows.items() for figure in _spline_figures(name, row)]


def _spline_figures(name: str, row: Row) -> list[Figure]:
    jobs = ("forward", "with backward", "with backward in one thread")
    targets = (1.0, 1.0, None) if name.endswith("reduce-overhead") else (6.0, 4.0, None)
    figures = [
        Figure(
            f"Spline, {name}{note}, {job}, over compiled zuko",
            row[f"compiled {job} us"] / row[f"{side} {job} us"],
            target,
        )
        for side, note in (("ours", ""), ("sliced", ", cut into slices in the call"))
        for job, target in zip(jobs, targets, strict=True)
        if f"{side} {job} us" in row
    ]
    if name.endswith(str(LARGE)):
        share, extra = 100 * row["forward bandwidth"], row["extra memory MB"]
        figures += [
            Figure(f"Spline, {name}, forward, share of copy bandwidth", share, 80, "%"),
            Figure(f"Spline, {name}, memory beyond outputs and gradients", extra, 0, "MB", True),
        ]
    return figures
