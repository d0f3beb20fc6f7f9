"""What eager torch lets a caller change between forward and backward may change under fuse."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import conv, image, loss_of, randn
from torch import nn

import bridge
import models
from models import functional

# Eager keeps the result of each, a copy of its input, or nothing.
KEEP_NO_INPUT = {
    "tanh": lambda m, x: x.tanh(),
    "softmax": lambda m, x: x.softmax(1),
    "a view": lambda m, x: x.mT.sigmoid().mT,
    "a shift": lambda m, x: F.gelu(x + 1),
    "a reciprocal": lambda m, x: (1 / x).tanh(),
    "a cast": lambda m, x: F.gelu(x.double()),
    "a reshape that copies": lambda m, x: F.gelu(x.mT.flatten()).view_as(x),
    "a global pool": lambda m, x: F.adaptive_avg_pool2d(x, 1) + x.tanh(),
    "a strided group norm": lambda m, x: F.group_norm(x.mT, 1),
    "a strided instance norm": lambda m, x: F.instance_norm(x.mT),
    "a frozen linear": lambda m, x: F.linear(x, torch.ones_like(x[0, 0])) / 8 + x.tanh(),
}


@pytest.mark.parametrize("forward", KEEP_NO_INPUT.values(), ids=KEEP_NO_INPUT)
def test_an_input_may_change_before_backward(like_eager, forward):
    def scenario(module):
        x = image(requires_grad=True)
        h = x * 2
        h += module(h)
        loss_of(h).backward()
        return x.grad

    like_eager(scenario, forward)


def test_a_cloned_input_may_change_without_kernels_too():
    x = torch.randn(3, requires_grad=True)
    h = x * 1
    h += models.fuse(lambda h: h.clone().abs())(h)
    h.sum().backward()
    assert x.grad.equal(1 + x.sign())


def test_an_input_may_change_if_only_an_unused_result_keeps_it(like_eager):
    def scenario(module):
        x = image(requires_grad=True)
        h = x * 2
        h += module(h)[0]
        loss_of(h).backward()
        return x.grad

    like_eager(scenario, lambda m, x: (x.tanh(), F.gelu(x)))


def test_a_result_and_a_bias_may_change_before_backward(like_eager):
    def scenario(module):
        shifted, y = module(image())
        shifted.mul_(2)
        with torch.no_grad():
            module.conv.bias.add_(1)
        loss_of(y).backward()

    like_eager(scenario, lambda m, x: ((h := m.conv(x) + 1), h.tanh()), conv=conv())


def test_many_biases_are_kept_by_one_launch(device):
    layers = [each for _ in range(8) for each in (nn.Conv2d(3, 3, 1), nn.Tanh())]
    module, x = nn.Sequential(*layers).to(device), randn(2, 3, 4, 4, device=device)
    expected = torch.autograd.grad(module(x).square().sum(), list(module.parameters()))
    with bridge.trace() as launches:
        y = models.fuse(module)(x)
    assert sum("cast_many" in launch.name for launch in launches) == 1
    with torch.no_grad():
        for layer in layers[::2]:
            layer.bias.add_(1)
    found = torch.autograd.grad(y.square().sum(), list(module.parameters()))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_buffer_may_change_through_its_data(like_eager):
    def forward(m, x):
        y = (x - m.center).tanh()
        m.center.data.lerp_(x.detach().mean(0), 0.5)
        return y

    def scenario(module):
        x = randn(2, 3, requires_grad=True)
        (loss_of(module(x)) + loss_of(module(x + 1))).backward()
        return x.grad, module.center.clone()

    like_eager(scenario, forward, center=nn.Buffer(torch.zeros(3)))


def test_a_running_statistic_may_change_after_its_use(like_eager):
    def scenario(module):
        x = randn(4, 3, requires_grad=True)
        loss_of(module(x + 2)).backward()
        return x.grad

    like_eager(
        scenario, lambda m, x: (x - m.norm.running_mean).tanh() * m.norm(x), norm=nn.BatchNorm1d(3)
    )


def test_an_input_may_come_from_inference_mode(like_eager):
    def scenario(module):
        with torch.inference_mode():
            x = randn(2, 3)
        loss_of(module(x)).backward()

    like_eager(scenario, lambda m, x: (x + m.a).tanh(), a=(3,))


def test_a_write_that_eager_refuses_gives_no_wrong_gradient(device):
    h = randn(2, 3, requires_grad=True) * 2
    y = models.fuse(lambda x: F.gelu(x))(h)
    h += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


PLAIN_FUNCTIONS = {
    "softmax": lambda library, x: library.softmax(x, 1),
    "log_softmax": lambda library, x: library.log_softmax(x, -1, torch.float64),
    "mean": lambda library, x: library.mean(x, 1, True),
    "group_norm": lambda library, x: library.group_norm(x.mT, 1),
}


@pytest.mark.parametrize("function", PLAIN_FUNCTIONS.values(), ids=PLAIN_FUNCTIONS)
def test_the_input_of_a_plain_function_may_change_before_backward(device, function):
    def gradient(library):
        torch.manual_seed(0)
        x = image(requires_grad=True)
        h = x * 2
        h += function(library, h)
        loss_of(h).backward()
        return x.grad

    with bridge.trace() as launches:
        torch.testing.assert_close(gradient(functional), gradient(torch))
    assert launches
