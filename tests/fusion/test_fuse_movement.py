"""Cats, pads, flips, rolls, shuffles, resizes and adaptive pools, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_same, channels_last, check_fused, net, randn, steps
from torch import nn

import bridge
import models


def shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def resize(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


# Each takes (2, 8, 5, 6).
MOVES = {
    "cat": lambda x: torch.cat([x, x.tanh(), x.mean(1, True)], 1),
    "cat of one twice": lambda x: torch.cat([x, x], -1),
    "cat of cats": lambda x: torch.cat([torch.cat([x, -x]), x * x]),
    "cat of many": lambda x: torch.cat([x * k for k in range(1, 11)], 2),
    "cat of dtypes": lambda x: torch.cat([x.double(), x], 1).float(),
    "stack": lambda x: torch.stack([x, x.exp()], 1),
    "stack last": lambda x: torch.stack([x, -x, x.sum(0, True).expand_as(x)], -1),
    "pad": lambda x: F.pad(x, (1, 2, 0, 3), value=0.3),
    "pad and crop": lambda x: F.pad(x, (-1, 2, 1, -2, 4, 0, 0, 1)),
    "reflect": lambda x: F.pad(x, (5, 4, 1, 0), "reflect"),
    "replicate": lambda x: F.pad(x, (7, 1, 0, 3, 1, 1), "replicate"),
    "replicate one": lambda x: F.pad(x.mean(3, True), (2, 1, 1, 0), "replicate"),
    "circular": lambda x: F.pad(x, (6, 2, 1, 5), "circular"),
    "pad, pool": lambda x: F.max_pool2d(F.pad(x, (0, 1, 1, 1), value=-torch.inf), 3, 2),
    "resize, pad": lambda x: F.pad(F.interpolate(x, scale_factor=2), (1, 1, 2, 0), "reflect"),
    "pad, resize": lambda x: F.interpolate(F.pad(x, (0, 0, 1, 1, 2, 0)), (9, 9), mode="bilinear"),
    "flip": lambda x: x.flip(0, -1) + torch.flip(x, [1]) * x.fliplr(),
    "roll": lambda x: torch.roll(x, (2, -7, 1), (2, 3, -2)),
    "roll flat": lambda x: x.roll(7),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(F.pad(x, (0, 0, 1, 0)), 3),
    "channel shuffle": lambda x: F.channel_shuffle(x, 4),
    "shuffle unit": lambda x: shuffle(torch.cat([x.chunk(2, 1)[0], x.chunk(2, 1)[1].tanh()], 1)),
    "nearest twice": resize("nearest", scale_factor=2),
    "nearest": resize("nearest", size=(13, 4)),
    "nearest by factors": resize("nearest", scale_factor=(1.7, 0.6)),
    "nearest-exact": resize("nearest-exact", size=(3, 17)),
    "bilinear twice": resize("bilinear", scale_factor=2),
    "bilinear, odd channels": lambda x: F.interpolate(x[:, :3] + 1, (23, 8), mode="bilinear"),
    "bilinear": resize("bilinear", size=(41, 4)),
    "bilinear by factors": resize("bilinear", scale_factor=(0.5, 2.7)),
    "bilinear recomputed": resize("bilinear", scale_factor=1.7, recompute_scale_factor=True),
    "bilinear corners": resize("bilinear", size=(1, 15), align_corners=True),
    "bilinear from one": lambda x: F.interpolate(x.mean((2, 3), True), (3, 4), mode="bilinear"),
    "linear": lambda x: F.interpolate(x.flatten(2), 47, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[:, None], (5, 7, 12), mode="trilinear"),
    "area": resize("area", size=(3, 4)),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (7, 4)),
    "adaptive average to a row": lambda x: F.adaptive_avg_pool2d(x, (1, 4)),
    "adaptive average 3-d": lambda x: F.adaptive_avg_pool3d(x, (3, 2, 3)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    "adaptive max up": lambda x: F.adaptive_max_pool2d(x, (8, 2)),
}
LAYOUTS = {"contiguous": torch.Tensor.contiguous, "channels_last": channels_last}


def check_moves(names, layout, device):
    def forward(m, x):
        return [MOVES[name](x + m.bias) * 2 for name in names]

    x = LAYOUTS[layout](randn(2, 8, 5, 6, device=device))
    check_fused(net(forward, device, bias=(8, 1, 1)), x, grad=True)


def test_plans_and_formulas():
    names = list(MOVES)
    for start in range(0, len(names), 10):
        check_moves(names[start : start + 10], "channels_last", PLACE)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MOVES)
def test_kernels(name, layout, device):
    check_moves([name], layout, device)


def test_every_index_map_in_one_kernel(device):
    def forward(m, x):
        pads = [F.pad(x, (4, 3), mode) for mode in ("reflect", "replicate", "circular")]
        modes = ("nearest", "nearest-exact", "linear", "area")
        resized = [F.interpolate(x, 12, mode=mode) for mode in modes]
        others = [F.pad(x, (-1, 8), value=2.0), F.interpolate(x, 12, None, "linear", True)]
        return sum(k * y for k, y in enumerate([*pads, *resized, *others], 1))

    x = channels_last(randn(2, 8, 5, device=device))
    bridge.check(models.fuse(module := net(forward, device), strict=True), module, x, grad=True)


def test_pieces_are_written_in_place_and_whole_packs_move(device):
    def forward(m, x):
        pooled = F.adaptive_max_pool2d(x.flip(2), (3, 4))
        return torch.cat([x.tanh(), F.interpolate(pooled, x.shape[2:], mode="bilinear")], 1)

    module, x = net(forward, device), channels_last(randn(2, 8, 5, 6, device=device))
    bridge.check(models.fuse(module, strict=True), module, x, grad=True)
    text = models.explain(module, x, source=True)
    assert "SCATTERED>" not in text and "chain_map_copy" not in text


def test_a_run_of_cats_may_repeat_itself_and_runs_under_a_compiler():
    def forward(m, x):
        for _ in range(4):
            x = torch.cat([x, x[:, :2], x.tanh()] if x.shape[1] > 4 else [x, x], 1)
        return x * 2

    module, x = net(forward), randn(2, 2, 3)
    fused = check_fused(module, x, grad=True)
    with torch.inference_mode():
        assert_same(fused(x), module(x))
    bridge.check(torch.compile(fused, fullgraph=True, backend="aot_eager"), module, x, grad=True)


def test_the_pieces_of_a_split_share_one_backward():
    module = net(lambda m, x: (lambda a, b, c: a * b + c)(*x.tanh().chunk(3, 1)))
    x = randn(2, 6)
    assert steps(module, x)[1] == ["chunk: a view"]
    check_fused(module, x, grad=True)


class Dense(nn.Module):
    """A dense block, as a list of features or as a cat of the last cat."""

    def __init__(self, spelling, layers=3):
        super().__init__()
        self.spelling, self.stem = spelling, nn.Conv2d(3, 8, 1, bias=False)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(8 * k), nn.SiLU(), nn.Conv2d(8 * k, 8, 1, bias=False))
            for k in range(1, layers + 1)
        )

    def forward(self, x):
        features = [joined := self.stem(x)]
        for layer in self.layers:
            features.append(layer(joined))
            pieces = {
                "list": features,
                "append": [joined, features[-1]],
                "prepend": [features[-1], joined],
            }
            joined = torch.cat(pieces[self.spelling], 1)
        return joined.tanh()


@pytest.mark.parametrize(("spelling", "layers"), [("list", 9), ("append", 3), ("prepend", 3)])
def test_a_run_of_cats_shares_one_tensor(spelling, layers):
    module, x = Dense(spelling, layers).to(PLACE), randn(2, 3, 4, 4)
    assert sum("later cats share" in step for step in steps(module, x)[1]) == layers
    check_fused(module, x, grad=True)


def torch_ops(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


def test_a_dense_block_leaves_torch_no_copy_and_no_sum(device):
    module, x = Dense("list").to(device), channels_last(randn(2, 3, 4, 4, device=device))
    fused = models.fuse(module, strict=True, graphs=False)
    bridge.check(fused, module, x, grad=True, repeatable=False)
    fused(x)  # Tracing calls torch too.
    called = torch_ops(lambda: torch.autograd.grad(fused(x).sum(), list(module.parameters())))
    assert not {"aten::cat", "aten::add", "aten::add_"} & called


@pytest.mark.parametrize("order", [1, 2])
def test_a_chain_adds_the_gradients_of_a_value_with_several_readers(order, device):
    def forward(m, x):
        skip = m.stem(x).tanh()
        return (m.left(skip) * m.right(skip) + skip).tanh()

    parts = {name: nn.Conv2d(4, 4, 1, bias=False) for name in ("stem", "left", "right")}
    module, x = net(forward, device, **parts), channels_last(randn(2, 4, 3, 3, device=device))
    fused, weights = models.fuse(module, graphs=False), list(module.parameters())

    def gradients(side, x):
        found = torch.autograd.grad(side(x).sum(), weights, create_graph=order == 2)
        return (
            torch.autograd.grad(sum(g.square().sum() for g in found), weights)
            if order == 2
            else found
        )

    for _ in range(3):  # The last is replayed.
        eager = gradients(module, x)
        assert_same(gradients(fused, x), eager)
    if order == 1:
        assert not {"aten::add", "aten::add_"} & torch_ops(lambda: gradients(fused, x))


@pytest.mark.parametrize("shape", [(2, 4, 1, 1), (2, 1, 3, 3)])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_result_that_fits_both_layouts_passes_for_eagers(device, shape, is_last):
    def forward(m, x):
        normalized = x.softmax(0)
        return normalized, m.conv(normalized.tanh()), m.conv(normalized)

    conv = nn.Conv2d(shape[1], shape[1], 3, padding=1, bias=False)
    module, x = net(forward, device, conv=conv), randn(*shape, device=device)
    x = x.clone(memory_format=torch.channels_last) if is_last else x
    with torch.no_grad():
        for ours, eager in zip(models.fuse(module)(x), module(x), strict=True):
            torch.testing.assert_close(ours, eager)
            assert F.pad(ours, (1, 0)).stride() == F.pad(eager, (1, 0)).stride()
