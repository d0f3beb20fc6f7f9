"""Losses, norms, masks and positions in kernels. test_opinfo.py has all their forms."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_alike, channels_last, randn, steps
from support import run_python
from torch import nn

import bridge
import models


def check(function, *inputs, grad=True):
    fused = models.fuse(function, strict=True)
    bridge.check(fused, function, *inputs, grad=grad)
    assert_alike(fused(*inputs), function(*inputs))


def assert_same_kinks(function, *inputs):
    """Values and gradients, with NaN and infinity in the same places."""
    found = []
    for side in (models.fuse(function, strict=True), function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        y = side(*leaves)
        found.append([y, *torch.autograd.grad(y, leaves, torch.ones_like(y))])
    torch.testing.assert_close(*found, equal_nan=True)


def classes(*shape, device, count=7):
    target = torch.randint(count, shape, device=device)
    target.view(-1)[::3] = -100
    return target


def test_cross_entropy_with_all_its_options(device):
    loss = nn.CrossEntropyLoss(torch.rand(7, device=device) + 0.5, label_smoothing=0.1)
    check(
        loss, channels_last(3 * randn(3, 7, 2, 5, device=device)), classes(3, 2, 5, device=device)
    )


def test_cross_entropy_takes_masked_logits_and_reads_them_once(device):
    x, target = randn(6, 40, device=device), classes(6, device=device)
    x[:, 10:] = -torch.inf
    assert_same_kinks(lambda x: F.cross_entropy(x, target), x)
    with bridge.trace() as launches:
        models.fuse(F.cross_entropy)(x, target)
    assert sum(x.nbytes in launch.sizes for launch in launches) == 1


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss_modules(reduction):
    x, y, weight = randn(6, 7), randn(6, 7), torch.rand(7, device=PLACE)
    target, options = classes(6, device=PLACE), {"reduction": reduction}
    losses = nn.ModuleList([nn.CrossEntropyLoss(weight, **options), nn.NLLLoss(weight, **options)])
    logistic = nn.BCEWithLogitsLoss(pos_weight=weight, **options)
    plain = [kind(**options) for kind in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)]
    for loss in losses:
        check(loss, x, target)
    check(lambda x, y: losses[0](x, y.softmax(1)), x, y)
    check(logistic, x, y.sigmoid())
    check(lambda x, y: sum(loss(x, y) for loss in plain), x, y)


OUT_OF_RANGE = """
import torch, models
x, target = torch.randn(6, 40, device="cuda"), torch.tensor([0, 1, 2, 3, 4, {}], device="cuda")
try:
    models.fuse(torch.nn.functional.cross_entropy, strict=True)(x, target).item()
except Exception as error:
    print(error)
"""


@pytest.mark.parametrize("index", [40, -1, 2**32])
def test_a_class_out_of_range_is_an_error(device, index):
    if device == "cuda":  # As in torch, the failed assertion ends the process's CUDA context.
        assert "assert" in run_python(OUT_OF_RANGE.format(index)).lower()
        return
    with pytest.raises(Exception, match="target < classes"):
        models.fuse(F.cross_entropy)(torch.randn(6, 40), torch.tensor([0, 1, 2, 3, 4, index]))


def test_the_formula_refuses_a_class_out_of_range_as_torch_does():
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        models.fuse(F.cross_entropy)(torch.randn(2, 3), torch.tensor([0, 3]))


def elementwise_losses(x, y):
    p, q, options = x.sigmoid(), y.sigmoid(), {"reduction": "none"}
    return (
        F.binary_cross_entropy(p, q, **options)
        + F.binary_cross_entropy_with_logits(x, q, **options)
        + F.kl_div(F.logsigmoid(x), q, **options)
        + F.smooth_l1_loss(x, y, beta=0.5, **options)
        + F.huber_loss(x, y, **options) * F.l1_loss(x, y, **options)
    )


def test_elementwise_losses(device):
    check(elementwise_losses, *(2 * randn(2, 64, device=device)))
    points = torch.tensor([-1.0, 0.0, 0.5, 1.0], device=device).repeat(2)
    assert_same_kinks(elementwise_losses, *torch.cartesian_prod(points, points).T.contiguous())


def test_the_logistic_loss_keeps_small_gradients(device):
    x = randn(64, device=device) - 14
    fused = models.fuse(nn.BCEWithLogitsLoss(reduction="none"))
    (gradient,) = torch.autograd.grad(fused(x.requires_grad_(), torch.zeros_like(x)).sum(), x)
    torch.testing.assert_close(gradient, x.sigmoid(), rtol=1e-5, atol=0)


def test_norms_and_products_at_zero(device):
    def function(x):
        rows = x.norm(dim=1) + x.norm(3, 1) + torch.linalg.norm(x, torch.inf, 1) + x.prod(1)
        return F.normalize(x, eps=0.1) + rows[:, None]

    x = randn(5, 6, device=device)
    x[0], x[1, 2], x[2, 1:3] = 0, 0, 0
    assert_same_kinks(function, x)


@pytest.mark.parametrize(("shape", "dim"), [((5, 70), 1), ((3000, 6), 0)])
def test_the_first_of_ties_wins_and_a_nan_beats_all(device, shape, dim):
    def function(x):
        return x.argmin(dim), *x.max(dim)

    x = torch.randint(-3, 3, shape, device=device).float()
    lines = x.movedim(dim, 1)
    lines[0], lines[1], lines[2, 40::9] = torch.inf, -torch.inf, torch.nan
    ours = models.fuse(function, strict=True)(x)
    torch.testing.assert_close(ours, function(x), rtol=0, atol=0, equal_nan=True)


def test_masks_go_in_and_come_out_in_any_layout(device):
    def function(x, mask, ids):
        inside = (x > -0.5) & ~(x >= 0.5) | (ids == 2) ^ x.isnan()
        return torch.where(inside, x, 0.1 * x).masked_fill(mask, -2.0) + ids, inside

    x = channels_last(randn(2, 24, 9, 11, device=device))
    ids = torch.randint(4, (24, 1, 1), device=device, dtype=torch.uint8)
    check(function, x, randn(*x.shape, device=device) > 0, ids)
    assert len(steps(function, x, x > 0, ids)[0]) == 1


def test_a_comparison_sees_the_rounded_value():
    def function(x):
        y = x * 1.37
        return y == y.amax(1, keepdim=True).cummax(0)[0], y.floor()

    x = 50 * randn(4, 50).bfloat16()
    torch.testing.assert_close(models.fuse(function)(x), function(x), rtol=0, atol=0)


def test_large_integers_are_compared_exactly():
    def function(a, b):
        return a == b, a > 2**30, a != 5, a.reshape(-1).clone(), (a > 0).sum()

    a = torch.arange(4, device=PLACE) + 2**30
    torch.testing.assert_close(models.fuse(function)(a, a.flip(0)), function(a, a.flip(0)))
