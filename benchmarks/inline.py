"""`bridge.load_inline`, from an edit to a result and for each call; and `bridge.elementwise`.

Every edit has a number that no cache has seen, and a figure is the median of three. The workbench
section times torch's own `load_inline`.
"""

import functools
import os
import random
import runpy
import statistics
import time
from typing import Any

import torch
from torch import Tensor

import bridge
import models

from .harness import Case, Measure, Row
from .summary import Figure, Rows, values
from .timing import by_clock, warmed

EDITS = 3
CUDA = """
#include <torch/extension.h>

__global__ void add_kernel(const float* a, const float* b, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + SCALE * b[i];
}

torch::Tensor add(torch::Tensor a, torch::Tensor b) {
  TORCH_CHECK(a.is_cuda() && b.is_cuda(), "REMARK");
  auto out = torch::empty_like(a);
  const int n = a.numel();
  add_kernel<<<(n + 255) / 256, 256>>>(
      a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), n);
  return out;
}
"""
SNAKE = (
    "template <class T> __device__ T snake(T x, T a) { T s = sin(a * x); return x + s * s / a; }"
)
LERP = "template <class T> __device__ T mix(T x, T y) { return x + T(0.25) * (y - x); }"

# Seeded by the system, since the disk caches outlive a run.
_fresh = random.SystemRandom()


def one_launch() -> Measure:
    """A function that allocates its result and launches one kernel."""
    a, b = torch.randn(2, 4096, device="cuda").unbind()

    def edit(remark: str) -> tuple[float, Any]:
        scale = round(_fresh.uniform(1, 2), 6)
        began = time.perf_counter()
        add = bridge.load_inline(
            "add",
            f'torch::Tensor add(torch::Tensor, torch::Tensor); const char* about = "{remark}";',
            CUDA.replace("SCALE", f"{scale}f").replace("REMARK", remark),
            functions=["add"],
        ).add
        add(a, b)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        bridge.check(add, lambda a, b: a + scale * b, a, b)
        return seconds, add

    _, add = edit("unchanged")

    def measure() -> Row:
        whole = [edit(str(_fresh.random()))[0] for _ in range(EDITS)]
        kernel = [edit("unchanged")[0] for _ in range(EDITS)]
        calls = by_clock({"call": warmed(lambda: add(a, b)), "add": lambda: torch.add(a, b)})
        edits = {"edit_s": statistics.median(whole), "kernel_edit_s": statistics.median(kernel)}
        return edits | calls

    return measure


def planar_file() -> Measure:
    """The file given as `--model`, unchanged, against `PlanarFlow`."""
    with bridge.patch_load_inline():
        model = runpy.run_path(os.environ["BENCH_MODEL"])["ModelNew"]

    def case(seed: int) -> tuple[Any, Any, Tensor]:
        theirs, flow = model(32, 8).cuda(), models.PlanarFlow(32, 8)
        for w in theirs.w:
            w.mul_(0.2)  # Well conditioned: the plain formula for the determinant cancels.
        flow.load_state_dict(theirs.state_dict())
        # On CPU tensors the flow runs its torch formula, which can be promoted to float64.
        flow.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())
        return lambda z: theirs(z), flow, torch.randn(1024, 32, device="cuda")

    with torch.no_grad():
        bridge.check_median(case)
    return lambda: {"accurate": True}


def elementwise(name: str, dtype: torch.dtype) -> Measure:
    """The share of a copy's bandwidth: with a parameter for each channel, or two large inputs."""
    x = torch.randn(64, 512, 4096, device="cuda", dtype=dtype)
    if name == "snake":
        op, other = bridge.elementwise(SNAKE, name), torch.rand_like(x[0, :, :1]) + 0.5
        bridge.check(op, lambda x, a: x + (a * x).sin() ** 2 / a, x[:2], other, grad=True)
    else:
        op, other = bridge.elementwise(LERP, name), torch.randn_like(x)
        bridge.check(op, lambda x, y: x + 0.25 * (y - x), x[:2], other[:2], grad=True)
    op(x, other)

    def measure() -> Row:
        timing = bridge.bench({name: op}, x, other, bytes_moved=2 * x.nbytes + other.nbytes)[name]
        return {"time_us": timing.median, "bandwidth": timing.bandwidth}

    return measure


CASES = {"one launch": Case(one_launch, seconds=10)} | {
    f"{name}, {dtype}": Case(functools.partial(elementwise, name, getattr(torch, dtype)))
    for name in ("snake", "mix")
    for dtype in ("float32", "bfloat16")
}
if "BENCH_MODEL" in os.environ:
    CASES["--model"] = Case(planar_file)


def summarize(rows: Rows) -> list[Figure]:
    """Each figure beside its target."""
    figures = []
    if row := rows.get("one launch"):
        figures += [
            Figure("From an edit to a result", row["edit_s"], 1.5, "s", True),
            Figure("The same if only a kernel changed", row["kernel_edit_s"], 0.5, "s", True),
            Figure("A warm call that allocates and launches once", 1e3 * row["call ms"], unit="µs"),
            Figure("The same over `torch.add`", row["call ms"] / row["add ms"], 2, at_most=True),
        ]
    return figures + [
        Figure(f"`elementwise`, {name}: of copy bandwidth", 100 * share, 90, "%")
        for name, share in values(rows, "bandwidth").items()
    ]
