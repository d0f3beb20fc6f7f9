"""A conv with nothing to fuse is eager torch's own call."""

import pytest
import torch
from fuse_support import PLACE, assert_alike, channels_last, check_fused, randn, steps
from torch import nn

import models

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


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", BARE)
def test_no_chain_runs_in_any_layout(name, trains, planning_only):
    make, shape = BARE[name]
    module, x = make().to(PLACE), randn(*shape)
    fused = models.fuse(module, tune=False)
    for given in (x, channels_last(x), randn(*shape, 2)[..., 0]):
        for narrows in (False, True):
            with torch.set_grad_enabled(trains), torch.autocast(PLACE, enabled=narrows):
                ours, eager = fused(given), module(given)
                assert_alike(ours, eager)
                assert ours.equal(eager) and not steps(fused, given)[0]
    check_fused(module, x, grad=trains)


def test_a_conv_with_something_to_fuse_runs_in_channels_last(planning_only):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Tanh()).to(PLACE)
    assert all("in channels_last" in line for line in steps(module, randn(2, 3, 4, 5))[1])
