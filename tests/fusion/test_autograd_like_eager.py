"""The autograd graph around fused results, and the layouts of gradients, are eager's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_alike, channels_last, conv, image, loss_of, randn
from torch import nn

import bridge
import models
from models import functional


def features_and_logits(m, x):
    features = m.conv(x).relu()
    return features, m.head(features.mean((2, 3)))


def with_a_view_of_the_features(m, x):
    flat = m.conv(x).relu().flatten(2)
    return flat, m.head(flat.mean(2))


def with_features_written_in_place(m, x):
    features = m.conv(x)
    features.relu_()
    return features, m.head(features.mean((2, 3)))


def with_a_weight_for_features(m, x):
    weight = m.conv.weight.tanh()
    return weight, m.head(F.conv2d(x, weight).relu().mean((2, 3)))


@pytest.mark.parametrize(
    "forward",
    [
        *(features_and_logits, with_a_view_of_the_features),
        *(with_features_written_in_place, with_a_weight_for_features),
    ],
)
def test_a_returned_feature_is_on_the_graph(like_eager, forward):
    def scenario(module):
        (features, logits), hooked = module(image()), []
        (cam,) = torch.autograd.grad(logits[:, 1].sum(), features, retain_graph=True)
        features.register_hook(lambda grad: hooked.append(grad.clone()) or grad.clamp(min=0))
        features.retain_grad()
        (loss_of(logits) + loss_of(features)).backward()
        return cam, hooked, features.grad

    like_eager(scenario, forward, conv=conv(), head=nn.Linear(4, 2))


def logged_root(m, x):
    h = x * m.a
    return h, h.sqrt() * m.b


def logged_first(m, x):
    logged = (x * m.b).log()
    return x * m.a, logged


def interleaved(m, x):
    h, other = x * m.a, x / (x * m.b)
    return h.tanh(), other.exp() + h


def logged_detached(m, x):
    h = (x * m.a).softmax(0) - 0.9
    return h.tanh(), (h.sqrt() * m.b).detach()


def used_as_a_mask(m, x):
    h = x * m.a
    return [h.tanh() * (h.sqrt() * m.b > 0)]


def logged_through_a_write(m, x):
    h = x * m.a
    logged = h.clone()
    logged[1:].mul_(m.b[1:]).sqrt_()
    return h.tanh(), logged


@pytest.mark.parametrize(
    "forward",
    [
        *(logged_root, logged_first, interleaved),
        *(logged_detached, used_as_a_mask, logged_through_a_write),
    ],
)
def test_an_unused_result_adds_no_nan_and_no_zeros(like_eager, forward, device):
    def scenario(module):
        x = torch.tensor([0.0, -1.0, 4.0], device=device, requires_grad=True)
        module(x)[0].sum().backward()
        assert module.b.grad is None
        assert x.grad.isfinite().all()
        return x.grad

    like_eager(scenario, forward, a=(3,), b=(3,))


def two_heads(m, x):
    first, second = x * m.a, x * m.b
    return first.tanh(), second.sigmoid()


def two_heads_on_a_frozen_trunk(m, x):
    h = x.softmax(1)
    return (h * m.a).tanh(), (h * m.b).sigmoid()


def two_heads_with_a_stopped_gradient(m, x):
    first = (x * m.a).tanh()
    return first, (first.detach() * m.b).sigmoid()


@pytest.mark.parametrize(
    "forward", [two_heads, two_heads_on_a_frozen_trunk, two_heads_with_a_stopped_gradient]
)
def test_independent_results_have_their_own_backward(like_eager, forward):
    def scenario(module):
        first, second = module(randn(2, 3))
        loss_of(first).backward()
        assert module.b.grad is None
        with torch.no_grad():
            module.a.mul_(0.5)  # The first head's optimizer steps.
        loss_of(second).backward()

    like_eager(scenario, forward, a=(3,), b=(3,))


def assert_runs_backward_twice(x):
    def forward(x):
        return (x.frac() + x.floor() + 1).lerp(x, 0.25).mean(1)

    y = models.fuse(forward, strict=True)(x.requires_grad_())
    y[0].backward()
    y[1].backward()
    assert x.grad.eq(0.25).all()


def test_a_chain_that_keeps_nothing_runs_backward_twice(device):
    assert_runs_backward_twice(randn(2, 4))


def test_nothing_is_kept_for_a_value_that_leads_to_no_result(device):
    def forward(x):
        shared = x + 1
        unused = shared.sin()
        first = -shared
        unused.cumsum(0)
        return first, shared + 2

    x = randn(2, 4, requires_grad=True)
    for result in models.fuse(forward, strict=True)(x):
        (3 * result).sum().backward()
    assert x.grad.eq(0).all()


def test_an_op_that_lends_only_its_shape_does_not_pin_its_input(device):
    def forward(x):
        filled = torch.zeros_like(x.sin())
        filled[:] = x.softmax(1)
        return filled.type_as(x.cos())

    leaf, grads = randn(2, 4, requires_grad=True), []
    for function in (models.fuse(forward), forward):
        y = function(x := leaf.clone())
        x.mul_(2)
        grads += torch.autograd.grad(y[:, 0].sum(), leaf)
    torch.testing.assert_close(*grads)


def test_a_result_stays_on_the_way_to_a_dropout_that_is_written_to(device):
    def forward(x):
        feature = x.log_softmax(-1)
        dropped = torch.nn.functional.dropout(feature, 0.3)
        with torch.no_grad():
            dropped.mul_(0.5)
        return dropped.tanh(), feature

    grads = []
    for function in (models.fuse(forward), forward):
        torch.manual_seed(0)
        y, feature = function(randn(2, 4, requires_grad=True))
        grads += torch.autograd.grad(y.sum(), feature)
    torch.testing.assert_close(*grads)


def test_a_formula_that_keeps_nothing_runs_backward_twice():
    assert_runs_backward_twice(torch.randn(2, 4))


@pytest.mark.parametrize("function", [functional.softmax, functional.log_softmax])
def test_a_softmax_has_every_kind_of_derivative(device, function):
    x = randn(2, 3, dtype=torch.float64, requires_grad=True)
    options = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(lambda x: function(x, 1), x, **options)
    assert torch.autograd.gradgradcheck(lambda x: function(x, 1), x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_gradients_have_eagers_layouts(like_eager, kind, layout):
    def scenario(module):
        x = image().contiguous(memory_format=layout).requires_grad_()
        y = module(x)
        return torch.autograd.grad(y, [x, *module.parameters()], torch.full_like(y, 1 / 8))

    layer = kind(3, 4, 3).to(memory_format=layout)
    assert_alike(*like_eager(scenario, lambda m, x: m.conv(x).tanh(), conv=layer))


def test_a_dim_of_size_one_leaves_a_conv_its_layout(like_eager):
    def scenario(module):
        return module(channels_last(randn(2, 3, 1, 5)).mT)

    assert_alike(*like_eager(scenario, lambda m, x: m.conv(x.tanh()), conv=nn.Conv2d(3, 4, 1)))


@pytest.mark.parametrize("elsewhere", ["forward", "penalty", "backward"])
def test_a_gradient_penalty_works_from_any_thread(like_eager, elsewhere, device):
    def scenario(module):
        def run(stage, function):
            def emulated():
                with bridge.emulate():
                    return function()

            with ThreadPoolExecutor(1) as pool:  # A new thread numbers its autograd nodes from 0.
                return pool.submit(emulated).result() if stage == elsewhere else function()

        x = image(requires_grad=True)
        score = run("forward", lambda: module(x).mean())
        (slope,) = run("penalty", lambda: torch.autograd.grad(score, x, create_graph=True))
        run("backward", (score + slope.square().sum()).backward)
        return x.grad

    like_eager(scenario, lambda m, x: F.silu(m.conv(x)), conv=conv())


def test_a_padded_conv_trains_under_autocast(like_eager, device):
    def scenario(module):
        with torch.autocast(device, torch.bfloat16):
            y = module(torch.ones(2, 3, 5, device=device))
        y.sum().backward()
        return y

    layer = nn.Conv1d(3, 4, 3, bias=False)
    like_eager(scenario, lambda m, x: -m.conv(F.pad(x, (2, 0))), conv=layer)
