"""Single operations on up to 8 GB, forward in float32, against eager torch and torch.compile.

Sixteen workers could not hold such inputs at once. So they exist only while their case is timed.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, fx, nn

import bridge
import models

from .blocks_measure import CHECKED_BATCH, check_at_full_size, is_accurate, is_strict, randomize
from .harness import Case, Figure, Row
from .level1_table import TASKS, Task


class _NoDataError(Exception):
    """The graph is compiled, and its inputs have no memory to run on."""


def inputs_of(task: Task, batch: int, device: str, lowest: float = 0) -> list[Tensor]:
    """The task's inputs, from numbers between `lowest` and 1."""

    def draw() -> Tensor:
        return torch.empty((batch, *task.shape[1:]), device=device).uniform_(lowest, 1)

    return [make(draw) for make in task.inputs]


def compiled_ahead(module: nn.Module, likes: Sequence[Tensor], device: str) -> Callable[..., Any]:
    """torch.compile in its default mode, which has compiled for tensors like these meta ones."""

    def backend(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)
        return lambda *inputs: _refuse() if hollow else compiled(*inputs)

    hollow = [torch.empty_like(like, device=device) for like in likes]
    for tensor in hollow:
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    result = torch.compile(module, backend=backend, fullgraph=True)
    with contextlib.suppress(_NoDataError):
        result(*hollow)
    hollow.clear()
    return result


def _refuse() -> None:
    raise _NoDataError


@torch.no_grad()
def _case(task: Task) -> Callable[[], Row]:
    module = randomize(task.make()).cuda()
    few = inputs_of(task, CHECKED_BATCH, "cuda", lowest=-1)
    checks = {"accurate": is_accurate(module, few, grad=False), "strict": is_strict(module, few)}
    del few
    fused = models.fuse(module)
    sides: dict[str, Callable[..., Any]] = {"ours": fused, "eager": module}
    if not (task.is_conv or os.environ.get("BENCH_NO_COMPILE")):
        sides["compile"] = compiled_ahead(module, inputs_of(task, task.shape[0], "meta"), "cuda")

    @torch.no_grad()
    def run() -> Row:
        inputs = inputs_of(task, task.shape[0], "cuda")
        check_at_full_size(fused, module, inputs)
        timings = bridge.bench(sides, *inputs, warmup=2, seconds=0.02)
        ms = {name: timings[name].median / 1e3 for name in sides}
        row: Row = {f"{name} ms": value for name, value in ms.items()}
        row |= {f"over {peer}": ms[peer] / ms["ours"] for peer in list(sides)[1:]}
        if not task.is_conv:
            row["% of copy"] = 100 * (timings["ours"].bandwidth or 0)
        return row | checks

    return run


CASES: dict[str, Case] = {
    f"{number} {task.name}": functools.partial(_case, task) for number, task in TASKS.items()
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """The lead over the faster peer, and the worst cases against eager."""
    convs = {name: row for name, row in rows.items() if TASKS[int(name.split()[0])].is_conv}
    others = {name: row for name, row in rows.items() if name not in convs}
    figures = []
    if leads := [
        min(r["over eager"], r["over compile"]) for r in others.values() if "over compile" in r
    ]:
        name = f"{len(leads)} tasks with no conv, over the faster peer, geometric mean"
        figures.append(Figure(name, geometric_mean(leads), 1.1))
    for kind, group in (("tasks with no conv", others), ("convs", convs)):
        if leads := [row["over eager"] for row in group.values()]:
            name = f"{len(leads)} {kind}, over eager"
            figures.append(Figure(f"{name}, geometric mean", geometric_mean(leads)))
            figures.append(Figure(f"{name}, worst", min(leads), 0.97))
    return figures
