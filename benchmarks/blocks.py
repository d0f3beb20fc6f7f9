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
from statistics import geometric_mean
from typing import Any

import torch
from torch import nn

import models

from . import blocks_measure as measure
from .blocks_table import TASKS
from .cold_start import first_call
from .harness import Case, Figure, Row, patiently

# One block of each pattern, with those that need the most kernels.
COLD_TASKS = (1, 3, 6, 11, 36, 38, 65, 79)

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


def load(workload: Workload) -> tuple[nn.Module, list[Any]]:
    """The workload on the GPU, with no parameter left at a constant."""
    with torch.device("cuda"):
        module, inputs = workload()
    inputs = [x.cuda() if torch.is_tensor(x) else x for x in inputs]
    return measure.randomize(module.cuda()), inputs


def _forward(workload: Workload) -> Callable[[], Row]:
    module, inputs = patiently(lambda: load(workload))
    accurate = patiently(lambda: measure.is_accurate(module, inputs, grad=False))
    strict = patiently(lambda: measure.is_strict(module, inputs))
    sides = {"ours": models.fuse(module), "eager": module, "compile": torch.compile(module)}
    calls: dict[str, Callable[[], Any]] = {
        name: torch.no_grad()(functools.partial(side, *inputs)) for name, side in sides.items()
    }
    patiently(lambda: measure.passes(calls["ours"], repeats=1))
    patiently(calls["compile"])
    distance = patiently(lambda: measure.disagreement(calls["ours"], calls["eager"]))
    assert distance < measure.TF32_AGREEMENT, f"at full size we are {distance} from eager"

    def run() -> Row:
        shares = measure.large_shares(measure.passes(calls["ours"]))
        return measure.compare(calls) | {
            "strict": strict,
            "accurate": accurate,
            "passes / copy": shares,
        }

    return run


def _cold(number: int) -> Callable[[], Row]:
    setup = (
        "import models\nfrom benchmarks.blocks_table import TASKS\n"
        f"task = TASKS[{number}]\nmodule = task.make().cuda()\n"
        "x = torch.randn(task.shape, device='cuda')\n"
        "with torch.no_grad(): module(x[:2])  # Loads cuDNN, as any other side would."
    )
    seconds = first_call(setup, "models.fuse(module)(x)")
    return lambda: {"first call s": seconds()}


CASES: dict[str, Case] = {
    name: functools.partial(_forward, workload) for name, workload in workloads().items()
}
if "BENCH_KERNELBENCH" not in os.environ:
    CASES |= {f"cold start {number}": functools.partial(_cold, number) for number in COLD_TASKS}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Geometric means and worst cases."""
    figures = []
    if timed := [row for row in rows.values() if "over compile" in row]:
        over_compile = [row["over compile"] for row in timed]
        figures += [
            Figure("blocks that pass strict=True", sum(r["strict"] for r in timed), len(timed), ""),
            Figure("and the accuracy rule", sum(r["accurate"] for r in timed), len(timed), ""),
            Figure("over torch.compile, geometric mean", geometric_mean(over_compile), 1.2),
            Figure(
                "over eager, geometric mean", geometric_mean(r["over eager"] for r in timed), 2.3
            ),
            Figure("over torch.compile, worst", min(over_compile), 0.9),
            Figure(
                "peak memory over eager's, worst",
                max(r["memory / eager"] for r in timed),
                1,
                at_most=True,
            ),
        ]
    if shares := [100 * share for row in timed for share in row["passes / copy"]]:
        figures += [
            Figure(
                "our passes over 256 MB, geometric mean", geometric_mean(shares), 85, "% of copy"
            ),
            Figure("our passes over 256 MB, worst", min(shares), None, "% of copy"),
        ]
    if cold := [row["first call s"] for row in rows.values() if "first call s" in row]:
        figures.append(Figure("first call, cold cache, worst", max(cold), 2, "s", at_most=True))
    return figures
