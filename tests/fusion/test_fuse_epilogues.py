"""Batch norm, a residual and ReLU inside torch's conv. On the CPU, that conv's ReLU drops NaN."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from conv_support import NON_FINITE, choose_by, in_float64, names
from fuse_support import channels_last, check_fused, net, randn, steps
from support import assert_compiles
from torch import nn

import bridge
import models
from benchmarks.blocks_measure import randomize
from benchmarks.networks import resnet
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.variants import promising_variants
from cupy_kernels.convs.dims import Dim
from cupy_kernels.convs.epilogue import Folding, mend_plan
from cupy_kernels.convs.pose import Merge, Problem
from cupy_kernels.runtime.device import EMULATED

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fused_wherever_it_can(monkeypatch, planning_only):
    """Takes the last variant with an epilogue: a matmul, or the most groups merged."""

    def choose(region):
        variants = [variant for variant in promising_variants(region) if variant.fused]
        return Choice(variants[-1]) if variants else None

    choose_by(monkeypatch, choose)


def plain(m, x, other):
    return m.norm(m.conv(x)).relu()


def residual(m, x, other):
    return (other + m.norm(m.conv(x))).relu()


BLOCKS = {
    "3x3": (plain, lambda: nn.Conv2d(4, 16, 3, padding=1), (2, 4, 5, 6)),
    "strided in 1-d": (plain, lambda: nn.Conv1d(3, 16, 3, 2, 2, 2, bias=False), (2, 3, 9)),
    "3-d": (residual, lambda: nn.Conv3d(2, 16, (1, 3, 3), padding="same"), (1, 2, 2, 3, 4)),
    "merged": (residual, lambda: nn.Conv2d(8, 16, 3, groups=4), (2, 8, 4, 5)),
    "groups": (plain, lambda: nn.Conv2d(4, 400, 2, groups=2), (1, 4, 3, 3)),
    "matmul": (plain, lambda: nn.Conv2d(8, 16, 1, 2), (2, 8, 4, 5)),
    "no relu": (lambda m, x, _: m.norm(m.conv(x)), lambda: nn.Conv2d(8, 16, 1), (2, 8, 4, 5)),
    "no norm": (lambda m, x, _: m.conv(x).relu(), lambda: nn.Conv2d(4, 16, 2), (2, 4, 4, 5)),
}


def block(name, device, dtype=torch.float32):
    """A pointwise conv follows it in 1-d, where eager's result is never in channels_last."""
    forward, make, shape = BLOCKS[name]
    conv, x = make(), channels_last(randn(*shape, device=device, dtype=dtype))
    rank, width = x.ndim - 2, conv.out_channels
    parts = {"conv": conv, "norm": getattr(nn, f"BatchNorm{rank}d")(width)}
    parts["last"] = nn.Conv1d(width, 2, 1, bias=False) if rank == 1 else nn.Identity()
    module = net(lambda m, x, other: m.last(forward(m, x, other)), device, **parts).to(dtype).eval()
    return module, x, channels_last(torch.randn_like(conv(x)))


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(each, marks=gpu) for each in (torch.bfloat16, torch.float16))],
)
@pytest.mark.parametrize("name", BLOCKS)
def test_infinities_and_nans_stand_where_torch_has_them(name, dtype, device):
    module, x, other = block(name, device, dtype)
    with torch.no_grad(), bridge.trace() as launches:
        fused = check_fused(module, x, other)
    assert {"fold_weights", "epilogue_mend"} <= names(launches)

    rng, norm = random.Random(name), module.norm
    for tensor in (x, other, module.conv.weight, norm.running_mean, norm.weight, norm.bias):
        # What an infinite gamma gives differs between torch's own kernels.
        for value in [torch.nan] if tensor is norm.weight else NON_FINITE:
            kept = tensor.detach().clone()
            for _ in range(2):
                tensor.data[tuple(map(rng.randrange, tensor.shape))] = value
            exact = in_float64(module)(x.cpu().double(), other.cpu().double()).detach()
            with torch.no_grad():
                found = fused(x, other).cpu()
            tolerance = (
                max(1e-4, 8 * torch.finfo(dtype).eps) * exact.nan_to_num(0, 0, 0).abs().max()
            )
            torch.testing.assert_close(
                found.double(), exact, rtol=0, atol=tolerance, equal_nan=True
            )
            tensor.data.copy_(kept)


@pytest.mark.parametrize("settings", [(3, 1, 0), (5, 2, 2), (4, 1, 3)])
def test_the_probes_miss_no_pixel(settings, device):
    module = nn.Sequential(nn.Conv2d(4, 16, *settings), nn.ReLU()).to(device)
    x = channels_last(randn(7 * 8, 4, 7, 8, device=device))
    x[:, 1].flatten(1).diagonal().fill_(torch.nan)  # Each sample has it in another pixel.
    with torch.no_grad(), bridge.trace() as launches:
        found = models.fuse(module)(x)
    assert "epilogue_mend" in names(launches)
    assert torch.equal(found.isnan().cpu(), in_float64(module)(x.cpu().double()).isnan())


def test_an_infinity_meets_a_tap_that_folding_has_made_zero(device):
    module, x, other = block("no relu", device)
    module.conv.weight.data[3, 2], module.norm.weight.data[3] = 1e-30, 1e-30
    x[1, 2, 0, 0] = torch.inf
    with torch.no_grad():
        assert models.fuse(module)(x, other)[1, 3, 0, 0] == torch.inf


def test_no_weight_is_ever_stale(device):
    """On a GPU, the later calls replay a CUDA graph."""
    module, x, other = block("3x3", device)
    fused, (conv, norm) = models.fuse(module), (module.conv, module.norm)
    optimiser = torch.optim.SGD(module.parameters(), 0.01)

    def train():
        module.train()(x, other).sum().backward()
        optimiser.step(), module.eval()

    changes = [
        train,
        lambda: module.load_state_dict(randomize(copy.deepcopy(module)).state_dict()),
        lambda: conv.weight.data.neg_(),
        lambda: norm.running_var.data.mul_(2),
        lambda: setattr(norm.bias, "data", torch.randn_like(norm.bias)),
        lambda: setattr(norm, "eps", 0.5),
    ]
    for change in changes:
        change()
        exact = in_float64(module).to(device)(x.double(), None)
        for _ in range(4):
            with torch.no_grad():
                bridge.check_tensors(fused(x, other), exact, module(x, other))


def test_a_network_folds_all_weights_in_one_launch_and_keeps_nans(device):
    module = randomize(resnet((2, 1), 16, 10).eval()).to(device)
    x = channels_last(randn(2, 3, 8, 8, device=device))
    fused = models.fuse(module)
    x[1, 0, 5, 5] = torch.nan
    with torch.no_grad(), bridge.trace() as launches:
        found = fused(x)
        exact = in_float64(module)(x.cpu().double()).to(device)
        bridge.check_tensors(found[0], exact[0], module(x)[0])
    assert found.isnan().all(1).tolist() == [False, True]
    assert sum("fold_weights" in launch.name for launch in launches) == 1
    mends = [launch for launch in launches if "epilogue_mend" in launch.name]
    # Each residual comes with the notes of the conv that made it, a shortcut's conv included.
    residuals = [launch.sizes[5:7] for launch in mends if launch.sizes[5]]
    assert len(residuals) == 2 and all(notes for _, notes in residuals)


def test_a_nan_travels_on_through_the_residuals(device):
    def forward(m, x, other):
        return (m.second(x) + (m.first(x) + other).relu()).relu()

    module = net(forward, device, first=nn.Conv2d(4, 16, 1), second=nn.Conv2d(4, 16, 1))
    x, other = (channels_last(randn(2, width, 3, 3, device=device)) for width in (4, 16))
    other[1, 7, 2, 0] = torch.nan
    check_fused(module, x, other)


def test_many_weights_and_mixed_dtypes(device):
    layers = [(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(34)]
    module = randomize(nn.Sequential(*(each for three in layers for each in three))).to(device)
    for conv, _, _ in layers:
        nn.init.orthogonal_(conv.weight, gain=1.4)
    x = channels_last(randn(2, 16, 2, 2, device=device))
    with torch.no_grad(), torch.autocast(device, torch.bfloat16), bridge.trace() as launches:
        ours, eager = models.fuse(module.eval())(x), module(x)
    bridge.check_tensors(ours, in_float64(module).to(device)(x.double()), eager)
    assert sum("fold_weights" in launch.name for launch in launches) == 2


OPERANDS = {
    "a vector with gaps": lambda m, x: (m.conv(x) * m.wide[::2]).relu(),
    "taps out of order": lambda m, x: F.conv2d(x, m.conv.weight.mT, m.conv.bias).relu(),
    "computed": lambda m, x: F.conv2d(x, m.last.permute(0, 3, 1, 2) * m.wide[:16, None]).relu(),
    "bias computed later": lambda m, x: (m.conv(x) + m.wide.sum(1, True).cumsum(0)[:16]).relu(),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_weights_and_vectors_in_any_layout(name, device):
    parts = {"conv": nn.Conv2d(3, 16, 3), "wide": (32, 1, 1), "last": (16, 3, 3, 3)}
    module, x = (
        net(OPERANDS[name], device, **parts),
        channels_last(randn(2, 3, 4, 5, device=device)),
    )
    with torch.no_grad(), bridge.trace() as launches:
        check_fused(module, x, strict=False)
    assert "fold_weights" in names(launches)


NO_EPILOGUE = {
    "statistics of the batch": lambda m, x: m.training_norm(m.conv(x)).relu(),
    "along the width": lambda m, x: (m.conv(x) + m.vector).relu(),
    "added to itself": lambda m, x: ((y := m.conv(x)) + y).relu(),
    "output kept": lambda m, x: ((y := m.conv(x)).relu(), y),
    "broadcast residual": lambda m, x: (m.conv(x) + x[:, :1, 2:, 2:]).relu(),
}


@pytest.mark.parametrize("name", NO_EPILOGUE)
def test_other_chains_stay_ours(name, device):
    parts = {"vector": (16,), "training_norm": nn.BatchNorm2d(16)}
    module = net(NO_EPILOGUE[name], device, conv=nn.Conv2d(3, 16, 3), **parts)
    x = channels_last(randn(2, 3, 18, 18, device=device))
    check_fused(module, x)
    with torch.no_grad():
        assert any("relu" in line for line in steps(module, x)[0])


def test_the_kernels_compile():
    merge = Merge(Problem(1, 8, 8, (Dim(),) * 3, False, "bfloat16"), 1)
    assert_compiles(Folding(merge, 2, "float32", (None,) * 5, 0.0).kernel)
    assert_compiles(mend_plan(merge, "float32", True, EMULATED).kernel)
