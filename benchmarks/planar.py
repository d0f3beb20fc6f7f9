"""The planar stack's module call, beside eager torch, torch.compile, ``--model`` and its roofline.

Small batches have 1024 rows, and large ones 2^27 elements. The bfloat16 cases have no peers.

The roofline of a large forward pass is the longest of three times, as if they overlapped fully:

- reading z and writing y and log_det, at the bandwidth of a copy;
- 2 dim + 2 multiply-adds per row and layer (w.z, the update and the determinant), at the card's
  float32 rate without tensor cores;
- a tanh and a log per row and layer, each as one operation of the special function units.

Both rates are the card's peak, at its highest clock.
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
from examples.plain_planar import PlainPlanarFlow, check_planar, plain_planar
from models.functional import planar_flow

from .cold_start import first_call
from .harness import Case, Figure, Row, microseconds

SMALL = 1024
ELEMENTS = 2**27
CHECKED_ROWS = 1024
MAIN = "dim 32, 8 layers"
SPECIAL_FUNCTION_UNITS = 16  # Per multiprocessor.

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
    if z.dtype == torch.float32:
        check_planar(flow.dim, flow.num_flows, CHECKED_ROWS, "cuda", grad)
    else:
        # Short weights: with long ones, eager bfloat16 is so far off that anything would pass.
        w, u, b = (torch.randn_like(tensor) * flow.dim**-0.5 for tensor in (flow.w, flow.u, flow.b))
        w += w.sign() * flow.dim**-0.5
        bridge.check(planar_flow, plain_planar, z[:CHECKED_ROWS], w, u, b, grad=grad)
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


def _roofline(z: Tensor, layers: int, time: float) -> Row:
    """Compare a forward pass of ``time`` µs with a copy and with the roofline."""
    card, (rows, dim) = torch.cuda.get_device_properties(0), z.shape
    cycles = card.multi_processor_count * card.clock_rate * 1e3  # Per second, of all together.
    lanes = 64 if (card.major, card.minor) <= (8, 0) else 128
    seconds = {
        "bytes": rows * (2 * dim + 1) * z.itemsize / copy_bandwidth(0),
        "multiply-adds": rows * layers * (2 * dim + 2) / (lanes * cycles),
        "special functions": rows * layers * 2 / (SPECIAL_FUNCTION_UNITS * cycles),
    }
    bound = max(seconds, key=seconds.__getitem__)
    return {
        "of copy": 1e6 * seconds["bytes"] / time,
        "of roofline": 1e6 * seconds[bound] / time,
        "bound by": bound,
    }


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
        row["speedup"] = row["compile µs"] / row["ours µs"]
        return row if rows == SMALL else row | _roofline(z, layers, row["ours µs"])

    return measure


@torch.no_grad()
def _bfloat16(dim: int, layers: int) -> Callable[[], Row]:
    flow = models.PlanarFlow(dim, layers).to("cuda", torch.bfloat16)
    z = torch.randn(ELEMENTS // dim, dim, device="cuda", dtype=torch.bfloat16)
    _check(flow, z)

    @torch.no_grad()
    def measure() -> Row:
        row = _times({"ours": flow}, z, rows=len(z))
        return row | _roofline(z, layers, row["ours µs"])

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
    shapes = {
        f"dim {dim}, {layers} layers": (dim, layers)
        for layers in (32, 8)
        for dim in (2, 32, 40, 64, 80, 256, 1024)
        if (dim, layers) != (32, 32)
    }
    for name, (dim, layers) in shapes.items():
        for size, rows in (("small", SMALL), ("large", ELEMENTS // dim)):
            cases[f"{name}, {size}"] = functools.partial(_forward, dim, layers, rows)
    for name, shape in shapes.items():
        cases[f"{name}, large, bfloat16"] = functools.partial(_bfloat16, *shape)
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
            Figure("forward, large, of copy bandwidth", 100 * row["of copy"], 92, "%"),
            Figure("forward, large, against torch.compile", row["speedup"], 2.2),
            Figure(
                "inverse over forward, large", row["inverse µs"] / row["ours µs"], 4, at_most=True
            ),
        ]
    for size, target in (("small", 10), ("large", 7)):
        if row := rows.get(f"{MAIN}, {size}, with backward"):
            name = f"with backward, {size}, against torch.compile"
            figures.append(Figure(name, row["speedup"], target))
    if row := rows.get(f"{MAIN}, small, with backward"):
        ratio = row["ours µs"] / row["one torch op µs"]
        figures.append(Figure("with backward, small, over one torch op", ratio, 2.5, at_most=True))
    forward = [row for row in rows.values() if "inverse µs" in row]
    if leads := [_best_compiled(row) / row["ours µs"] for row in forward]:
        figures.append(Figure("forward, worst shape, against the best mode", min(leads), 1))
    figures += [
        Figure(f"{name}, of the roofline", 100 * rows[name]["of roofline"], 70, "%")
        for name in CASES
        if "of roofline" in rows.get(name, {})
    ]
    if row := rows.get("host"):
        figures += [
            Figure("a launch over torch.add", row["launch µs"] / row["add µs"], 1.3, at_most=True),
            Figure("first call, cold cache", row["first call s"], 2, "s", at_most=True),
        ]
    return figures


def _best_compiled(row: Row) -> float:
    return float(min(row[key] for key in ("compile µs", "reduce-overhead µs") if key in row))
