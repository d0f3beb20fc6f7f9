"""What chains take over from dropout, linear layers and autocast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_same, channels_last, check_fused, net, randn, steps
from torch import nn

import bridge
import models


def generator_state():
    return torch.cuda.get_rng_state() if PLACE == "cuda" else torch.get_rng_state()


def assert_drops_alike(function, x, strict=True):
    found = []
    for side in (models.fuse(function, strict=strict), function):
        torch.manual_seed(1)
        y = side(x)
        state = generator_state()
        found.append([y, *torch.autograd.grad(y, x, torch.randn_like(y)), state])
    assert found[0].pop().equal(found[1].pop())
    assert_same(found[0][0], found[1][0])
    torch.testing.assert_close(found[0][1], found[1][1])


def test_a_dropout_mask_is_an_operand_of_one_chain(device):
    def function(x):
        return F.dropout2d(F.dropout(x.tanh(), 0.3) + x, 0.4).sigmoid()

    x = channels_last(randn(3, 4, 5, 6, device=device)).requires_grad_()
    assert_drops_alike(function, x)
    assert len(steps(function, x)[0]) == 1


DROPOUTS = {
    "of a given tensor": lambda x: F.dropout(x, 0.3).tanh(),
    "of a part": lambda x: F.dropout(x.tanh()[1:, :, 1:], 0.3).tanh(),
    "of a transposition": lambda x: F.dropout(x.tanh().mT, 0.3).tanh(),
    "last": lambda x: torch.dropout(x.tanh(), 0.3, True),
    "unused": lambda x: (F.dropout(x.tanh(), 0.3).tanh(), x * 2)[1],
    "1-d": lambda x: F.dropout1d(x.tanh(), 0.5) + F.dropout1d(x[0].tanh(), 0.5),
    "3-d": lambda x: (
        F.dropout3d(x[..., None].tanh(), 0.5) + F.dropout3d(x[..., None, None] * 2)[..., 0]
    ),
    "of everything": lambda x: F.dropout(x.tanh(), 1.0) + x,
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_draws_as_eager_does(name):
    assert_drops_alike(DROPOUTS[name], randn(4, 5, 7, requires_grad=True))


def stochastic_depth(x):
    y = x.tanh()
    return x + y * y.new_empty((len(y), 1, 1)).bernoulli_(0.7).div_(0.7)


def noisy(x):
    y = x.mT.tanh()
    torch.rand(3, device=x.device)
    return y + torch.randn_like(y) * (0.5 + torch.rand(y.shape[1:], device=x.device)).floor()


@pytest.mark.parametrize("function", [stochastic_depth, noisy])
def test_random_operands_do_not_split_a_chain(function):
    x = randn(6, 5, 7, requires_grad=True)
    assert_drops_alike(function, x, strict=False)
    assert len(steps(function, x)[0]) == 1


def test_the_input_of_a_dropout_may_change_before_backward(device):
    def gradient(function):
        torch.manual_seed(0)
        leaf = randn(40, device=device, requires_grad=True)
        y = function(x := leaf * 1)
        x.detach().zero_()
        return torch.autograd.grad(y.sum(), leaf)

    def function(x):
        return F.gelu(F.dropout(x, 0.3))

    torch.testing.assert_close(gradient(models.fuse(function)), gradient(function))


def mlp(device=PLACE):
    def forward(m, x):
        return x + m.second(F.gelu(m.first(m.norm(x)))) * m.gain

    parts = {"norm": nn.LayerNorm(8), "first": nn.Linear(8, 16), "second": nn.Linear(16, 8)}
    return net(forward, device, gain=(8,), **parts)


def test_a_linear_layers_bias_joins_the_chain_in_training(device):
    module = net(lambda m, x: F.gelu(m.linear(x)), device, linear=nn.Linear(8, 16))
    x = randn(2, 5, 8, device=device)
    check_fused(module, x, strict=False, grad=True)
    assert steps(module, x)[0][0].startswith("bias > gelu")
    with torch.no_grad():
        assert steps(module, x)[0][0].startswith("gelu")


def test_a_bias_stays_in_torch_where_no_chain_follows():
    module = net(lambda m, x: m.linear(m.linear(x).chunk(1)[0].tanh()), linear=nn.Linear(8, 8))
    assert not any("bias" in line for line in steps(module, randn(5, 8))[0])


def test_a_chain_gives_a_linear_layer_its_dtype_under_autocast():
    module, x = mlp(), randn(2, 5, 8)
    with torch.autocast(PLACE, torch.bfloat16):
        assert steps(module, x)[0][0].startswith("layer_norm -> bfloat16")
        assert models.fuse(module)(x).dtype == module(x).dtype


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_autocast_converts_all_weights_in_one_launch_each_way(device, layout, repeatable):
    layers = [nn.Conv2d(4, 60, 3, bias=False), nn.Conv2d(60, 4, 1, bias=False), nn.Linear(4, 3)]
    eager = nn.Sequential(*layers, nn.Linear(3, 3)).to(device, memory_format=layout)
    eager[2].bias.requires_grad_(False)
    ours, x = copy.deepcopy(eager), channels_last(randn(2, 4, 6, 6, device=device)).bfloat16()
    with bridge.trace() as launches:
        for side in (models.fuse(ours, tune=False), eager):
            with torch.autocast(device, torch.bfloat16):
                y = side(x)
            y.sum().backward()
    assert [launch.name for launch in launches].count("cast_many") == 2
    assert ours[2].bias.grad is None
    for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=0.02, atol=0.02)
