"""A conv with nothing to fuse is eager torch's own call."""

import pytest
import torch
from conv_support import choose_by
from fuse_support import PLACE, assert_alike, channels_last, net, randn, steps
from torch import nn

import bridge
import models
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.variants import Variant

BARE = {
    "1-d": (lambda: nn.Conv1d(3, 4, 3, 2), (2, 3, 9)),
    "no bias": (lambda: nn.Conv2d(3, 4, 1, bias=False), (2, 3, 4, 5)),
    "one channel": (lambda: nn.Conv2d(1, 4, 3), (2, 1, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose3d(2, 4, 2, 2, groups=2), (2, 2, 2, 3, 3)),
    "separable": (
        lambda: nn.Sequential(nn.Conv2d(3, 3, 3, groups=3, bias=False), nn.Conv2d(3, 4, 1)),
        (2, 3, 4, 5),
    ),
    "two biases": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)), (2, 3, 4, 5)),
}


@pytest.mark.parametrize("name", BARE)
def test_no_chain_runs_in_any_layout(name, planning_only):
    make, shape = BARE[name]
    module, x = make().to(PLACE), randn(*shape)
    fused = models.fuse(module, tune=False)
    calls = [(x, False, False), (x, True, True), (channels_last(x), True, False)]
    for given, trains, narrows in [*calls, (randn(*shape, 2)[..., 0], False, True)]:
        with torch.set_grad_enabled(trains), torch.autocast(PLACE, enabled=narrows):
            ours, eager = fused(given), module(given)
            assert_alike(ours, eager)
            assert ours.equal(eager) and not steps(fused, given)[0]
    bridge.check(fused, module, x, grad=True, repeatable=False)


def test_a_conv_with_something_to_fuse_runs_in_channels_last(planning_only):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Tanh()).to(PLACE)
    assert all("in channels_last" in line for line in steps(module, randn(2, 3, 4, 5))[1])


@pytest.mark.parametrize("upsamples", [False, True])
def test_backward_keeps_no_tensor_of_which_eager_keeps_a_copy(
    upsamples, device, planning_only, monkeypatch
):
    choose_by(monkeypatch, lambda region: Choice(Variant("upsampling" if upsamples else "eager")))
    copied = nn.Upsample(scale_factor=2) if upsamples else torch.clone
    module = net(lambda m, x: m.conv(copied(x)), conv=nn.Conv2d(3, 4, 3))
    for x in (randn(2, 3, 4, 5), channels_last(randn(2, 3, 4, 5))):
        ours, eager = models.fuse(module)(x), module(x)
        x.add_(1)
        gradients = [torch.autograd.grad(y.sum(), module.conv.weight) for y in (ours, eager)]
        torch.testing.assert_close(*gradients)
