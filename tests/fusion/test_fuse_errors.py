"""Errors and unusual calls of a fused module are eager torch's."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, conv, net, randn
from torch import nn

import models


@pytest.mark.parametrize(
    ("function", "shape", "error", "message"),
    [
        (lambda m, x: m.norm(x), (1, 3, 1, 1), ValueError, "more than 1 value per channel"),
        (lambda m, x: m.norm(x), (2, 3, 4), ValueError, "expected 4D input"),
        (lambda m, x: m.conv(x), (2, 5, 6, 6), RuntimeError, "to have 3 channels"),
        (lambda m, x: m.conv(x) + x, (2, 3, 6, 6), RuntimeError, "must match the size"),
        (lambda m, x: x.amax(1), (3, 0, 5), IndexError, "non-zero size"),
        (lambda m, x: x.softmax(4), (2, 3), IndexError, "out of range"),
        (lambda m, x: x.relu().T.view(-1), (2, 3), RuntimeError, "view size is not compatible"),
        (lambda m, x: F.max_pool2d(x, 3), (1, 1, 2, 2), RuntimeError, "too small"),
    ],
)
def test_bad_input_raises_torchs_own_error(function, shape, error, message):
    module = net(function, conv=conv(), norm=nn.BatchNorm2d(3))
    with pytest.raises(error, match=message):
        models.fuse(module, strict=True)(randn(*shape))


def test_an_error_within_no_grad_leaves_gradients_on():
    def forward(m, x):
        with torch.no_grad():
            return m.conv(x)

    with pytest.raises(RuntimeError, match="to have 3 channels"):
        models.fuse(net(forward, conv=conv()))(randn(2, 5, 6, 6))
    assert torch.is_grad_enabled()


def test_an_error_within_autocast_leaves_it_off():
    def forward(m, x):
        with torch.autocast(PLACE, torch.bfloat16), torch.no_grad():
            return torch.linalg.cholesky(x.float())

    with pytest.raises(torch.linalg.LinAlgError):
        models.fuse(net(forward))(-torch.eye(2, device=PLACE))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(PLACE)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_default_device_is_honoured():
    with torch.device(PLACE):
        fused = models.fuse(net(lambda m, x: x * torch.full((3,), 2.0)), strict=True)
        assert fused(torch.ones(3)).tolist() == [2, 2, 2]


def test_empty_batches():
    module = net(lambda m, x: m.norm(m.conv(x)).relu().sum(1), conv=conv(), norm=nn.GroupNorm(2, 4))
    assert models.fuse(module, strict=True)(randn(0, 3, 6, 6)).shape == (0, 4, 4)
