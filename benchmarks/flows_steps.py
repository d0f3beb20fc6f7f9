"""Whole training steps of deep spline flows: ours beside zuko's, and one in dingo's style."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import zuko
from torch import Tensor, nn

import bridge
import models

from .flows_measure import Setup, compiled_side, is_accurate, perturb, require_close, with_gpu_time
from .harness import Compiler, Measure, Row
from .splines import BINS, FEATURES, GROUPS
from .timing import by_clock, warmed

ROWS, LAYERS, HIDDEN = 4096, 30, (256, 256)
# Compiling all 30 layers as one graph takes many minutes, so one graph of this many serves each
# stretch of the flow. The peer pays for entering each; inside a CUDA graph that costs nothing.
LAYERS_PER_GRAPH = 1
DINGO_FEATURES, DINGO_CONTEXT = 15, 128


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


def twin_flows(setup: Setup) -> tuple[models.Flow, Any]:
    """Our flow and zuko's, with the same architecture and weights."""
    layers = setup.size(LAYERS, 2)
    ours = models.SplineFlow(FEATURES, layers=layers, bins=BINS, hidden=HIDDEN, permute=False)
    theirs = zuko.flows.NICE(
        FEATURES,
        transforms=layers,
        univariate=zuko.transforms.MonotonicRQSTransform,
        shapes=[(size,) for size in GROUPS],
        hidden_features=HIDDEN,
    )
    with torch.no_grad():
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.copy_(other)
    return ours.to(setup.device), theirs.to(setup.device)


def compiled_log_prob(flow: Any, compiler: Compiler) -> Callable[[Tensor], Tensor]:
    layers = list(flow.transform.transforms)
    starts = range(0, len(layers), LAYERS_PER_GRAPH)
    stretches = [ZukoLayers(layers[start : start + LAYERS_PER_GRAPH]) for start in starts]
    compiled = compiler(ZukoLayers.forward, fullgraph=True)
    base = torch.distributions.Normal(flow.base.loc, flow.base.scale, validate_args=False)

    def log_prob(x: Tensor) -> Tensor:
        # With gradients asked of both, the first stretch needs no graph of its own.
        x, total = x.detach().requires_grad_(), x.new_zeros(len(x)).requires_grad_()
        for stretch in stretches:
            x, total = compiled(stretch, x, total)
        return base.log_prob(x).sum(-1) + total

    return log_prob


def training_step(
    log_prob: Callable[..., Tensor], parameters: Iterable[Tensor], *inputs: Tensor
) -> Callable[[], Tensor]:
    """Loss, gradients and Adam's update. A rate of 0 keeps the weights that are checked."""
    optimizer = torch.optim.Adam(parameters, lr=0.0, fused=True, capturable=inputs[0].is_cuda)

    def step() -> Tensor:
        optimizer.zero_grad()
        log_probs = log_prob(*inputs)
        (-log_probs.mean()).backward()
        optimizer.step()
        return log_probs.detach()

    return step


def spline_flow_case(setup: Setup) -> Measure:
    """A step of `SplineFlow`, and of zuko's flow with the same weights."""
    ours, theirs = twin_flows(setup)
    x = setup.randn(setup.size(ROWS, 16), FEATURES)
    with torch.no_grad():
        exact = copy.deepcopy(theirs).double()().log_prob(x.double())
    own = warmed(training_step(ours.log_prob, ours.parameters(), x))
    library = training_step(lambda x: theirs().log_prob(x), theirs.parameters(), x)
    accurate = is_accurate(partial(bridge.check_tensors, own(), exact, library()))
    measure = with_gpu_time({"ours": own, "library": library}, "ours")
    return lambda: measure() | {"accurate": accurate}


def compiled_spline_flow_case(setup: Setup, compiler: Compiler) -> Measure:
    """The same step of zuko's flow under torch.compile."""
    _, theirs = twin_flows(setup)
    x = setup.randn(setup.size(ROWS, 16), FEATURES)
    with torch.no_grad():
        expected = theirs().log_prob(x)
    log_prob = compiled_log_prob(theirs, compiler)
    step = compiler.warmed(training_step(log_prob, theirs.parameters(), x))
    require_close(step(), expected)
    return compiled_side(step, compiler)


def dingo_flow(setup: Setup) -> Any:
    """Permutations, LU layers and spline couplings, whose conditioners are wide and normalised."""
    from glasflow.nflows import distributions, flows, transforms, utils
    from glasflow.nflows.nn.nets import ResidualNet

    conditioner = partial(
        ResidualNet,
        hidden_features=setup.size(1024, 16),
        context_features=DINGO_CONTEXT,
        num_blocks=setup.size(5, 1),
        activation=F.elu,
        use_batch_norm=True,
    )
    layers = []
    for index in range(setup.size(LAYERS, 2)):
        mask = utils.create_alternating_binary_mask(DINGO_FEATURES, even=index % 2 == 0)
        layers += [
            transforms.RandomPermutation(DINGO_FEATURES),
            transforms.LULinear(DINGO_FEATURES, identity_init=True),
            transforms.PiecewiseRationalQuadraticCouplingTransform(
                mask, conditioner, num_bins=BINS, tails="linear", tail_bound=1.0
            ),
        ]
    base = distributions.StandardNormal([DINGO_FEATURES])
    return perturb(flows.Flow(transforms.CompositeTransform(layers), base).to(setup.device))


@contextmanager
def tf32() -> Iterator[None]:
    """Let matrix products round to TF32."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@tf32()
def dingo_case(setup: Setup, fuse_conditioners: bool = False) -> Measure:
    """A step of that flow, fused and as glasflow runs it."""
    library, rows = dingo_flow(setup), setup.size(ROWS, 16)
    x, context = setup.randn(rows, DINGO_FEATURES) / 2, setup.randn(rows, DINGO_CONTEXT)
    with torch.no_grad():
        exact = copy.deepcopy(library).double().log_prob(x.double(), context.double())
    ours = models.fuse_flow(copy.deepcopy(library))
    for name, module in ours.named_modules():
        if fuse_conditioners and name.endswith(".transform_net"):
            models.fuse(module, inplace=True)
    own = warmed(training_step(ours.log_prob, ours.parameters(), x, context), times=5)
    theirs = training_step(library.log_prob, library.parameters(), x, context)
    accurate = is_accurate(partial(bridge.check_tensors, own(), exact, theirs()))

    @tf32()
    def measure() -> Row:
        return by_clock({"ours": own, "library": theirs}) | {"accurate": accurate}

    return measure
