"""The forward pass of conv blocks: fused, in eager torch and under torch.compile.

The blocks are the 47 of `blocks_table`, or with ``--kernelbench DIR`` the files of that folder,
each with a ``Model``, ``get_inputs`` and ``get_init_inputs``. They run in float32 and in training
mode, under ``no_grad`` and with torch's default flags.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import nn

import models

from . import blocks_measure as measure
from . import blocks_tuning
from .blocks_table import TASKS
from .cold_start import first_call
from .harness import Case, Figure, Row, alone, patiently

# One block of each pattern, with those that need the most kernels.
COLD_TASKS = (1, 3, 6, 11, 36, 38, 65, 79)
# Those with the fewest and the most ways, the largest tensors, and the slowest usual way.
TUNED_TASKS = (1, 6, 65, 78)

Workload = Callable[[], tuple[nn.Module, list[Any]]]


def from_table(number: int) -> tuple[nn.Module, list[Any]]:
    """A block of the table and its input, on the current default device."""
    return TASKS[number].make(), [torch.randn(TASKS[number].shape)]


def from_file(path: Path) -> tuple[nn.Module, list[Any]]:
    """The model and the inputs of a KernelBench file."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    task = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(task)
    return task.Model(*task.get_init_inputs()), list(task.get_inputs())


def workloads() -> dict[str, Workload]:
    """The blocks to run, by name."""
    if folder := os.environ.get("BENCH_KERNELBENCH"):
        return {p.stem: functools.partial(from_file, p) for p in sorted(Path(folder).glob("*.py"))}
    return {f"block {number}": functools.partial(from_table, number) for number in TASKS}


def load(workload: Workload, dtype: torch.dtype = torch.float32) -> tuple[nn.Module, list[Any]]:
    """The workload on the GPU, with no parameter left at a constant."""
    with torch.device("cuda"):
        module, inputs = workload()
    inputs = [x.cuda() if torch.is_tensor(x) else x for x in inputs]
    inputs = [x.to(dtype) if torch.is_tensor(x) and x.dtype == torch.float32 else x for x in inputs]
    return measure.randomize(module.cuda()).to(dtype), inputs


def forward(
    workload: Workload, dtype: torch.dtype = torch.float32, benchmark: bool = False
) -> Callable[[], Row]:
    """The case of a block in `dtype`, with `cudnn.benchmark` as given for all sides."""
    module, inputs = patiently(lambda: load(workload, dtype))
    is_usual = dtype == torch.float32 and not benchmark
    sides = {"ours": models.fuse(module), "eager": module, "compile": torch.compile(module)}
    sides |= {"untuned": models.fuse(module, tune=False)} if is_usual else {}
    calls: dict[str, Callable[[], Any]] = {
        name: torch.no_grad()(functools.partial(side, *inputs)) for name, side in sides.items()
    }
    tuning = blocks_tuning.Tuning()
    torch.backends.cudnn.benchmark = benchmark
    patiently(lambda: tuning.measure(calls["ours"]))
    if benchmark:
        patiently(lambda: alone(calls["eager"]))
    patiently(calls["compile"])
    patiently(lambda: measure.check_at_full_size(sides["ours"], module, inputs))
    with tuning.imposed():
        checks = {"accurate": patiently(lambda: measure.is_accurate(module, inputs, grad=False))}
    if is_usual:
        checks["strict"] = patiently(lambda: measure.is_strict(module, inputs))
        patiently(lambda: measure.passes(calls["ours"], repeats=1))

    def run() -> Row:
        row = measure.compare(calls) | checks
        if is_usual:
            peaks = [measure.peak_bytes(calls[name]) for name in ("untuned", "eager")]
            row["untuned memory / eager"] = peaks[0] / peaks[1]
            row["passes / copy"] = measure.large_shares(measure.passes(calls["ours"]))
        return row | {"measuring s": tuning.seconds, "choice": str(tuning)}

    return run


def _cold(number: int, tune: bool) -> Callable[[], Row]:
    setup = (
        "import models\nfrom benchmarks.blocks_table import TASKS\n"
        f"task = TASKS[{number}]\nmodule = task.make().cuda()\n"
        "x = torch.randn(task.shape, device='cuda')\n"
        "with torch.no_grad(): module(x[:2])  # Loads cuDNN, as any other side would."
    )
    seconds = first_call(setup, f"models.fuse(module, tune={tune})(x)")
    return lambda: {"first call, measuring s" if tune else "first call s": seconds()}


def cases(**settings: Any) -> dict[str, Case]:
    """Every block's `forward` case."""
    return {n: functools.partial(forward, load, **settings) for n, load in workloads().items()}


CASES = cases()
if "BENCH_KERNELBENCH" not in os.environ:
    CASES |= {f"cold start {n}": functools.partial(_cold, n, False) for n in COLD_TASKS}
    CASES |= {f"cold start {n}, measuring": functools.partial(_cold, n, True) for n in TUNED_TASKS}


def leads(
    rows: dict[str, Row], mean: float = 1, eager: float | None = None, worst: float | None = None
) -> list[Figure]:
    """The figures that every setting has, with their targets."""
    timed = [row for row in rows.values() if "over compile" in row]
    if not timed:
        return []
    over_compile, over_eager = ([r[f"over {peer}"] for r in timed] for peer in ("compile", "eager"))
    seconds, accurate = [row["measuring s"] for row in timed], sum(r["accurate"] for r in timed)
    return [
        Figure("blocks that pass the accuracy rule", accurate, len(timed), ""),
        Figure("over torch.compile, geometric mean", geometric_mean(over_compile), mean),
        Figure("over eager, geometric mean", geometric_mean(over_eager), eager),
        Figure("over torch.compile, worst", min(over_compile), worst),
        Figure("measuring a block's ways, median", median(seconds), None, "s"),
        Figure("measuring a block's ways, worst", max(seconds), None, "s"),
    ]


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Geometric means and worst cases."""
    figures = leads(rows, mean=1.5, eager=2.9, worst=0.97)

    def column(name: str) -> list[Any]:
        return [row[name] for row in rows.values() if name in row]

    if strict := column("strict"):
        untuned = [r["compile ms"] / r["untuned ms"] for r in rows.values() if "strict" in r]
        memory = max(column("untuned memory / eager"))
        figures += [
            Figure("blocks that pass strict=True", sum(strict), len(strict), ""),
            Figure("peak memory over eager's, worst", max(column("memory / eager"))),
            Figure("the same with tune=False", memory, 1, at_most=True),
            Figure("tune=False over torch.compile, geometric mean", geometric_mean(untuned), 1.2),
        ]
    if shares := [100 * share for each in column("passes / copy") for share in each]:
        name = "our passes over 256 MB"
        figures += [
            Figure(f"{name}, geometric mean", geometric_mean(shares), 85, "% of copy"),
            Figure(f"{name}, worst", min(shares), None, "% of copy"),
        ]
    if cold := column("first call s"):
        name = "first call with tune=False, cold cache, worst"
        figures.append(Figure(name, max(cold), 2, "s", at_most=True))
    if cold := column("first call, measuring s"):
        figures.append(Figure("first call that measures, cold cache, worst", max(cold), None, "s"))
    return figures
