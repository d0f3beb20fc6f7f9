"""Random chains, shapes, layouts and dtypes, with values and gradients checked against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_alike, channels_last
from torch import nn

import bridge
import models
from benchmarks.blocks_measure import freeze_cancelled, randomize

SMOOTH = [
    *(torch.neg, torch.sigmoid, torch.tanh, F.elu, F.gelu, F.silu, F.softplus, F.mish),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: torch.exp(x.tanh()),
    lambda x: torch.log(x * x + 1),
    lambda x: torch.sqrt(x**2 + 0.5),
    lambda x: x * torch.sigmoid(x),
    lambda x: 0.5 - x / 3,
]
KINKED = [
    *(torch.abs, F.relu, F.leaky_relu, F.hardswish, F.hardsigmoid, F.hardtanh),
    lambda x: x.clamp(-0.5, 0.75),
]
SMOOTH_BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: a / (b * b + 1)]


class Chain(nn.Module):
    """A random chain. Each stage is ``stage(self, values)``, where values[-1] is the latest.

    In half precision, rounding moves values across kinks and makes ties, on either side by
    chance, and gradients jump there. So a chain that is `smooth` has no kinks and no maxima.
    """

    def __init__(self, rng, shape, smooth):
        super().__init__()
        self.parts, self.weights, self.stages = nn.ModuleList(), nn.ParameterList(), []
        self.names = []
        makers = [_unary, _unary, _parameter, _residual, _pool, _reduce, _softmax, _norm, _center]
        values = [torch.randn(shape), torch.randn(shape)]
        plan = [_conv] * (rng.random() < 0.6) + rng.choices(makers, k=rng.randint(1, 5))
        for make in plan:
            if stage := make(self, rng, values, smooth):
                self.stages.append(stage)
                self.names.append(f"{make.__name__}{tuple(values[-1].shape)}")
                with torch.no_grad():
                    values.append(stage(self, values))
        self.second_result = rng.choice([None, None, len(values) // 2])
        randomize(self)

    def forward(self, x, other):
        values = [other, x]
        for stage in self.stages:
            values.append(stage(self, values))
        last = values[-1] * 1.25
        return last if self.second_result is None else (last, values[self.second_result] + 1)

    def layer(self, module):
        self.parts.append(module)
        index = len(self.parts) - 1
        return lambda m, values: m.parts[index](values[-1])


def _conv(chain, rng, values, smooth):
    x = values[-1]
    kind = getattr(nn, f"Conv{rng.choice(['', 'Transpose'])}{x.ndim - 2}d")
    channels, bias = rng.choice([3, 4, 8, 12]), rng.random() < 0.8
    return chain.layer(kind(x.shape[1], channels, 3, rng.choice([1, 1, 2]), 1, bias=bias))


def _unary(chain, rng, values, smooth):
    function = rng.choice(SMOOTH if smooth else SMOOTH + KINKED * 2)
    return lambda m, values: function(values[-1])


def _parameter(chain, rng, values, smooth):
    shape = [size if rng.random() < 0.4 else 1 for size in values[-1].shape]
    chain.weights.append(torch.randn(shape[rng.randint(0, len(shape)) :]))
    index = len(chain.weights) - 1
    function = rng.choice(SMOOTH_BINARY + ([] if smooth else [torch.minimum, torch.maximum]))
    return lambda m, values: function(values[-1], m.weights[index])


def _residual(chain, rng, values, smooth):
    fitting = [i for i, value in enumerate(values[:-1]) if value.shape == values[-1].shape]
    if not fitting:
        return None
    index, function = rng.choice(fitting), rng.choice(SMOOTH_BINARY)
    return lambda m, values: function(values[-1], values[index])


def _pool(chain, rng, values, smooth):
    x = values[-1]
    if x.ndim < 3 or min(x.shape[2:]) < 2:
        return None
    kernel = rng.randint(2, min(3, *x.shape[2:]))
    kind = "Avg" if smooth else rng.choice(["Avg", "Max"])
    settings = kernel, rng.randint(1, kernel), rng.randint(0, 1)
    pool = getattr(nn, f"{kind}Pool{x.ndim - 2}d")(*settings, ceil_mode=rng.random() < 0.4)
    stage = chain.layer(pool)
    if isinstance(pool, nn.AvgPool2d) and pool.padding:
        # In channels_last, torch's own CUDA gradient of this is wrong.
        return lambda m, values: stage(m, [values[-1].contiguous()])
    return stage


def _dims(rng, x):
    wide = [dim for dim, size in enumerate(x.shape) if size > 2]
    return tuple(rng.sample(wide, rng.randint(1, min(3, len(wide))))) if wide else None


def _reduce(chain, rng, values, smooth):
    dims, keep = _dims(rng, values[-1]), rng.random() < 0.6
    names = ["sum", "mean", "var", "logsumexp"] + ([] if smooth else ["amax", "amin", "max", "min"])
    name = rng.choice(names)
    if dims and name in ("max", "min"):
        return lambda m, values: getattr(torch, name)(values[-1], dims[0], keep)[0]
    return dims and (lambda m, values: getattr(torch, name)(values[-1], dims, keepdim=keep))


def _center(chain, rng, values, smooth):
    dims = _dims(rng, values[-1])
    return dims and (lambda m, values: values[-1].tanh() - values[-1].mean(dims, keepdim=True))


def _softmax(chain, rng, values, smooth):
    dims, function = _dims(rng, values[-1]), rng.choice([F.softmax, F.log_softmax])
    if dims and values[-1].ndim > 3 and rng.random() < 0.3:
        return lambda m, values: function(values[-1].flatten(2), 2).view(values[-1].shape)
    return dims and (lambda m, values: function(values[-1], dims[0]))


def _norm(chain, rng, values, smooth):
    x = values[-1]
    if x.ndim < 3 or x[0, 0].numel() < 4 or x.shape[-1] < 3:
        return None
    channels, rank = x.shape[1], x.ndim - 2
    groups = rng.choice([n for n in (1, 2, 3, 4) if channels % n == 0])
    makers = [
        lambda: getattr(nn, f"BatchNorm{rank}d")(channels).train(rng.random() < 0.7),
        lambda: getattr(nn, f"InstanceNorm{rank}d")(
            channels, affine=True, track_running_stats=True
        ),
        lambda: nn.GroupNorm(groups, channels),
        lambda: nn.LayerNorm(x.shape[-rng.randint(1, 2) :]),
        lambda: nn.RMSNorm(x.shape[-1:], eps=1e-5),
    ]
    return chain.layer(rng.choice(makers)())


def _laid_out(rng, x):
    """The same values: contiguous, channels_last, transposed, with gaps, or misaligned."""
    options = [
        lambda: x,
        lambda: channels_last(x),
        lambda: x.mT.contiguous().mT,
        lambda: x.repeat_interleave(2, -1)[..., ::2],
        lambda: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ]
    return rng.choices(options, weights=[4, 4, 1, 1, 1])[0]()


def check_chain(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16])
    rank = rng.randint(1, 3)
    sizes = [3, 4, 5, 8] + [13, 16] * (rank < 3) + [33, 130] * (rank == 1)
    shape = (rng.randint(1, 3), rng.choice([1, 3, 4, 8]), *rng.choices(sizes, k=rank))
    chain = Chain(rng, shape, smooth=dtype.itemsize == 2).to(device, dtype)
    if device == "cpu" and dtype.itemsize == 2 and "AvgPool3d" in repr(chain):
        chain, dtype = chain.float(), torch.float32  # torch has no such kernel for the CPU.
    print(dtype, " > ".join(chain.names), chain)
    fused, layouts = models.fuse(chain, strict=True), rng.getstate()

    def case(_):
        rng.setstate(layouts)
        return fused, chain, *(_laid_out(rng, torch.randn(shape).to(device, dtype)) for _ in "xy")

    freeze_cancelled(chain, case(0)[2:])
    # A gradient that cancels to nearly nothing is mostly rounding, so one draw says little.
    bridge.check_median(case, seeds=5, grad=True, repeatable=False)
    inputs = case(0)[2:]
    assert_alike(fused(*inputs), chain(*inputs))


@pytest.mark.parametrize("seed", range(8))
def test_random_chain_in_kernels(seed, device):
    check_chain(seed, device)


@pytest.mark.parametrize("seed", range(8, 72))
def test_random_chain(seed):
    check_chain(seed, PLACE)
