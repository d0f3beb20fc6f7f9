"""Helpers for the tests of ``models.fuse``."""

import copy
import os

import torch
from torch import nn
from torch.utils import _pytree as pytree

import bridge
import models
from benchmarks.blocks_measure import freeze_cancelled, randomize

# For tests of capture and planning. Without a GPU their chains run as torch formulas, which costs
# no compilation; the `device` fixture is for tests of the kernels themselves.
PLACE = "cuda" if torch.cuda.is_available() else "cpu"
# `make fuzz` sets this seed, and the tests that draw their cases then run at length.
FUZZ = os.environ.get("FUZZ_SEED")


class Net(nn.Module):
    """``function(self, *inputs)``, where a part that is a tuple is a random parameter's shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)
        randomize(self)

    def forward(self, x, *others, **keywords):
        return self.function(self, x, *others, **keywords)


def net(function, device=PLACE, **parts):
    return Net(function, **parts).to(device)


def randn(*shape, device=PLACE, **options):
    return torch.randn(shape, device=device, **options)


def conv(channels=4, **options):
    return nn.Conv2d(3, channels, 3, **options)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_alike(ours, eager):
    """The same nesting, shapes, dtypes and layouts."""
    ours, our_nesting = pytree.tree_flatten(ours)
    eager, nesting = pytree.tree_flatten(eager)
    assert our_nesting == nesting
    for got, expected in zip(ours, eager, strict=True):
        if not torch.is_tensor(expected):
            assert got == expected
            continue
        assert (got.shape, got.dtype, got.device) == (
            expected.shape,
            expected.dtype,
            expected.device,
        )
        steps = [
            [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1]
            for t in (got, expected)
        ]
        assert steps[0] == steps[1] or not got.numel(), f"strides differ for {got.shape}"


def check_fused(module, *inputs, strict=True, grad=False):
    """The accuracy rule, and eager's layouts. Returns the fused module."""
    fused = models.fuse(module, strict=strict)
    if grad:
        freeze_cancelled(module, inputs)
    # cuDNN's backward need not repeat bit for bit.
    bridge.check(fused, module, *inputs, grad=grad, repeatable=False)
    with torch.no_grad():
        twin = copy.deepcopy(module)
        ours = fused(*inputs)
        for buffer, before in zip(module.buffers(), twin.buffers(), strict=True):
            buffer.data.copy_(before)
        assert_alike(ours, twin(*inputs))
    return fused


def assert_same(ours, eager):
    """For calls with effects, which cannot be repeated in float64: the floor of the rule."""
    assert_alike(ours, eager)
    bridge.check_tensors(ours, pytree.tree_map_only(torch.Tensor, _promoted, eager))


def _promoted(tensor):
    return tensor.detach().double() if tensor.is_floating_point() else tensor


def steps(module, *inputs):
    """The plan's lines for fused chains, and those for torch."""
    lines = [line.strip() for line in models.explain(module, *inputs).splitlines()]
    return tuple(
        [line.removeprefix(kind).strip() for line in lines if line.startswith(f"{kind}  ")]
        for kind in ("fused", "torch")
    )


def image(**options):
    return randn(2, 3, 4, 4, **options)


def loss_of(y):
    """Small, so that sums of gradients keep their rounding errors small too."""
    return (y * randn(*y.shape).to(y.dtype)).sum() / 8
