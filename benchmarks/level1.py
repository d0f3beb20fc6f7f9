"""Single operations on up to 8 GB, forward in float32, against eager torch and torch.compile.

Sixteen workers could not hold such inputs at once. So they exist only while their case is timed.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

import models
from bridge.workbench.stopwatch import copy_bandwidth

from .blocks_measure import CHECKED_BATCH, check_at_full_size, is_accurate, is_strict, randomize
from .harness import Case, Compiler, Measure, Row
from .level1_table import TASKS, Task
from .summary import Figure, Rows, among, leads, mean, passing, values
from .timing import by_events

CONVS, OTHERS = "Conv", "^(?!.*Conv)"


class _NoDataError(Exception):
    """The graph is compiled, and its inputs have no memory to run on."""


def inputs_of(task: Task, batch: int, device: str, lowest: float = 0) -> list[Tensor]:
    """The task's inputs, from numbers between `lowest` and 1."""

    def draw() -> Tensor:
        return torch.empty((batch, *task.shape[1:]), device=device).uniform_(lowest, 1)

    return [make(draw) for make in task.inputs]


def compiled_ahead(
    module: nn.Module, likes: Sequence[Tensor], compiler: Compiler
) -> Callable[..., Any]:
    """The module under torch.compile, which has compiled for tensors like these meta ones."""

    def backend(graph: fx.GraphModule, examples: list[Tensor], **_: Any) -> Callable[..., Any]:
        inductor: Any = torch._dynamo.lookup_backend("inductor")
        options = torch._inductor.list_mode_options(compiler.mode)
        compiled = inductor(graph, examples, config_patches=options)
        return lambda *inputs: _refuse() if hollow else compiled(*inputs)

    hollow = [torch.empty_like(like, device="cuda") for like in likes]
    for tensor in hollow:
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    result = compiler(module, backend=backend, fullgraph=True)
    with contextlib.suppress(_NoDataError):
        result(*hollow)
    hollow.clear()
    return result


def _refuse() -> None:
    raise _NoDataError


@torch.no_grad()
def _case(task: Task) -> Measure:
    module = randomize(task.make()).cuda()
    few = inputs_of(task, CHECKED_BATCH, "cuda", lowest=-1)
    checks = {"accurate": is_accurate(module, few, grad=False), "strict": is_strict(module, few)}
    del few
    fused = models.fuse(module)

    @torch.no_grad()
    def run() -> Row:
        inputs = inputs_of(task, task.shape[0], "cuda")
        check_at_full_size(fused, module, inputs)
        row = by_events({"ours": lambda: fused(*inputs), "eager": lambda: module(*inputs)})
        if not task.is_conv:
            moved = sum(tensor.nbytes for tensor in (*inputs, fused(*inputs)))
            row["% of copy"] = 100 * moved / (row["ours ms"] / 1e3) / copy_bandwidth(0)
        return row | checks

    return run


@torch.no_grad()
def _peer(task: Task, compiler: Compiler) -> Measure:
    module = randomize(task.make()).cuda()
    compiled = compiled_ahead(module, inputs_of(task, task.shape[0], "meta"), compiler)

    @torch.no_grad()
    def run() -> Row:
        inputs = inputs_of(task, task.shape[0], "cuda")
        return by_events({"compile": lambda: compiled(*inputs)})

    return run


# They count as short, so that they start when the other sections need little memory any more.
CASES = {
    f"{number} {task.name}": Case(
        functools.partial(_case, task),
        None if task.is_conv else functools.partial(_peer, task),
        seconds=1 if task.is_conv else 2,
    )
    for number, task in TASKS.items()
}


def summarize(rows: Rows) -> list[Figure]:
    """The lead over the faster peer, and the worst cases against eager."""
    others = among(rows, OTHERS)
    eager = leads(others, "eager")
    faster = {name: min(lead, eager[name]) for name, lead in leads(others, "compile").items()}
    return [
        *mean("No conv: lead over the faster of eager and compile", faster, 1.1),
        *mean("No conv: lead over eager", eager, worst=0.97),
        *mean("No conv: of copy bandwidth", values(others, "% of copy"), unit="%"),
        *mean("Convs: lead over eager", leads(among(rows, CONVS), "eager"), worst=0.97),
        *passing("Tasks that pass the accuracy rule", rows, "accurate"),
    ]
