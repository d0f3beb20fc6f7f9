"""Forward and backward through fused modules, beside eager torch and torch.compile.

The conv blocks run in float32 and give the gradients of their input and of every parameter. The
networks take a whole SGD step under bfloat16 autocast, with all sides in the same layout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import models

from . import blocks
from . import blocks_measure as measure
from .blocks_tuning import Tuning
from .cold_start import first_call
from .harness import SMALL_CALL, Call, Case, Compiler, Measure, Row, patiently
from .networks import UNet, resnet
from .summary import Figure, Rows, Table, among, beside, leads, mean, ms, ratios
from .timing import by_events

NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-50": (resnet, (256, 3, 224, 224)),
    "U-Net": (UNet, (16, 3, 256, 256)),
}
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}


def block_step(side: Callable[..., Tensor], module: nn.Module, inputs: Sequence[Any]) -> Call:
    """Forward and backward. From its first call on, it holds a gradient as large as the output."""
    given = blocks.with_gradients(inputs)
    leaves = [x for x in given if torch.is_tensor(x) and x.requires_grad] + [*module.parameters()]
    upstream: list[Tensor] = []

    def step() -> Any:
        output = side(*given)
        upstream[:] = upstream or [torch.randn_like(output)]
        return torch.autograd.grad(output, leaves, upstream, allow_unused=True)

    return step


def _block(workload: blocks.Workload) -> Measure:
    module, inputs = patiently(lambda: blocks.load(workload))
    sides, tuning = {"ours": models.fuse(module), "eager": module}, Tuning()
    patiently(lambda: tuning.measure(block_step(sides["ours"], module, inputs)))
    with tuning.imposed():
        accurate = patiently(lambda: measure.is_accurate(module, inputs, grad=True))
    patiently(lambda: block_step(module, module, inputs)())

    def run() -> Row:
        row: Row = {}
        peaks = []
        for name, side in sides.items():
            step = block_step(side, module, inputs)
            row |= by_events({name: step})
            peaks.append(measure.peak_bytes(step))
        row["memory / eager"] = peaks[0] / peaks[1]
        return row | {"accurate": accurate, "measuring s": tuning.seconds}

    return run


def _compiled_block(workload: blocks.Workload, compiler: Compiler) -> Measure:
    module, inputs = patiently(lambda: blocks.load(workload))
    step = compiler.warmed(block_step(compiler(module), module, inputs))
    return lambda: by_events({"compile": step})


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


def _network(name: str, layout: str) -> Measure:
    ours, eager = (training_step(name, layout, wrap) for wrap in (models.fuse, lambda m: m))
    losses, tuning = {"eager": patiently(eager)}, Tuning()
    patiently(lambda: tuning.measure(lambda: losses.update(ours=ours())))
    torch.testing.assert_close(losses["ours"], losses["eager"], rtol=2**-6, atol=0)
    return lambda: measure.compare({"ours": ours, "eager": eager})


def _compiled_network(name: str, layout: str, compiler: Compiler) -> Measure:
    step = compiler.warmed(training_step(name, layout, compiler))
    return lambda: by_events({"compile": step})


def _first_step(side: str, wrap: str) -> Measure:
    """As a user meets it: a new process, empty caches, and torch's default of compile threads."""
    setup = (
        "import models\nfrom benchmarks.training import training_step\n"
        "training_step('ResNet-50', 'channels_last', lambda m: m)()  # Loads cuDNN.\n"
        f"step = torch.enable_grad()(training_step('ResNet-50', 'channels_last', {wrap}))"
    )
    seconds = first_call(setup, "step()")
    return lambda: {f"{side} s": seconds()}


def _case(ours: Any, peer: Any, modes: tuple[str, ...], seconds: float, *arguments: Any) -> Case:
    sides = functools.partial(ours, *arguments), functools.partial(peer, *arguments)
    return Case(*sides, modes, seconds)


BLOCKS = {
    name: _case(_block, _compiled_block, blocks.modes(name), 10, workload)
    for name, workload in blocks.workloads().items()
}
STEPS = {
    f"{name}, {layout}": _case(_network, _compiled_network, SMALL_CALL, 70, name, layout)
    for name in NETWORKS
    for layout in LAYOUTS
}
FIRST_STEP = Case(
    functools.partial(_first_step, "ours", "models.fuse"),
    lambda _: _first_step("compile", "torch.compile"),
    ("default",),
    seconds=15,
)
CASES = BLOCKS | STEPS | {"first step": FIRST_STEP}

TABLES = [Table("An SGD step, in ms", f"^({'|'.join(NETWORKS)}), ", beside(ms))]


def summarize(rows: Rows) -> list[Figure]:
    """Geometric means and worst cases of the blocks, and of the networks."""
    steps = among(rows, TABLES[0].cases)
    timed = {name: row for name, row in rows.items() if "accurate" in row}
    first = ratios(rows, "compile s", "ours s")
    return [
        *blocks.usual_figures(timed, 1.7, 0.9),
        *mean("An SGD step: lead over eager", leads(steps, "eager"), worst=1.25),
        *mean("ResNet-50's first step, empty caches: lead over compile", first, 5),
    ]
