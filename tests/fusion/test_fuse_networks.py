"""Whole networks: ResNets, a U-Net, pretrained weights, and training from one seed."""

import copy
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_alike, channels_last, check_fused, net, randn, steps
from torch import nn

import bridge
import models
from benchmarks.blocks_measure import randomize
from benchmarks.networks import UNet, resnet


@pytest.fixture(scope="module")
def timm():
    """timm's models. They need no torchvision, which has no build for a torch without CUDA here."""
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return pytest.importorskip("timm")
    absent = mock.MagicMock()
    absent.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    names = [f"torchvision{part}" for part in parts]
    sys.modules.update(dict.fromkeys(names, absent))
    try:
        return pytest.importorskip("timm")
    finally:
        for name in names:
            del sys.modules[name]


def assert_stays_in_channels_last(module, x, others):
    """Only the input and the output change layout, and only `others` are left to torch."""
    chains, in_torch = steps(module, x)
    assert all(line.endswith("channels_last") for line in chains[:-1])
    assert not any(line.startswith("change of layout") for line in chains[1:])
    left = {
        line.split()[0].strip(":")
        for line in in_torch
        if "a conv" not in line and "a view" not in line
    }
    assert left == others


@pytest.mark.long
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_timm_resnets_fuse_whole(name, timm):
    module, x = randomize(timm.create_model(name)).to(PLACE), randn(2, 3, 64, 64)
    assert_stays_in_channels_last(module.eval(), x, {"linear"})
    check_fused(module, x, strict=False)


def test_pretrained_resnet_gives_the_same_logits(timm):
    try:
        module = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    check_fused(module.eval().to(PLACE), randn(2, 3, 224, 224), strict=False)


@pytest.mark.parametrize(
    ("make", "others"),
    [(lambda: resnet((2, 1), 8, 10), {"linear"}), (lambda: UNet((8, 16, 32)), set())],
    ids=["ResNet", "U-Net"],
)
def test_networks_train_in_channels_last(make, others):
    module, x = randomize(make()).to(PLACE), randn(4, 3, 32, 32)
    assert_stays_in_channels_last(module, x, others)
    # In float64, no rounding moves a value across a kink of one of the many ReLUs.
    check_fused(copy.deepcopy(module).double(), x.double(), strict=False, grad=True)
    fused = check_fused(module, channels_last(x), strict=False)
    with torch.autocast(PLACE, torch.bfloat16):
        assert_alike(fused(x), module(x))


def test_a_conditioned_block_that_upsamples_stays_in_channels_last():
    def forward(m, x, time):
        skip = m.stem(x)
        h = m.down(F.silu(m.norm1(skip)))
        scale, shift = m.embed(F.silu(time))[:, :, None, None].chunk(2, dim=1)
        h = F.interpolate(F.silu(m.norm2(h) * (1 + scale) + shift), scale_factor=2)
        h = h.float()  # As CUDA's autocast has it anyway.
        return m.head(F.pad(torch.cat([h, skip], 1), (1, 0, 0, 1)))

    convs = {"stem": nn.Conv2d(3, 8, 1), "down": nn.Conv2d(8, 8, 2, 2), "head": nn.Conv2d(16, 3, 3)}
    norms = {"norm1": nn.GroupNorm(2, 8), "norm2": nn.GroupNorm(2, 8)}
    module = net(forward, **convs, **norms, embed=nn.Linear(5, 16))
    inputs = randn(2, 3, 8, 8), randn(2, 5)
    check_fused(module, *inputs, strict=False, grad=True)
    assert sum(line.startswith("change of layout") for line in steps(module, *inputs)[0]) == 1
    with torch.autocast(PLACE, torch.bfloat16):
        assert_alike(models.fuse(module)(*inputs), module(*inputs))
        large = [line for line in steps(module, *inputs)[0] if "channels_last" in line]
    assert not any("float32" in line for line in large)


def train(side, images, labels, epochs):
    optimizer = torch.optim.SGD(side.parameters(), lr=0.1, momentum=0.8)
    losses = []
    for _ in range(epochs):
        for x, y in zip(images.split(50), labels.split(50), strict=True):
            loss = F.cross_entropy(side(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses)


def test_digits_train_alike_fused_and_unfused():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=PLACE)[:, None] / 16
    labels = torch.tensor(digits.target, device=PLACE)
    order = torch.randperm(len(labels))
    images, labels = images[order], labels[order]
    eager = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2, 1)),
        *(nn.Conv2d(8, 8, 2), nn.GroupNorm(2, 8), nn.GELU(), nn.Flatten(), nn.Linear(128, 10)),
    ).to(PLACE)
    fused, exact = models.fuse(copy.deepcopy(eager)), copy.deepcopy(eager).double()
    ours = train(fused, images[:1500], labels[:1500], epochs=2)
    theirs = train(eager, images[:1500], labels[:1500], epochs=2)
    bridge.check_tensors(ours, train(exact, images[:1500].double(), labels[:1500], 2), theirs)
    with torch.no_grad():
        guesses = [side.eval()(images[1500:]).argmax(1) for side in (fused, eager)]
    assert guesses[0].equal(guesses[1])
    assert (guesses[0] == labels[1500:]).float().mean() > 0.85
