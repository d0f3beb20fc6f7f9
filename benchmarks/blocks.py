"""The forward pass of conv blocks: fused, in eager torch and under torch.compile.

The blocks are the 47 of `blocks_table`, or with ``--kernelbench DIR`` the files of that folder,
each with a ``Model``, ``get_inputs`` and ``get_init_inputs``. They run in float32 and in training
mode, under ``no_grad`` and with torch's default flags.
"""

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import models

from . import blocks_measure as measure
from . import blocks_tuning
from .blocks_table import TASKS
from .cold_start import first_call
from .harness import LARGE_CALL, SMALL_CALL, Call, Case, Compiler, Measure, Row, alone, patiently
from .summary import Figure, Rows, leads, mean, passing, ratios, values
from .timing import by_events

# One block of each pattern, with those that need the most kernels.
COLD_TASKS = (1, 3, 6, 11, 36, 38, 65, 79)
# Those with the fewest and the most ways, the largest tensors, and the slowest usual way.
TUNED_TASKS = (1, 6, 65, 78)
_MEMORY = "memory over eager's, without graphs' pools"
# To copy this many elements into a CUDA graph takes longer than a block's few launches do.
LARGE_INPUT = 2**24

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


def modes(name: str) -> tuple[str, ...]:
    """Those that can help torch.compile. A file's size is not known before it is loaded."""
    large = {f"block {n}" for n, task in TASKS.items() if math.prod(task.shape) >= LARGE_INPUT}
    return LARGE_CALL if name in large else SMALL_CALL


def inference(side: Callable[..., Any], inputs: Sequence[Any]) -> Call:
    """The call under `no_grad`."""
    return torch.no_grad()(lambda: side(*inputs))


def with_gradients(inputs: Sequence[Any]) -> list[Any]:
    """The same memory, as leaves of autograd."""
    return [
        x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for x in inputs
    ]


def forward(
    workload: Workload, dtype: torch.dtype = torch.float32, benchmark: bool = False
) -> Measure:
    """Our side of a block in `dtype`, with `cudnn.benchmark` as given for all sides."""
    module, inputs = patiently(lambda: load(workload, dtype))
    is_usual = dtype == torch.float32 and not benchmark
    fused, tuning = models.fuse(module), blocks_tuning.Tuning()
    calls = {"ours": inference(fused, inputs), "eager": inference(module, inputs)}
    torch.backends.cudnn.benchmark = benchmark
    patiently(lambda: tuning.measure(calls["ours"]))
    if benchmark:
        patiently(lambda: alone(calls["eager"]))
    patiently(lambda: measure.check_at_full_size(fused, module, inputs))
    with tuning.imposed():
        checks = {"accurate": patiently(lambda: measure.is_accurate(module, inputs, grad=False))}
    if is_usual:
        checks["strict"] = patiently(lambda: measure.is_strict(module, inputs))
        calls["untuned"] = inference(models.fuse(module, tune=False), inputs)
        patiently(calls["untuned"])

    def run() -> Row:
        row = measure.compare(calls) | checks
        if is_usual:
            peaks = [measure.peak_bytes(calls[name]) for name in ("untuned", "eager")]
            row["untuned memory / eager"] = peaks[0] / peaks[1]
        return row | {"measuring s": tuning.seconds, "choice": str(tuning)}

    return run


def compiled_forward(
    workload: Workload,
    compiler: Compiler,
    dtype: torch.dtype = torch.float32,
    benchmark: bool = False,
) -> Measure:
    """The same block under torch.compile."""
    module, inputs = patiently(lambda: load(workload, dtype))
    torch.backends.cudnn.benchmark = benchmark
    if benchmark:
        patiently(lambda: alone(inference(module, inputs)))
    call = compiler.warmed(inference(compiler(module), inputs))
    return lambda: by_events({"compile": call})


def _cold(number: int, tune: bool) -> Measure:
    setup = (
        "import models\nfrom benchmarks.blocks_table import TASKS\n"
        f"task = TASKS[{number}]\nmodule = task.make().cuda()\n"
        "x = torch.randn(task.shape, device='cuda')\n"
        "with torch.no_grad(): module(x[:2])  # Loads cuDNN, as any other side would."
    )
    seconds = first_call(setup, f"models.fuse(module, tune={tune})(x)")
    return lambda: {"first call, measuring s" if tune else "first call s": seconds()}


def cases(**settings: Any) -> dict[str, Case]:
    """Every block's forward pass."""
    return {
        name: Case(
            functools.partial(forward, workload, **settings),
            functools.partial(compiled_forward, workload, **settings),
            modes(name),
            seconds=6,
        )
        for name, workload in workloads().items()
    }


CASES = cases()
if "BENCH_KERNELBENCH" not in os.environ:
    CASES |= {f"cold start {n}": Case(functools.partial(_cold, n, False)) for n in COLD_TASKS}
    CASES |= {
        f"cold start {n}, measuring": Case(functools.partial(_cold, n, True)) for n in TUNED_TASKS
    }


def usual_figures(rows: Rows, target: float, worst: float | None = None) -> list[Figure]:
    """Those that every setting has, with the targets of the lead over torch.compile."""
    seconds = {name: time for name, time in values(rows, "measuring s").items() if time}
    return [
        *mean("Lead over compile", leads(rows, "compile"), target, worst),
        *mean("Lead over eager", leads(rows, "eager")),
        *mean(f"Peak {_MEMORY}", values(rows, "memory / eager"), at_most=True),
        *mean("Timing a block's poses", seconds, unit="s", at_most=True),
        *passing("Blocks that pass the accuracy rule", rows, "accurate"),
    ]


def summarize(rows: Rows) -> list[Figure]:
    """Geometric means and worst cases."""
    untuned, memory = ratios(rows, "compile ms", "untuned ms"), "untuned memory / eager"
    cold, measuring = values(rows, "first call s"), values(rows, "first call, measuring s")
    return [
        *usual_figures(rows, 1.9, 0.97),
        *passing("Blocks that pass `strict=True`", rows, "strict"),
        *mean("`tune=False`: lead over compile", untuned, 1.2),
        *mean(f"`tune=False`: peak {_MEMORY}", values(rows, memory), worst=1, at_most=True),
        *mean("`tune=False`: first call, empty caches", cold, worst=2, unit="s", at_most=True),
        *mean("First call that measures, empty caches", measuring, unit="s", at_most=True),
    ]
