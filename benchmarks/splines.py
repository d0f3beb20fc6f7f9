"""The spline and a whole training step of a spline flow, beside zuko."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import zuko
from torch import Tensor, nn

import bridge
import models
from bridge.workbench.stopwatch import copy_bandwidth
from models.functional import packed_rq_spline, rq_spline

from .harness import Case, Figure, Row, microseconds

FEATURES, BINS, BOUND = 10, 8, 5.0
GROUPS = (BINS, BINS, BINS - 1)
SMALL, LARGE = 4096, 2**20
LAYERS, HIDDEN = 30, (256, 256)
# Compiling all 30 layers as one graph takes many minutes, so one graph of this many serves each
# stretch of the flow. The peer pays for entering each; inside a CUDA graph that costs nothing.
LAYERS_PER_GRAPH = 1
RIVALS = ("ours", "compiled")


def our_spline(x: Tensor, *groups: Tensor) -> tuple[Tensor, Tensor]:
    function: Any = packed_rq_spline if len(groups) == 1 else rq_spline
    return function(x, *groups, BOUND, convention="zuko")


def our_sliced_spline(x: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    return our_spline(x, packed[..., :BINS], packed[..., BINS : 2 * BINS], packed[..., 2 * BINS :])


def zuko_spline(x: Tensor, *groups: Tensor) -> tuple[Tensor, Tensor]:
    parts = groups[0].split(GROUPS, -1) if len(groups) == 1 else groups
    transform = zuko.transforms.MonotonicRQSTransform(*parts, bound=BOUND)
    return transform.call_and_ladj(x)


def spline_case(rows: int, packed: bool, mode: str = "default") -> Callable[[], Row]:
    """One spline, with its parameters as three tensors or packed as a conditioner gives them."""
    shapes = [(sum(GROUPS),)] if packed else [(size,) for size in GROUPS]
    inputs = [torch.randn(rows, FEATURES, *shape, device="cuda") for shape in [(), *shapes]]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    upstream = [torch.randn_like(inputs[0]) for _ in range(2)]
    sides: dict[str, Any] = {"ours": our_spline}
    sides["compiled"] = torch.compile(zuko_spline, dynamic=False, mode=mode)
    if packed:
        sides["sliced"] = our_sliced_spline
    if rows == SMALL:
        sides["eager"] = zuko_spline

    def train(side: Any) -> Any:
        return torch.autograd.grad(side(*inputs), inputs, upstream)

    def floor() -> Any:
        return torch.autograd.grad(2 * inputs[0], inputs[0], upstream[0])

    for side in sides.values():
        for _ in range(3):
            train(side)
            with torch.no_grad():
                side(*inputs)

    def case(seed: int) -> list[Any]:
        return [our_spline, zuko_spline, *[torch.randn_like(tensor[:SMALL]) for tensor in inputs]]

    # The log-det's gradient jumps at a knot, and now and then rounding carries a value across one.
    bridge.check_median(case, seeds=5, grad=True)
    with torch.no_grad():
        last = [tensor[-SMALL:] for tensor in inputs]
        exact = zuko_spline(*[tensor.double() for tensor in last])
        ours = tuple(result[-SMALL:] for result in our_spline(*inputs))
        bridge.check_tensors(ours, exact, zuko_spline(*last))

    def measure() -> Row:
        time = partial(microseconds, small=rows == SMALL)
        with torch.no_grad():
            forward = time(sides, *inputs)
        both = time({name: partial(train, side) for name, side in sides.items()})
        row: Row = {f"{name} forward us": forward[name] for name in sides}
        row |= {f"{name} with backward us": both[name] for name in sides}
        if rows == SMALL:
            # Waking autograd's thread can cost more than the whole of our call, on every side.
            row["autograd of 2 x us"] = time({"floor": floor})["floor"]
            with torch.autograd.set_multithreading_enabled(False):
                alone = time({name: partial(train, sides[name]) for name in RIVALS})
            row |= {f"{name} with backward in one thread us": alone[name] for name in RIVALS}
        # Forward moves this much, and any implementation returns as much with the gradients.
        needed = sum(tensor.nbytes for tensor in (*inputs, *upstream))
        row["forward bandwidth"] = 1e6 * needed / forward["ours"] / copy_bandwidth(0)
        row["extra memory MB"] = (peak_bytes(partial(train, our_spline)) - needed) / 1e6
        return row

    return measure


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that ``call`` asks for, before the allocator rounds it up."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


class ZukoLayers(nn.Module):
    """zuko's coupling layers, with the indices of their masks worked out beforehand.

    zuko calls ``nonzero`` on the mask in every pass, which waits for the GPU, breaks a compiled
    graph and cannot be captured. This is the same arithmetic without that handicap.
    """

    kept: Tensor
    mapped: Tensor

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        masks = torch.stack([layer.mask for layer in layers])
        self.register_buffer("kept", masks.nonzero()[:, 1].reshape(len(layers), -1))
        self.register_buffer("mapped", (~masks).nonzero()[:, 1].reshape(len(layers), -1))

    def forward(self, x: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        for index, layer in enumerate(self.layers):
            kept, mapped = self.kept[index], self.mapped[index]
            y, log_det = layer.meta(None, x[:, kept]).call_and_ladj(x[:, mapped])
            x, total = x.index_copy(1, mapped, y), total + log_det
        return x, total


def twin_flows() -> tuple[models.Flow, Any]:
    """Our flow and zuko's, with the same architecture and weights."""
    ours = models.SplineFlow(FEATURES, layers=LAYERS, bins=BINS, hidden=HIDDEN, permute=False)
    theirs = zuko.flows.NICE(
        FEATURES,
        transforms=LAYERS,
        univariate=zuko.transforms.MonotonicRQSTransform,
        shapes=[(size,) for size in GROUPS],
        hidden_features=HIDDEN,
    )
    with torch.no_grad():
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.copy_(other)
    return ours.cuda(), theirs.cuda()


def compiled_log_prob(flow: Any) -> Callable[[Tensor], Tensor]:
    layers = list(flow.transform.transforms)
    starts = range(0, len(layers), LAYERS_PER_GRAPH)
    stretches = [ZukoLayers(layers[start : start + LAYERS_PER_GRAPH]) for start in starts]
    compiled = torch.compile(ZukoLayers.forward, fullgraph=True, dynamic=False)
    base = torch.distributions.Normal(flow.base.loc, flow.base.scale, validate_args=False)

    def log_prob(x: Tensor) -> Tensor:
        # With gradients asked of both, the first stretch needs no graph of its own.
        x, total = x.detach().requires_grad_(), x.new_zeros(len(x)).requires_grad_()
        for stretch in stretches:
            x, total = compiled(stretch, x, total)
        return base.log_prob(x).sum(-1) + total

    return log_prob


def training_step(
    log_prob: Callable[[Tensor], Tensor], parameters: Iterable[Tensor], x: Tensor
) -> Callable[[], None]:
    # A tiny rate keeps both sides at the weights that were checked.
    optimizer = torch.optim.Adam(parameters, lr=1e-7, fused=True, capturable=True)

    def step() -> None:
        optimizer.zero_grad()
        (-log_prob(x).mean()).backward()
        optimizer.step()

    return step


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Record ``step`` in a CUDA graph, and return the function that replays it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def step_case() -> Callable[[], Row]:
    """Loss, gradients and Adam's update for a flow of 30 coupling layers."""
    ours, theirs = twin_flows()
    x = torch.randn(SMALL, FEATURES, device="cuda")
    compiled = compiled_log_prob(theirs)
    with torch.no_grad():
        eager, found = theirs().log_prob(x), ours.log_prob(x)
        exact = theirs.double()().log_prob(x.double())
    theirs.float()
    bridge.check_tensors(found, exact, eager)
    if not (compiled(x) - exact).abs().median() < 1e-3:
        raise AssertionError("the compiled peer does not compute zuko's density")
    steps = {
        "ours": training_step(ours.log_prob, ours.parameters(), x),
        "eager": training_step(lambda x: theirs().log_prob(x), theirs.parameters(), x),
        "compiled": training_step(compiled, theirs.parameters(), x),
    }
    for step in steps.values():
        step()
    replays = {f"{name} graphed": captured(steps[name]) for name in ("ours", "compiled")}

    def measure() -> Row:
        timings = bridge.bench(steps | replays, warmup=2, seconds=0.1)
        return {f"{name} us": timings[name].median for name in steps | replays}

    return measure


CASES: dict[str, Case] = {
    f"{layout} {rows}": partial(spline_case, rows, layout == "packed")
    for layout in ("separate", "packed")
    for rows in (SMALL, LARGE)
} | {
    f"separate {SMALL}, reduce-overhead": partial(spline_case, SMALL, False, "reduce-overhead"),
    "training step": step_case,
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    figures = []
    for name, row in rows.items():
        if "error" in row:
            continue
        figures += _step_figures(row) if name == "training step" else _spline_figures(name, row)
    return figures


def _spline_figures(name: str, row: Row) -> list[Figure]:
    jobs = ("forward", "with backward", "with backward in one thread")
    targets = (1.0, 1.0, None) if name.endswith("reduce-overhead") else (6.0, 4.0, None)
    figures = [
        Figure(
            f"Spline, {name}{note}, {job}, over compiled zuko",
            row[f"compiled {job} us"] / row[f"{side} {job} us"],
            target,
        )
        for side, note in (("ours", ""), ("sliced", ", cut into slices in the call"))
        for job, target in zip(jobs, targets, strict=True)
        if f"{side} {job} us" in row
    ]
    if name.endswith(str(LARGE)):
        share, extra = 100 * row["forward bandwidth"], row["extra memory MB"]
        figures += [
            Figure(f"Spline, {name}, forward, share of copy bandwidth", share, 80, "%"),
            Figure(f"Spline, {name}, memory beyond outputs and gradients", extra, 0, "MB", True),
        ]
    return figures


def _step_figures(row: Row) -> list[Figure]:
    title = "Spline flow training step over"
    graphed = row["compiled graphed us"] / row["ours graphed us"]
    return [
        Figure(f"{title} zuko in eager", row["eager us"] / row["ours us"], 4),
        Figure(f"{title} compiled zuko", row["compiled us"] / row["ours us"], 1),
        Figure(f"{title} compiled zuko, both in CUDA graphs", graphed, 1),
    ]
