"""Forward and backward through fused modules, beside eager torch and torch.compile.

The conv blocks run in float32 and give the gradients of their input and of every parameter. The
networks take a whole SGD step under bfloat16 autocast, with all sides in the same layout.
"""

import functools
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch import config

import bridge
import models

from . import blocks
from . import blocks_measure as measure
from .blocks_tuning import Tuning
from .cold_start import first_call
from .harness import Case, Figure, Row, patiently
from .networks import UNet, resnet

NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-50": (resnet, (256, 3, 224, 224)),
    "U-Net": (UNet, (16, 3, 256, 256)),
}
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}


# Else a worker would hold its activations for as long as the backward pass compiles.
_compile_backward_at_once = config.patch(force_non_lazy_backward_lowering=True)


@_compile_backward_at_once
def _block(workload: blocks.Workload) -> Callable[[], Row]:
    module, inputs = patiently(lambda: blocks.load(workload))
    accurate = patiently(lambda: measure.is_accurate(module, inputs, grad=True))
    leaves = [x.requires_grad_() for x in inputs if torch.is_tensor(x) and x.is_floating_point()]
    leaves += module.parameters()
    upstream: list[Tensor] = []

    def step(side: Callable[..., Tensor]) -> Any:
        output = side(*inputs)
        upstream[:] = upstream or [torch.randn_like(output)]
        return torch.autograd.grad(output, leaves, upstream, allow_unused=True)

    sides = {"ours": models.fuse(module), "eager": module, "compile": torch.compile(module)}
    calls: dict[str, Callable[[], Any]] = {n: functools.partial(step, s) for n, s in sides.items()}
    patiently(lambda: Tuning().measure(calls["ours"]))
    for warm_up in (lambda: measure.passes(calls["ours"], 1), calls["eager"], calls["compile"]):
        patiently(warm_up)
        upstream.clear()  # It is as large as the output, and the other workers need the room.
        torch.cuda.empty_cache()

    def run() -> Row:
        with bridge.trace() as forward:
            sides["ours"](*inputs)
        shares = measure.large_shares(measure.passes(calls["ours"])[len(forward) :])
        return measure.compare(calls) | {"accurate": accurate, "backward passes / copy": shares}

    return run


def training_step(name: str, layout: str, wrap: Callable[[Any], Any]) -> Callable[[], Tensor]:
    """A function that takes one step of a new network, and returns the loss before it."""
    make, shape = NETWORKS[name]
    torch.manual_seed(0)
    with torch.device("cuda"):
        network = make().to(memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
        images = torch.randn(shape).contiguous(memory_format=LAYOUTS[layout])
        labels = torch.randint(1000, shape[:1])
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    side = wrap(network)

    def step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            output = side(images)
            loss = (
                F.cross_entropy(output, labels) if output.ndim == 2 else F.mse_loss(output, images)
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@_compile_backward_at_once
def _network(name: str, layout: str) -> Callable[[], Row]:
    wraps: dict[str, Any] = {"ours": models.fuse, "eager": lambda m: m, "compile": torch.compile}
    steps: dict[str, Callable[[], Any]] = {
        side: training_step(name, layout, wrap) for side, wrap in wraps.items()
    }
    losses = {side: patiently(step) for side, step in steps.items() if side != "ours"}
    patiently(lambda: Tuning().measure(lambda: losses.update(ours=steps["ours"]())))

    def run() -> Row:
        torch.testing.assert_close(losses["ours"], losses["eager"], rtol=2**-6, atol=0)
        return measure.compare(steps)

    return run


def _first_step(wrap: str) -> Callable[[], Row]:
    """As a user meets it: a new process, empty caches, and torch's default of compile threads."""
    setup = (
        "import models\nfrom benchmarks.training import training_step\n"
        "training_step('ResNet-50', 'channels_last', lambda m: m)()  # Loads cuDNN.\n"
        f"step = torch.enable_grad()(training_step('ResNet-50', 'channels_last', {wrap}))"
    )
    seconds = first_call(setup, "step()")
    return lambda: {"first step s": seconds()}


CASES: dict[str, Case] = {
    **{
        f"{name}, {layout}": functools.partial(_network, name, layout)
        for name in NETWORKS
        for layout in LAYOUTS
    },
    **{name: functools.partial(_block, load) for name, load in blocks.workloads().items()},
    "first step, ours": functools.partial(_first_step, "models.fuse"),
    "first step, compile": functools.partial(_first_step, "torch.compile"),
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Geometric means and worst cases of the blocks, and each network by itself."""
    figures = []
    if timed := [row for row in rows.values() if "backward passes / copy" in row]:
        over_compile = [row["over compile"] for row in timed]
        accurate = sum(row["accurate"] for row in timed)
        memory = geometric_mean(row["memory / eager"] for row in timed)
        figures += [
            Figure("blocks that pass the accuracy rule", accurate, len(timed), ""),
            Figure("blocks over torch.compile, geometric mean", geometric_mean(over_compile), 1.15),
            Figure("blocks over torch.compile, worst", min(over_compile), 0.9),
            Figure(
                "blocks over eager, geometric mean", geometric_mean(r["over eager"] for r in timed)
            ),
            Figure("peak memory over eager's, geometric mean", memory, 0.75, at_most=True),
        ]
    if shares := [100 * share for row in timed for share in row["backward passes / copy"]]:
        figures += [
            Figure(
                "backward passes over 256 MB, geometric mean",
                geometric_mean(shares),
                80,
                "% of copy",
            ),
            Figure("backward passes over 256 MB, worst", min(shares), None, "% of copy"),
        ]
    for name, row in rows.items():
        if name.partition(",")[0] in NETWORKS:
            figures.append(Figure(f"{name}, over eager", row["over eager"], 1.25))
            figures.append(Figure(f"{name}, over torch.compile", row["over compile"]))
    if "first step, ours" in rows and "first step, compile" in rows:
        ours, theirs = (rows[f"first step, {side}"]["first step s"] for side in ("ours", "compile"))
        figures.append(Figure("ResNet-50's first step, over torch.compile", theirs / ours, 5))
    return figures
