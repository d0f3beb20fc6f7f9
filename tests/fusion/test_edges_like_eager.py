"""Edge values, and forms of ops that are easy to mistake, give what they do in eager torch."""

import pytest
import torch
from fuse_support import randn
from torch import nn

inf, nan = torch.inf, torch.nan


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
