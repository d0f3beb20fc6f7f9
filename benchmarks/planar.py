"""The planar stack's module call, beside eager torch, torch.compile, ``--model`` and its roofline.

Small batches have 1024 rows, and large ones 2^27 elements. The peers run
`stack_formulas.planar` on the same weights; the bfloat16 cases have none.

The roofline of a large forward pass is the longest of three times, as if they overlapped fully:

- reading z and writing y and log_det, at the bandwidth of a copy;
- 2 dim + 2 multiply-adds per row and layer (w.z, the update and the determinant), at the card's
  float32 rate without tensor cores;
- a tanh and a log per row and layer, each as one operation of the special function units.

Both rates are the card's peak, at its highest clock.
"""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import bridge
import models
from bridge.workbench.stopwatch import copy_bandwidth
from examples.plain_planar import PlainPlanarFlow, check_planar, plain_planar
from models.functional import planar_flow

from . import stack_formulas
from .cold_start import first_call
from .harness import LARGE_CALL, SMALL_CALL, Call, Case, Compiler, Measure, Row
from .summary import (
    Figure,
    Rows,
    Table,
    among,
    beside,
    column,
    leads,
    mean,
    over,
    ratios,
    us,
    values,
)
from .timing import by_clock, by_events, by_size, warmed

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


def _flow(dim: int, layers: int) -> models.PlanarFlow:
    """With standard-normal weights."""
    flow = models.PlanarFlow(dim, layers)
    flow.load_state_dict(PlainPlanarFlow(dim, layers).state_dict())
    return flow.cuda()


def _formula(flow: models.PlanarFlow, function: Any = stack_formulas.planar) -> Callable[..., Any]:
    w, u, b = flow.w, flow.u, flow.b
    return lambda z: function(z, w, u, b)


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


def _roofline(z: Tensor, layers: int, time: float) -> Row:
    """Compare a forward pass of ``time`` ms with a copy and with the roofline."""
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
        "% of copy": 1e5 * seconds["bytes"] / time,
        "% of roofline": 1e5 * seconds[bound] / time,
        "bound by": bound,
    }


@torch.no_grad()
def _forward(dim: int, layers: int, rows: int) -> Measure:
    flow, z = _flow(dim, layers), torch.randn(rows, dim, device="cuda")
    sides: dict[str, Any] = {"ours": flow, "eager": _formula(flow), "inverse": flow.inverse}
    calls = {name: warmed(partial(side, z)) for name, side in sides.items()}
    _check(flow, z)

    @torch.no_grad()
    def measure() -> Row:
        row = by_size(calls, rows == SMALL)
        return row if rows == SMALL else row | _roofline(z, layers, row["ours ms"])

    return measure


@torch.no_grad()
def _compiled_forward(dim: int, layers: int, rows: int, compiler: Compiler) -> Measure:
    flow, z = _flow(dim, layers), torch.randn(rows, dim, device="cuda")
    call = compiler.warmed(partial(_formula(flow, compiler(stack_formulas.planar)), z))
    return torch.no_grad()(lambda: by_size({"compile": call}, rows == SMALL))


@torch.no_grad()
def _bfloat16(dim: int, layers: int) -> Measure:
    flow = models.PlanarFlow(dim, layers).to("cuda", torch.bfloat16)
    z = torch.randn(ELEMENTS // dim, dim, device="cuda", dtype=torch.bfloat16)
    _check(flow, z)

    @torch.no_grad()
    def measure() -> Row:
        row = by_events({"ours": partial(flow, z)})
        return row | _roofline(z, layers, row["ours ms"])

    return measure


def _step(side: Callable[..., Any], flow: models.PlanarFlow, z: Tensor) -> Call:
    leaves, upstream = [z, *flow.parameters()], (torch.randn_like(z), torch.randn_like(z[:, 0]))
    return lambda: torch.autograd.grad(side(z), leaves, upstream)


def _timed_steps(steps: dict[str, Call], side: str, rows: int) -> Row:
    row = by_size(steps, rows == SMALL)
    if rows == SMALL:
        with torch.autograd.set_multithreading_enabled(False):
            row |= by_clock({f"{side} in one thread": steps[side]})
    return row


def _training(rows: int) -> Measure:
    flow, z = _flow(32, 8), torch.randn(rows, 32, device="cuda", requires_grad=True)
    steps = {"ours": warmed(_step(flow, flow, z)), "eager": warmed(_step(_formula(flow), flow, z))}
    if rows == SMALL:
        # What any step costs: autograd's hand-over to its device thread, and two tiny kernels.
        upstream = torch.randn_like(z)
        steps["one torch op"] = warmed(lambda: torch.autograd.grad(-z, z, upstream))
    _check(flow, z, grad=True)
    return partial(_timed_steps, steps, "ours", rows)


def _compiled_training(rows: int, compiler: Compiler) -> Measure:
    flow, z = _flow(32, 8), torch.randn(rows, 32, device="cuda", requires_grad=True)
    step = compiler.warmed(_step(_formula(flow, compiler(stack_formulas.planar)), flow, z))
    return partial(_timed_steps, {"compile": step}, "compile", rows)


@torch.no_grad()
def _other_model(path: str) -> Measure:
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
            calls = {f"ours {size}": partial(flow, z), f"ModelNew {size}": partial(theirs, z)}
            row |= by_size({name: warmed(call) for name, call in calls.items()}, rows == SMALL)
        return row

    return measure


def _host() -> Measure:
    add = bridge.kernel(ADD, "add")
    a, b, out = torch.randn(3, 1024, device="cuda")
    add(4, 256, (a, b, out, 1024))
    torch.testing.assert_close(out, a + b)
    setup = "import models; flow = models.PlanarFlow(32, 8).cuda()"
    seconds = first_call(f"{setup}; z = torch.randn(1024, 32, device='cuda')", "flow(z)")

    def measure() -> Row:
        calls = {"launch": lambda: add(4, 256, (a, b, out, 1024)), "add": lambda: torch.add(a, b)}
        return by_clock(calls) | {"first call s": seconds()}

    return measure


def _case(ours: Any, peer: Any, seconds: float, *sizes: int) -> Case:
    """The last size is that of the batch."""
    modes = SMALL_CALL if sizes[-1] == SMALL else LARGE_CALL
    return Case(partial(ours, *sizes), partial(peer, *sizes), modes, seconds)


def _cases() -> dict[str, Case]:
    cases = {}
    shapes = {
        f"dim {dim}, {layers} layers": (dim, layers)
        for layers in (8, 32)
        for dim in (2, 32, 40, 64, 80, 256, 1024)
        if (dim, layers) != (32, 32)
    }
    for name, (dim, layers) in shapes.items():
        for size, rows in (("small", SMALL), ("large", ELEMENTS // dim)):
            case = _case(_forward, _compiled_forward, 4 + layers / 2, dim, layers, rows)
            cases[f"{name}, {size}"] = case
    for size, rows in (("small", SMALL), ("large", ELEMENTS // 32)):
        cases[f"{MAIN}, {size}, with backward"] = _case(_training, _compiled_training, 20, rows)
    for name, shape in shapes.items():
        cases[f"{name}, large, bfloat16"] = Case(partial(_bfloat16, *shape))
    if path := os.environ.get("BENCH_MODEL"):
        cases["ModelNew"] = Case(partial(_other_model, path), seconds=60)
    return cases | {"host": Case(_host, seconds=8)}


CASES = _cases()

TABLES = [
    Table("In µs", f"^{MAIN}(?!.*bfloat16)", beside(us)),
    Table(
        "Forward, in µs",
        "large(, bfloat16)?$",
        {
            "Ours": us("ours"),
            "Of the roofline": column("% of roofline", "%"),
            "Which is set by": column("bound by"),
            "Lead over compile": over("compile"),
        },
    ),
]


def summarize(rows: Rows) -> list[Figure]:
    """Give each figure whose cases were run."""
    figures = []
    targets = {"small": 3.5, "large": 2.2, "small, with backward": 1, "large, with backward": 7}
    for size, target in targets.items():
        lead = leads(among(rows, f"^{MAIN}, {size}$"), "compile")
        figures += mean(f"{MAIN.capitalize()}, {size}: lead over compile", lead, target)
    large = among(rows, f"^{MAIN}, large$")
    inverse, floor = ratios(large, "inverse ms", "ours ms"), "one torch op ms"
    shapes, launch = leads(among(rows, "(small|large)$"), "compile"), ("launch ms", "add ms")
    step, first = ratios(rows, "ours ms", floor), values(rows, "first call s")
    return [
        *figures,
        *mean(
            "The large forward pass, of copy bandwidth", values(large, "% of copy"), 92, unit="%"
        ),
        *mean("Its inverse over it", inverse, 4, at_most=True),
        *mean("The small step with backward, over one torch op's", step, 2.5, at_most=True),
        *mean("Forward: lead over compile", shapes, worst=1),
        *mean("Large, all shapes: of the roofline", values(rows, "% of roofline"), None, 70, "%"),
        *mean("Small: lead over `--model`", leads(rows, "ModelNew", "small"), 40),
        *mean("Large: lead over `--model`", leads(rows, "ModelNew", "large")),
        *mean("A launch over `torch.add`", ratios(rows, *launch), 1.3, at_most=True),
        *mean("First call, empty caches", first, 2, unit="s", at_most=True),
    ]
