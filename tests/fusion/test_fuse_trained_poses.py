"""In training, the forward pass and each gradient of a conv take a pose of their own."""

import random

import pytest
import torch
from conv_support import (
    assert_exact,
    choose_by,
    in_float64,
    names,
    random_conv,
    spoil,
    with_exact_numbers,
)
from fuse_support import channels_last, check_fused, net, randn, steps
from torch import nn
from torch.utils.checkpoint import checkpoint

import bridge
import models
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.gradients import Passes
from bridge.fuser.convs.variants import FLIPPED, FOLDS, FORMS, Variant

gpu = pytest.mark.gpu


def everywhere(variant):
    return lambda region: Choice(variant, "whole", variant, variant)


def results(module, x, grad, call=None):
    x = x.detach().requires_grad_()
    y = (call or module)(x)
    return y, *torch.autograd.grad(y, (x, module.weight), grad.to(y))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("groups", [1, 6])
def test_any_conv_in_any_poses(groups, device, planning_only, monkeypatch):
    """The upstream gradient's infinities and NaNs stand in the data gradient as in torch's."""
    rng, launched = random.Random(groups), set()
    for _ in range(20 if groups == 1 else 8):
        layer, x = random_conv(rng, groups)
        variants = [
            Variant(rng.choice(FORMS), rng.choice(FOLDS[:2]), rng.random() < 0.5, rows=rows)
            for rows in rng.choices([1, 1, 2], k=3)
        ]
        variants[2] = rng.choice(variants[1:])._replace(exchanged=rng.random() < 0.5)
        if groups > 1:
            variants = [Variant(merge=rng.choice([1, 2, 3, 6])) for _ in "fdw"]
        choice = Choice(variants[0], "whole", *variants[1:])
        choose_by(monkeypatch, lambda region, choice=choice: choice)
        exact, fused = in_float64(layer), models.fuse(layer.to(device))
        grad = torch.empty_like(exact(x.double())).random_(-2, 3)
        for count, upstream in [(3, grad), (2, spoil(rng, grad.clone()))]:
            with bridge.trace() as launches:
                found = results(layer, x.to(device), upstream, fused)
            expected = results(exact, x.double(), upstream)
            for ours, theirs in zip(found[:count], expected, strict=False):
                assert_exact(ours, theirs, f"{layer}, {x.shape}, {choice}")
            assert found[2].is_contiguous()
            launched |= names(launches)
    assert ("pose_weight_backward" if groups == 1 else "merge_weight") in launched


@pytest.mark.parametrize(
    "variant", [Variant("windows", 4), Variant("pixels", 2, rows=2, exchanged=True)]
)
def test_an_infinity_spoils_only_the_taps_that_meet_it(variant, device, planning_only, monkeypatch):
    """These poses pad the output's gradient, or the input, with zeros that torch does not have."""
    choose_by(monkeypatch, lambda region: Choice(weight=variant))
    layer = with_exact_numbers(nn.Conv2d(2, 2, 3))
    x, grad = torch.empty(2, 2, 4, 5).random_(1, 4), torch.empty(2, 2, 2, 3).random_(1, 3)
    x[1, 0, -1, -1] = torch.inf
    expected = results(in_float64(layer), x.double(), grad)[2]
    found = results(layer, x.to(device), grad, models.fuse(layer.to(device)))[2]
    assert_exact(found, expected, "the weight gradient")


def test_the_patches_of_a_dilated_conv_serve_both_gradients(device, planning_only, monkeypatch):
    """A cell has more channels than a block has threads for."""
    patches = Variant("patches")
    choose_by(monkeypatch, lambda _: Choice(data=patches, weight=patches._replace(exchanged=True)))
    layer = with_exact_numbers(nn.Conv2d(2, 116, 3, padding=(3, 2), dilation=(3, 2)))
    x, grad = torch.empty(1, 2, 4, 3).random_(-3, 4), torch.empty(1, 116, 4, 3).random_(-2, 3)
    expected = results(in_float64(layer), x.double(), grad)
    with bridge.trace() as launches:
        found = results(layer, x.to(device), grad, models.fuse(layer.to(device)))
    for ours, theirs in zip(found, expected, strict=True):
        assert_exact(ours, theirs, str(layer))
    assert sum("pose_input" in launch.name for launch in launches) == 1


@pytest.mark.parametrize("stride", [pytest.param(1, marks=gpu), 2], ids=["gaps", "phases"])
def test_a_chain_reads_the_posed_result(stride, device, monkeypatch):
    choose_by(monkeypatch, lambda region: Choice(Variant("cells", 2)))
    layers = nn.ConvTranspose2d(4, 4, 3, stride, 1), nn.Tanh(), nn.AvgPool2d(2)
    module, x = nn.Sequential(*layers).to(device), channels_last(randn(2, 4, 3, 5, device=device))
    with bridge.trace() as launches:
        fused = check_fused(module, x.requires_grad_(), grad=True)
    assert "pose_weight" in names(launches) and "chain_map_copy" not in names(launches)

    def second_derivatives(call, x):
        (first,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *call.parameters()])

    exact = second_derivatives(in_float64(module).to(device), x.double())
    bridge.check_tensors(second_derivatives(fused, x), exact, second_derivatives(module, x))


def test_a_grouped_transposed_pass_as_a_plain_conv(device, planning_only, monkeypatch):
    choose_by(monkeypatch, everywhere(FLIPPED))
    rng, launched = random.Random(0), set()
    for _ in range(12):
        layer, x = random_conv(rng, 4)
        exact, fused = in_float64(layer), models.fuse(layer.to(device))
        grad = spoil(rng, torch.empty_like(exact(x.double())).random_(-2, 3))
        with bridge.trace() as launches:
            found = results(layer, x.to(device), grad, fused)
        for ours, theirs in zip(found[:2], results(exact, x.double(), grad), strict=False):
            assert_exact(ours, theirs, f"{layer}, {x.shape}")
        launched |= names(launches)
    assert {"flip_weight", "spread_pixels"} <= launched


def test_an_infinite_weight_spoils_no_zero_between_the_pixels(device, planning_only, monkeypatch):
    choose_by(monkeypatch, everywhere(FLIPPED))
    layer = with_exact_numbers(nn.Conv2d(8, 8, 3, 2, 1, groups=8))
    layer.weight.data[2, 0, 1, 0] = torch.inf
    x, grad = torch.ones(2, 8, 6, 5), torch.ones(2, 8, 3, 3)
    expected, fused = results(in_float64(layer), x.double(), grad)[1], models.fuse(layer.to(device))
    for _ in range(3):  # The last is a replay.
        assert_exact(results(layer, x.to(device), grad, fused)[1], expected, "the data gradient")


def test_an_upsampling_folds_into_all_three_passes(device, planning_only, monkeypatch):
    choose_by(monkeypatch, lambda region: Choice(Variant("upsampling")))
    rng = random.Random(0)
    for rank, factor, kernel, padding in [
        (1, 3, 4, 0),
        (2, 2, 3, 1),
        (2, (1, 4), 2, 1),
        (3, 2, 3, 2),
    ]:
        layer = with_exact_numbers(getattr(nn, f"Conv{rank}d")(3, 4, kernel, padding=padding))
        module = net(lambda m, x: m.layer(m.up(x)), "cpu", up=nn.Upsample(scale_factor=factor))
        module.layer, module.weight = layer, layer.weight
        exact, x = in_float64(module), torch.empty(2, 3, *[3] * rank).random_(-3, 4)
        grad, fused = (
            torch.empty_like(exact(x.double())).random_(-2, 3),
            models.fuse(module.to(device)),
        )
        spoiled = grad.clone()
        spoiled[tuple(map(rng.randrange, grad.shape))] = torch.inf
        for count, upstream in [(3, grad), (2, spoiled)]:
            found = results(module, x.to(device), upstream, fused)
            expected = results(exact, x.double(), upstream)
            for ours, theirs in zip(found[:count], expected, strict=False):
                assert_exact(ours, theirs, str(layer))
        x = x.to(device).requires_grad_()
        (slope,) = torch.autograd.grad(fused(x), x, grad.to(x), create_graph=True)
        assert_exact(slope, results(exact, x.cpu().double(), grad)[1], str(layer))
        assert slope.requires_grad and "with the upsampling" in steps(module, x)[1][0]


CONVS = {
    "stem": (lambda: nn.Conv2d(3, 32, 7, 2, 3), (2, 3, 8, 16)),
    "transposed": (lambda: nn.ConvTranspose1d(64, 8, 4, 2, 1), (2, 64, 8)),
    "depthwise": (lambda: nn.Conv2d(32, 32, 3, 2, 1, groups=32), (2, 32, 5, 6)),
    "pointwise": (lambda: nn.Conv2d(264, 288, 1), (2, 264, 2, 3)),
    "strided pointwise": (lambda: nn.Conv2d(264, 288, 1, 2), (2, 264, 2, 3)),
    "transposed pointwise": (lambda: nn.ConvTranspose1d(264, 288, 1), (2, 264, 3)),
}
MANY_POSES = ("stem", "transposed")


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(each, marks=gpu) for each in (torch.bfloat16, torch.float16))],
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[gpu] * (name in MANY_POSES)) for name in CONVS]
)
def test_each_pass_that_would_be_measured_is_accurate(
    name, dtype, device, planning_only, monkeypatch
):
    make, shape = CONVS[name]
    module = nn.Sequential(make(), nn.Tanh()).to(device, dtype)
    x, offered = randn(*shape, device=device, dtype=dtype, requires_grad=True), []
    choose_by(monkeypatch, lambda region: offered.append(Passes(region.conv)))
    models.fuse(module)(x)
    forward, data, weight = (
        offered[0].variants(each, True) for each in ("forward", "data", "weight")
    )
    assert len(weight) > 1
    for index in range(1, max(len(data), len(weight))):
        first, *others = (each[index % len(each)] for each in (forward, data, weight))
        choose_by(monkeypatch, lambda region, choice=Choice(first, "whole", *others): choice)  # noqa: B008
        bridge.check(models.fuse(module), module, x, grad=True, repeatable=False)


@pytest.fixture
def merged(device, planning_only, monkeypatch):
    choose_by(monkeypatch, everywhere(Variant(merge=2)))
    return nn.Conv2d(8, 8, 3, groups=4, bias=False).to(device), randn(2, 8, 5, 5, device=device)


def test_second_derivatives_and_batched_gradients(merged):
    layer, x = merged

    def derivatives(call, x):
        y = call(x.requires_grad_()).square()
        upstream = torch.ones(2, *y.shape).to(y).cumsum(0)
        batched = torch.autograd.grad(y, x, upstream, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return *batched, *torch.autograd.grad(first.square().sum(), [x, *call.parameters()])

    exact = derivatives(in_float64(layer).to(x.device), x.double())
    bridge.check_tensors(derivatives(models.fuse(layer), x), exact, derivatives(layer, x))


def test_it_keeps_eagers_autograd_structure(merged):
    layer, x = merged
    fused, x = models.fuse(layer), channels_last(x)
    fused(x).relu_().sum().backward()
    assert x.grad is None and layer.weight.grad.stride() == layer.weight.stride()
    expected, layer.weight.grad = layer.weight.grad, None
    checkpoint(fused, x, use_reentrant=False).relu().sum().backward()
    torch.testing.assert_close(layer.weight.grad, expected)
    y = fused(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_backward_that_must_be_deterministic_is_torchs_own(merged):
    y = models.fuse(merged[0])(merged[1].requires_grad_())
    with bridge.trace() as launches, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        y.sum().backward()
    assert not launches and merged[1].grad.any()


def test_autocast(device, planning_only, monkeypatch):
    choose_by(monkeypatch, everywhere(Variant("matmul")))
    layer, x = nn.Conv2d(8, 16, 1).to(device), randn(2, 8, 3, 3, device=device)
    grad, narrowed = (
        randn(2, 16, 3, 3, device=device).bfloat16(),
        torch.autocast(device, torch.bfloat16),
    )
    ours, eager = (
        results(layer, x, grad, narrowed(f.forward)) for f in (models.fuse(layer), layer)
    )
    bridge.check_tensors(ours, results(in_float64(layer).to(device), x.double(), grad), eager)


@gpu
def test_a_replayed_training_step(monkeypatch, replays):
    variants = {1: Variant("blocks"), 4: Variant(merge=2)}
    choose_by(monkeypatch, lambda region: everywhere(variants[region.conv.geometry.groups])(region))
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.Tanh(), nn.Conv2d(16, 16, 3, groups=4), nn.Tanh()
    module, x = nn.Sequential(*layers).cuda(), randn(2, 3, 16, 16, requires_grad=True)
    fused = check_fused(module, x, grad=True)

    def gradients(call, x):
        return torch.autograd.grad(call(x).square().sum(), [x, *call.parameters()])

    for _ in range(6):
        module[2].weight.data.normal_(std=0.2)
        exact = gradients(in_float64(module).cuda(), x.double())
        bridge.check_tensors(gradients(fused, x), exact, gradients(module, x))
    assert replays.calls
