"""cumsum and cumprod, in each way that their kernel walks a line."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_alike, net
from support import assert_compiles
from torch import nn

import bridge
import models
from cupy_kernels.reductions.scan import Scan, plan_scan

gpu = pytest.mark.gpu


def check(function, *inputs, grad=True):
    fused = models.fuse(function, strict=True)
    with bridge.trace() as launches:
        assert_alike(fused(*inputs), function(*inputs))
    bridge.check(fused, function, *inputs, grad=grad)
    return [launch.name for launch in launches]


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "launches"),
    [
        ((3, 600), 1, torch.bfloat16, 1),
        ((2, 37, 5), 1, torch.float64, 1),
        ((2, 9001), 1, torch.float32, 1),
        ((140001,), 0, torch.float32, 3),
        pytest.param((70, 7), -1, torch.float16, 1, marks=gpu),
        pytest.param((5000, 3), 0, torch.float32, 3, marks=gpu),
        pytest.param((2000, 32768), 1, torch.float32, 1, marks=gpu),
        pytest.param((3, 2**22), 1, torch.float32, 3, marks=gpu),
    ],
)
def test_cumsum(device, shape, dim, dtype, launches):
    x = torch.randn(shape, device=device, dtype=dtype)
    assert len(check(lambda x: x.cumsum(dim), x)) == launches


@pytest.mark.parametrize(("shape", "dim"), [((5, 12), 1), ((300, 4), 0)])
def test_cumprod_and_its_gradient_take_zeros(device, shape, dim):
    x = (1 + torch.randn(shape, device=device) / 8) * torch.randn(shape, device=device).sign()
    x[-2:, -3:-1] = 0
    check(lambda x: torch.cumprod(x, dim), x)


def test_rows_with_gaps_are_read_where_they_lie(device):
    x = torch.randn(3, 604, device=device, dtype=torch.bfloat16)
    assert check(lambda x: x[:, 4:].cumsum(1), x) == ["scan"]


def test_flips_and_masks_join_the_scan(device):
    x = torch.randn(3, 600, device=device, dtype=torch.bfloat16)
    assert check(lambda x: x.flip(1).cumsum(1).flip(1), x) == ["scan"]
    assert check(lambda x, mask: torch.cumsum(mask * x, dim=1), x, x.roll(1) > 0) == ["scan"]


def exclusive(x, dim):
    sums = x.narrow(dim, 0, x.size(dim) - 1).cumsum(dim)
    return torch.cat((torch.zeros_like(x.narrow(dim, 0, 1)), sums), dim)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: exclusive(x, 1), (5, 603)),
        (lambda x: F.pad(x.cumsum(0), (0, 0, 2, 0)), (5, 3)),
        pytest.param(lambda x: exclusive(x, 1), (2000, 32768), marks=gpu),
    ],
)
def test_zeros_before_a_cumsum_join_it(device, function, shape):
    assert check(function, torch.randn(shape, device=device)) == ["scan"]


def test_zeros_join_the_cumsum_as_it_was_taken(device):
    def function(x):
        x = x * 2
        sums = x.cumsum(0)
        with torch.no_grad():
            constant = x.cumsum(0)
        x[0] += 1
        return F.pad(sums, (0, 0, 2, 0)), F.pad(constant, (0, 0, 2, 0)), sums, x

    x = torch.randn(5, 3, device=device, requires_grad=True)
    for found, expected in zip(models.fuse(function)(x), function(x), strict=True):
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad


def test_a_mask_is_counted(device):
    mask = torch.rand(4, 9, device=device) > 0.3
    assert models.fuse(lambda m: m.cumsum(1), strict=True)(mask).equal(mask.cumsum(1))


def test_in_place_keeps_the_layout():
    def function(x):
        return (x.T * 2).cumsum_(0)

    x = torch.randn(3, 4)
    assert_alike(models.fuse(function)(x), function(x))
    torch.testing.assert_close(models.fuse(function)(x), function(x))


@pytest.mark.parametrize("job", ["SUM", "PRODUCT_GRADIENT"])
def test_compiles(card, job):
    plan = plan_scan(Scan(job, "float32", "bfloat16", reverse=True), 1, 2**20, 1, True, card)
    assert_compiles(plan.scan.kernel)


def scans_and_a_loss(m, x, target):
    y = (m.linear(x).tanh().cumprod(1) * 2).flip(0).cumsum(0).flip(0)
    y = F.pad(y.cumsum(1), (1, 0))
    return F.cross_entropy(y, target), y.argmax(1), y > 0


def test_they_compile_export_and_have_second_derivatives(device):
    module = net(scans_and_a_loss, device, linear=nn.Linear(3, 4))
    inputs = torch.randn(5, 3, device=device), torch.randint(4, (5,), device=device)
    fused, found = models.fuse(module), []
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for side in (module, compiled, torch.export.export(fused, inputs).module()):
        results = side(*inputs)
        found.append([results, torch.autograd.grad(results[0], list(side.parameters()))])
    torch.testing.assert_close(found[1:], found[:1] * 2)

    def curvature(side):
        (slope,) = torch.autograd.grad(side(*inputs)[0], module.linear.bias, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), module.linear.weight)

    torch.testing.assert_close(curvature(fused), curvature(module))
