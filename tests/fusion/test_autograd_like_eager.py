"""What surrounds the values: the autograd graph, writes before backward, layouts and edge values.

Each scenario takes what wraps its module, and runs once in eager torch and once in the kernels.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_alike, channels_last, conv, net, randn
from torch import nn

import bridge
import models
from models import functional

inf, nan = torch.inf, torch.nan


@pytest.fixture
def like_eager(device):
    """`scenario(module)` gives the same for a fused module. On a GPU, the last calls replay."""

    def compare(scenario, function, **parts):
        original, sides = net(function, device, **parts), []
        for wrap in (models.fuse, lambda module: module):
            torch.manual_seed(0)
            module, seen = wrap(copy.deepcopy(original)), []
            with bridge.trace() as launches:
                for _ in range(4 if device == "cuda" else 1):
                    module.zero_grad()
                    seen.append([scenario(module), [p.grad for p in module.parameters()]])
            assert bool(launches) == (wrap is models.fuse)
            sides.append(seen)
        torch.testing.assert_close(*sides, equal_nan=True)
        return sides

    return compare


def image(**options):
    return randn(2, 3, 4, 4, **options)


def loss_of(y):
    """Small, so that sums of gradients keep their rounding errors small too."""
    return (y * randn(*y.shape).to(y.dtype)).sum() / 8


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


def value_and_gradient(x, *others):
    def scenario(module):
        leaf = x.clone().requires_grad_()
        y = module(leaf, *others)
        y.backward(torch.ones_like(y))
        return y, leaf.grad

    return scenario


BOUNDS = {
    "clamp": lambda m, x: x.clamp(-0.1, 0.1),
    "clamp_min": lambda m, x: x.clamp_min(-0.1),
    "a float32 tensor": lambda m, x: torch.minimum(x, torch.tensor(0.1, device=x.device)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("forward", BOUNDS.values(), ids=BOUNDS)
def test_a_value_at_a_bound_in_half_precision(like_eager, forward, dtype, device):
    x = torch.tensor([0.1, -0.1, 0.05, 3], device=device, dtype=dtype)
    like_eager(value_and_gradient(x), forward)


@pytest.mark.parametrize(
    "forward", [lambda m, x, n: x / n, lambda m, x, n: x * 2**-17 * n], ids=["div", "mul"]
)
def test_a_count_too_large_for_half_precision(like_eager, forward, device):
    x = torch.tensor([32768.0, 2048.0], device=device).half()

    def scenario(module):
        y = module(x, torch.tensor(100_000))
        assert y.isfinite().all()
        return y

    like_eager(scenario, forward)


SUBNORMAL = {
    "softmax": lambda m, x: x.softmax(0).log(),
    "an epsilon": lambda m, x: (x.relu() + 1e-40).log(),
    "exp": lambda m, x: x.exp().sqrt().log(),
}


@pytest.mark.parametrize("forward", SUBNORMAL.values(), ids=SUBNORMAL)
def test_subnormals_are_not_flushed(like_eager, forward, device):
    def scenario(module):
        y = module(torch.tensor([-89.0, 0.0], device=device))
        assert y.isfinite().all()
        return y

    like_eager(scenario, forward)


EXTREMA = {
    "max": lambda m, x: x.max(),
    "min along a dim": lambda m, x: x.min(1).values,
    "amax": lambda m, x: x.amax(1),
    "maximum": lambda m, x: x.maximum(x.mT),
}


@pytest.mark.parametrize("forward", EXTREMA.values(), ids=EXTREMA)
def test_the_gradient_of_an_extremum_beside_nan(like_eager, forward, device):
    x = torch.tensor([[1, nan, 2], [inf, 0, -inf], [-1, 3, 4]], device=device)
    like_eager(value_and_gradient(x), forward)


def reads_a_running_mean(m, x):
    mean = m.norm.running_mean[None]
    return x - mean, m.norm(x) - mean


LOOKALIKES = {
    "a pool with indices": lambda m, x: -torch.adaptive_max_pool1d(x[:, None], 1)[0],
    "out": lambda m, x: -torch.mul(m.norm.running_var, x, out=torch.empty_like(x)),
    "a view of a statistic": reads_a_running_mean,
}


@pytest.mark.parametrize("forward", LOOKALIKES.values(), ids=LOOKALIKES)
def test_forms_that_look_like_others(like_eager, forward):
    like_eager(lambda module: module(randn(4, 3) + 1), forward, norm=nn.BatchNorm1d(3))


def test_a_graph_may_be_deeper_than_pythons_stack(like_eager):
    def forward(m, x):
        x = x.tanh()
        for _ in range(500):
            x = x[:, 1:]
        return -x

    like_eager(value_and_gradient(randn(1, 510)), forward)
