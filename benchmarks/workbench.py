"""From an edit to a checked result, and the cost of a launch, beside the other ways to write one.

Every tool compiles `out = a + scale * b` with a `scale` that no cache has seen, runs it and
passes the same `bridge.check`. A figure is the median of three edits, but for
`load_inline`, which is too slow to build twice.
"""

import contextlib
import importlib.util
import io
import random
import re
import statistics
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import bridge
import models

from .harness import Case, Measure, Row, running_clock
from .summary import Figure, Rows, values

# Takes a, b and out.
Launcher = Callable[[Tensor, Tensor, Tensor], object]

OWN_WORKERS = True  # IPython's shell and torch's extension stay in the process.
COUNT = 4096
BLOCK = 256
GRID = COUNT // BLOCK
EDITS = 3

CUDA = """
__global__ void add(const float* a, const float* b, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + SCALE * b[i];
}
"""

LOAD_INLINE_HOST = f"""
#include <c10/cuda/CUDAStream.h>
void launch(torch::Tensor a, torch::Tensor b, torch::Tensor out) {{
  add<<<{GRID}, {BLOCK}, 0, c10::cuda::getCurrentCUDAStream()>>>(
      a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), a.numel());
}}
"""

TRITON = """
import triton
import triton.language as tl

@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, i < n) + SCALE * tl.load(b + i, i < n), i < n)
"""

# Seeded by the system, since the disk caches outlive a run.
_fresh = random.SystemRandom()


def cuda_cell() -> Measure:
    """Our `%%cuda`, through an IPython shell."""

    def measure() -> Row:
        with _shell() as shell:

            def build(scale: float) -> Launcher:
                _run(shell, "%%cuda\n" + CUDA.replace("SCALE", f"{scale}f"))
                add = shell.user_ns["add"]
                return lambda a, b, out: add(GRID, BLOCK, (a, b, out, COUNT))

            return _edits_and_launch(build)

    return measure


def planar_cell() -> Measure:
    """An edit of the shipped planar kernel, under a `PlanarFlow` that already exists."""
    flow, z = models.PlanarFlow(32, 8).cuda(), torch.randn(1024, 32, device="cuda")
    with torch.no_grad(), bridge.trace() as launches:
        flow.w.mul_(0.2)  # Well conditioned, so that one seed is a fair check.
        flow(z)
    opening = re.compile(rf"\b{launches[-1].name.partition('<')[0]}\([^{{;]*\{{")
    reference = models.PlanarFlow(32, 8)
    reference.load_state_dict(flow.state_dict())
    # On CPU tensors the flow runs its torch formula.
    reference.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())
    bridge.check(flow, reference, z)

    def measure() -> Row:
        seconds = []
        with _shell() as shell:
            shell.push({"flow": flow, "z": z})
            _run(shell, "%cuda_edit flow(z)")
            for _ in range(EDITS):
                # Harmless, but it changes the machine code, so no compiler cache has it.
                statement = f" if (gridDim.y == {_fresh.randrange(2, 65535)}) return;"
                cell, found = opening.subn(rf"\g<0>{statement}", shell.rl_next_input)
                assert found, "the planar kernel was not found in its source"
                began = time.perf_counter()
                _run(shell, cell)
                bridge.check(flow, reference, z)
                seconds.append(time.perf_counter() - began)
            _run(shell, "%cuda_revert")
        return {"edit_s": statistics.median(seconds)}

    return measure


def compile_kernel() -> Measure:
    """torch's own NVRTC wrapper, which checks no arguments."""

    def build(scale: float) -> Launcher:
        add = torch.cuda._compile_kernel(CUDA.replace("SCALE", f"{scale}f"), "add")
        return lambda a, b, out: add((GRID, 1, 1), (BLOCK, 1, 1), [a, b, out, COUNT])

    return _warmed(build)


def triton() -> Measure:
    """Triton, which reads a kernel's source from its file."""
    folder = tempfile.TemporaryDirectory()

    def build(scale: float) -> Launcher:
        path = Path(folder.name, f"add_{_fresh.getrandbits(32)}.py")
        path.write_text(TRITON.replace("SCALE", str(scale)))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return lambda a, b, out: module.add[(GRID,)](a, b, out, COUNT, BLOCK)

    return _warmed(build)


def load_inline() -> Measure:
    """A torch extension. Its one build is timed here, so that other cases can run meanwhile."""
    from torch.utils import cpp_extension

    def build(scale: float) -> Launcher:
        with tempfile.TemporaryDirectory() as folder:
            extension: Any = cpp_extension.load_inline(
                "add",
                cpp_sources="void launch(torch::Tensor a, torch::Tensor b, torch::Tensor out);",
                cuda_sources=CUDA.replace("SCALE", f"{scale}f") + LOAD_INLINE_HOST,
                functions=["launch"],
                build_directory=folder,
            )
        launcher: Launcher = extension.launch
        return launcher

    seconds, launcher = _edit(build)
    return lambda: {"edit_s": seconds, **_launch_cost(launcher)}


CASES = {
    "%%cuda": Case(cuda_cell),
    "planar": Case(planar_cell),
    "_compile_kernel": Case(compile_kernel),
    "triton": Case(triton),
    "load_inline": Case(load_inline, seconds=60),
}
TITLES = {
    "%%cuda": "`%%cuda`",
    "planar": "`%%cuda`, on the planar kernel",
    "_compile_kernel": "`torch.cuda._compile_kernel`",
    "triton": "Triton",
    "load_inline": "torch's `load_inline`",
}


def summarize(rows: Rows) -> list[Figure]:
    """Seconds from an edit to a checked result, and microseconds per launch, for each tool."""
    targets = {"%%cuda": 0.3, "planar": 1.5}
    edits = [
        Figure(f"From an edit to a checked result: {TITLES[name]}", s, targets.get(name), "s", True)
        for name, s in values(rows, "edit_s").items()
    ]
    launches = [
        Figure(f"A launch with three tensors: {TITLES[name]}", time, unit="µs")
        for name, time in values(rows, "launch_us").items()
    ]
    if adds := values(rows, "torch_add_us").values():
        launches.append(Figure("`torch.add`", statistics.median(adds), unit="µs"))
    return edits + launches


def _warmed(build: Callable[[float], Launcher]) -> Measure:
    _edit(build)
    return lambda: _edits_and_launch(build)


def _edits_and_launch(build: Callable[[float], Launcher]) -> Row:
    edits = [_edit(build) for _ in range(EDITS)]
    median = statistics.median(seconds for seconds, _ in edits)
    return {"edit_s": median, **_launch_cost(edits[-1][1])}


def _edit(build: Callable[[float], Launcher]) -> tuple[float, Launcher]:
    """Time one turn of the loop: compile, run and check."""
    scale = round(_fresh.uniform(1, 2), 6)
    a, b = torch.randn(2, COUNT, device="cuda")

    def candidate(a: Tensor, b: Tensor) -> Tensor:
        out = torch.empty_like(a)
        launcher(a, b, out)
        return out

    began = running_clock()
    launcher = build(scale)
    bridge.check(candidate, lambda a, b: a + scale * b, a, b)
    return running_clock() - began, launcher


def _launch_cost(launcher: Launcher) -> Row:
    """Wall clock per launch, beside `torch.add` in the same process."""
    tensors = torch.randn(3, COUNT, device="cuda").unbind()
    candidates = {"launch": launcher, "add": lambda a, b, _: torch.add(a, b)}
    timings = bridge.bench(candidates, *tensors, bytes_moved=0, seconds=0.1)
    return {"launch_us": timings["launch"].wall, "torch_add_us": timings["add"].wall}


@contextlib.contextmanager
def _shell() -> Iterator[Any]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(
        config=Config({"HistoryManager": {"enabled": False}}),
        user_module=types.ModuleType("workbench_session"),
    )
    _run(shell, "%load_ext bridge")
    try:
        yield shell
    finally:
        _run(shell, "%unload_ext bridge")


def _run(shell: Any, cell: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell(cell).raise_error()
