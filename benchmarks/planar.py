"""The planar stack's module call in float32, beside eager torch, torch.compile and ``--model``.

Small batches have 1024 rows, and large ones 2^27 elements.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bridge
import models
from bridge.workbench.stopwatch import copy_bandwidth
from examples.plain_planar import PlainPlanarFlow, check_planar

from .cold_start import first_call
from .harness import Case, Figure, Row, microseconds

SMALL = 1024
ELEMENTS = 2**27
CHECKED_ROWS = 1024
MAIN = "dim 32, 8 layers"

ADD = """
extern "C" __global__ void add(const float* a, const float* b, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}
"""


def _flows(dim: int, layers: int) -> tuple[models.PlanarFlow, PlainPlanarFlow]:
    plain, ours = PlainPlanarFlow(dim, layers).cuda(), models.PlanarFlow(dim, layers).cuda()
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def _check(flow: models.PlanarFlow, z: Tensor, grad: bool = False) -> None:
    """Apply the accuracy rule to this shape, and see that the whole batch's end comes out alike."""
    check_planar(flow.dim, flow.num_flows, CHECKED_ROWS, "cuda", grad)
    with torch.no_grad():
        for whole, end in zip(flow(z), flow(z[-CHECKED_ROWS:]), strict=True):
            torch.testing.assert_close(whole[-CHECKED_ROWS:], end, rtol=0, atol=0)


def _peers(plain: nn.Module, rows: int) -> dict[str, Any]:
    peers = {"eager": plain, "compile": torch.compile(plain, dynamic=False)}
    if rows == SMALL:
        peers["reduce-overhead"] = torch.compile(plain, dynamic=False, mode="reduce-overhead")
    return peers


def _times(sides: dict[str, Any], *inputs: Tensor, rows: int = SMALL) -> Row:
    times = microseconds(sides, *inputs, small=rows == SMALL)
    return {f"{name} µs": time for name, time in times.items()}


@torch.no_grad()
def _forward(dim: int, layers: int, rows: int) -> Callable[[], Row]:
    (flow, plain), z = _flows(dim, layers), torch.randn(rows, dim, device="cuda")
    candidates = {"ours": flow, **_peers(plain, rows)}
    for candidate in [*candidates.values()] * 3:  # CUDA graphs replay from the third call.
        candidate(z)
    flow.inverse(z)
    _check(flow, z)

    @torch.no_grad()
    def measure() -> Row:
        row = _times({**candidates, "inverse": flow.inverse}, z, rows=rows)
        moved = z.nbytes + sum(result.nbytes for result in flow(z))
        share = 1e6 * moved / row["ours µs"] / copy_bandwidth(0)
        return row | {"speedup": row["compile µs"] / row["ours µs"], "of copy": share}

    return measure


def _training(rows: int) -> Callable[[], Row]:
    flow, plain = _flows(32, 8)
    z = torch.randn(rows, 32, device="cuda", requires_grad=True)
    upstream = torch.randn_like(z), torch.randn(rows, device="cuda")

    def step(module: nn.Module) -> Callable[[], Any]:
        leaves = [z, *module.parameters()]
        return lambda: torch.autograd.grad(module(z), leaves, upstream)

    steps = {name: step(module) for name, module in {"ours": flow, **_peers(plain, rows)}.items()}
    if rows == SMALL:
        # What any step costs: autograd's hand-over to its device thread, and two tiny kernels.
        steps["one torch op"] = lambda: torch.autograd.grad(-z, z, upstream[0])
    for run in [*steps.values()] * 3:
        run()
    _check(flow, z, grad=True)

    def measure() -> Row:
        row = _times(steps, rows=rows)
        row["speedup"] = row["compile µs"] / row["ours µs"]
        if rows == SMALL:
            with torch.autograd.set_multithreading_enabled(False):
                rivals = {f"{name}, one thread": steps[name] for name in ("ours", "compile")}
                row |= _times(rivals)
        return row

    return measure


@torch.no_grad()
def _other_model(path: str) -> Callable[[], Row]:
    spec = importlib.util.spec_from_file_location("other_model", path)
    if spec is None or spec.loader is None:
        raise ValueError(f"--model needs a Python file, got {path}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    theirs, flow = module.ModelNew(32, 8).cuda(), models.PlanarFlow(32, 8).cuda()
    # Short weights, so that one seed suffices to show that both compute the same function.
    for parameter in theirs.parameters():
        parameter.normal_(std=32**-0.5)
    flow.load_state_dict(theirs.state_dict())

    @torch.no_grad()
    def measure() -> Row:
        row: Row = {}
        for size, rows in (("small", SMALL), ("large", ELEMENTS // 32)):
            z = torch.randn(rows, 32, device="cuda")
            bridge.check(theirs, flow, z[-CHECKED_ROWS:])
            row |= _times({f"ours, {size}": flow, f"ModelNew, {size}": theirs}, z, rows=rows)
        return row

    return measure


def _host() -> Callable[[], Row]:
    add = bridge.kernel(ADD, "add")
    a, b, out = torch.randn(3, 1024, device="cuda")
    add(4, 256, (a, b, out, 1024))
    torch.testing.assert_close(out, a + b)
    setup = "import models; flow = models.PlanarFlow(32, 8).cuda()"
    seconds = first_call(f"{setup}; z = torch.randn(1024, 32, device='cuda')", "flow(z)")

    def measure() -> Row:
        calls = {"launch": lambda: add(4, 256, (a, b, out, 1024)), "add": lambda: torch.add(a, b)}
        return {**_times(calls), "first call s": seconds()}

    return measure


def _cases() -> dict[str, Case]:
    """Those that take longest to compile come first."""
    cases: dict[str, Case] = {}
    if path := os.environ.get("BENCH_MODEL"):
        cases["ModelNew"] = functools.partial(_other_model, path)
    for size, rows in (("small", SMALL), ("large", ELEMENTS // 32)):
        cases[f"{MAIN}, {size}, with backward"] = functools.partial(_training, rows)
    for layers in (32, 8):
        for dim in (2, 32, 40, 64, 80, 256, 1024):
            for size, rows in (("small", SMALL), ("large", ELEMENTS // dim)):
                name = f"dim {dim}, {layers} layers, {size}"
                if (dim, layers) != (32, 32):
                    cases[name] = functools.partial(_forward, dim, layers, rows)
    return cases | {"host": _host}


CASES = _cases()


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Give each figure whose cases were run."""
    figures = []
    if row := rows.get("ModelNew"):
        lead = row["ModelNew, small µs"] / row["ours, small µs"]
        figures.append(Figure("forward, small, against ModelNew", lead, 40))
    if row := rows.get(f"{MAIN}, small"):
        lead = _best_compiled(row) / row["ours µs"]
        figures.append(Figure("forward, small, against torch.compile's best mode", lead, 3.5))
    if row := rows.get(f"{MAIN}, large"):
        figures += [
            Figure("forward, large, of copy bandwidth", 100 * row["of copy"], 85, "%"),
            Figure("forward, large, against torch.compile", row["speedup"], 2.2),
            Figure(
                "inverse over forward, large", row["inverse µs"] / row["ours µs"], 4, at_most=True
            ),
        ]
    for size, target in (("small", 10), ("large", 5)):
        if row := rows.get(f"{MAIN}, {size}, with backward"):
            name = f"with backward, {size}, against torch.compile"
            figures.append(Figure(name, row["speedup"], target))
    if leads := [_best_compiled(row) / row["ours µs"] for row in rows.values() if "of copy" in row]:
        figures.append(Figure("forward, worst shape, against the best mode", min(leads), 1))
    if row := rows.get("host"):
        figures += [
            Figure("a launch over torch.add", row["launch µs"] / row["add µs"], 1.3, at_most=True),
            Figure("first call, cold cache", row["first call s"], 2, "s", at_most=True),
        ]
    return figures


def _best_compiled(row: Row) -> float:
    return float(min(row[key] for key in ("compile µs", "reduce-overhead µs") if key in row))
