"""The zeros that a pose adds make no NaN of an infinity, and an epilogue drops no NaN."""

import pytest
import torch
from conv_support import assert_exact, choose_by, in_float64, names, with_exact_numbers
from fuse_support import channels_last, net, randn
from torch import nn

import bridge
import models
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.variants import FLIPPED, UPSAMPLING, Variant


@pytest.fixture(autouse=True)
def multiplied_padding(monkeypatch, planning_only):
    """oneDNN skips the padding. Without it, the CPU multiplies that as cuDNN does."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def passes(call, weight, x):
    """The output and both gradients, for an upstream gradient of ones."""
    x = x.to(weight).detach().requires_grad_()
    y = call(x)
    return y, *torch.autograd.grad(y.sum(), (x, weight))


TRANSPOSED = {
    "flipped": (FLIPPED, {"kernel_size": 3, "padding": 1, "groups": 4}),
    "no zero taps": (Variant("pixels"), {"kernel_size": 4, "stride": 2, "padding": 1}),
    "zero taps": (Variant("pixels"), {"kernel_size": 3, "stride": 2}),
    "copied padding": (Variant("windows"), {"kernel_size": 3}),
    "output padding": (Variant("pixels"), {"kernel_size": 2, "stride": 2, "output_padding": 1}),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_an_infinite_weight_spoils_no_border_of_a_transposed_conv(name, device, monkeypatch):
    variant, settings = TRANSPOSED[name]
    choose_by(monkeypatch, lambda _: Choice(variant))
    layer = with_exact_numbers(nn.ConvTranspose2d(12, 36, **settings)).to(device)
    fused, x = models.fuse(layer), torch.ones(1, 12, 3, 4)
    for value in (1, torch.inf, torch.nan):  # The last is a replay.
        layer.weight.data[-1, -1, 0, 0] = value
        with torch.no_grad():
            assert_exact(fused(x.to(device)), in_float64(layer)(x.double()), f"with {value}")


def test_a_transposed_conv_that_meets_no_padding_is_not_mended(device, monkeypatch):
    choose_by(monkeypatch, lambda _: Choice(Variant("pixels")))
    with torch.no_grad(), bridge.trace() as launches:
        models.fuse(nn.ConvTranspose2d(4, 4, 2, 2).to(device))(randn(1, 4, 3, 3, device=device))
    assert "pose_weight" in names(launches) and "pose_mend" not in names(launches)


@pytest.mark.parametrize("spoiled", ["weight", "input"])
def test_the_gradients_of_a_folded_upsampling(spoiled, device, monkeypatch):
    choose_by(monkeypatch, lambda _: Choice(UPSAMPLING))
    layer, x = with_exact_numbers(nn.Conv2d(3, 4, 3)), torch.ones(2, 3, 3, 3)
    (layer.weight.data if spoiled == "weight" else x)[-1, -1, 0, 0] = torch.inf
    module = nn.Sequential(nn.Upsample(scale_factor=2), layer)
    exact, fused = in_float64(module), models.fuse(module.to(device))
    expected = passes(exact, exact[1].weight, x)
    for ours, theirs in zip(passes(fused, layer.weight, x), expected, strict=True):
        assert_exact(ours, theirs, str(theirs.shape))


def test_the_probes_miss_no_pixel_of_dilated_patches(device, monkeypatch):
    """The rows that read a pixel are no neighbours."""
    choose_by(monkeypatch, lambda _: Choice(Variant("patches", 2)))
    layer, x = with_exact_numbers(nn.Conv2d(1, 4, 3, dilation=(3, 1))), torch.ones(1, 1, 12, 6)
    x[0, 0, 4, 0] = torch.inf
    expected = in_float64(layer)(x.double())
    with torch.no_grad():
        assert_exact(models.fuse(layer.to(device))(x.to(device)), expected, str(layer))


def test_a_nan_travels_on_from_a_conv_without_relu(device, monkeypatch):
    def choose(region):
        return Choice(
            Variant("matmul" if region.conv.is_pointwise else "channels_last", fused=True)
        )

    def forward(m, x, other):
        return (m.main(x) + m.shortcut(other)).relu()

    choose_by(monkeypatch, choose)
    module = net(forward, device, main=nn.Conv2d(4, 16, 3, 1, 1), shortcut=nn.Conv2d(4, 16, 1))
    x, other = (channels_last(randn(2, 4, 3, 3, device=device)) for _ in range(2))
    other[1, 2, 2, 0] = torch.nan
    with torch.no_grad(), bridge.trace() as launches:
        found = models.fuse(module)(x, other)
    assert sum("epilogue_mend" in launch.name for launch in launches) == 2
    assert found.isnan().sum() == 16 and found[1, :, 2, 0].isnan().all()
