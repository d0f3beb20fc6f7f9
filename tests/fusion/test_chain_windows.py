"""Pools whose threads hold neighbouring windows, on whole numbers, which tie and add exactly."""

import pytest
import torch
import torch.nn.functional as F
from chain_support import executor, random, window

import bridge

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "layout", "shape", "pool"),
    [
        ("max", "nhwc", (2, 16, 9, 16), window(3, 2, 1)),
        ("max", "nchw", (2, 3, 13, 20), window(3, 2, 1, dilation=2, ceil_mode=True)),
        ("avg", "nhwc", (2, 16, 5, 11), window(3, 1, 1, count_include_pad=False)),
        pytest.param("max", "nhwc", (3, 64, 55, 55), window(3, 2, 0, ceil_mode=True), marks=gpu),
        pytest.param("max", "nchw", (3, 5, 70, 300), window(4, 1, 1), marks=gpu),
        pytest.param("max", "nchw", (3, 5, 1000), window(8, 1, 4, dilation=3, rank=1), marks=gpu),
        pytest.param("avg", "nchw", (2, 3, 9, 21, 40), window(3, 2, 1, rank=3), marks=gpu),
        pytest.param("avg", "nhwc", (2, 16, 7, 9, 31), window(2, 2, 0, rank=3), marks=gpu),
    ],
)
def test_pools_and_their_gradients_at_ties_edges_and_nans(device, kind, layout, shape, pool):
    x = random(shape, device, layout).round_()
    if kind == "max":
        x[0, 0] = -torch.inf
        x[1, 0][x[1, 1] > 0] = torch.nan
    bias = random((shape[1], *[1] * len(pool.kernel)), device).round_()
    inputs = x.requires_grad_(), bias.requires_grad_()
    run = executor(lambda b, x, c: getattr(b, f"{kind}_pool")(b.add(x, c), pool), inputs, layout)
    with bridge.trace() as launches:
        (y,) = run(*inputs)
        upstream = random(y.shape, device, layout).round_().abs_()
        grads = torch.autograd.grad(y, inputs, upstream)
    if len(pool.kernel) > 1:
        assert any("bool STRIPS = true" in each.kernel.source.read() for each in launches)

    # torch's kernels differ in which NaN or -inf gets the gradient; the contiguous CPU one decides.
    plain = [t.detach().cpu().double().contiguous().requires_grad_() for t in inputs]
    settings = {"max": (pool.dilation, pool.ceil_mode), "avg": pool[4:6]}[kind]
    expected = getattr(F, f"{kind}_pool{len(pool.kernel)}d")(sum(plain), *pool[:3], *settings)
    expected_grads = torch.autograd.grad(expected, plain, upstream.cpu().double())
    for found, wanted in zip((y, *grads), (expected, *expected_grads), strict=True):
        torch.testing.assert_close(found.cpu(), wanted.float(), equal_nan=True)
