"""How many passes a chain takes, where the plainest schedule would move or compute more."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import channels_last, net, randn
from torch import nn

import bridge
import models
from cupy_kernels.reductions.emit.plan import Layout, plan_chain
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.gradient import differentiate
from cupy_kernels.reductions.ir.nodes import Output, Window, dense_strides
from cupy_kernels.reductions.ir.pools import pool_stages
from cupy_kernels.runtime.device import CARDS


def last(shape):
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def backward_plan(build, shape, dtypes):
    b, card = Builder(), CARDS["H100"]
    y = build(b, *(b.input(shape, dtype) for dtype in dtypes))
    chain, layout = b.finish([Output(y, dtypes[0], last(y.shape))]), Layout(last(shape))
    gradient = differentiate(chain, dict.fromkeys(range(len(dtypes)), layout.strides))
    forward = plan_chain(chain, [layout] * len(dtypes), card, gradient.kept)
    kept = [Layout(forward.buffers[slot].strides) for slot in forward.kept]
    layouts = [*[layout] * len(gradient.reads), *kept, Layout(last(y.shape))]
    return plan_chain(gradient.chain, layouts, card)


def residual_block(b, x, skip):
    normalized, _ = b.batch_norm(x, None, None, None, True, 0.1, 1e-5)
    return b.pointwise("relu", b.add(normalized, skip))


@pytest.mark.parametrize(
    ("dtypes", "moved"), [(("bfloat16", "bfloat16"), 7), (("float32", "bfloat16"), 8)]
)
def test_a_residuals_gradient_is_read_back_unless_it_is_narrower(dtypes, moved):
    shape = (32, 64, 28, 28)
    plan = backward_plan(residual_block, shape, dtypes)
    assert sum(plan.buffers[s].shape == shape for step in plan.steps for s in step.slots) == moved


def test_a_gradient_that_is_read_back(device):
    module = net(lambda m, x, y: F.silu(m.norm(x) + y), device, norm=nn.BatchNorm2d(8))
    x, y = (channels_last(randn(4, 8, 24, 24, device=device)) for _ in "xy")
    with bridge.trace() as launches:
        bridge.check(models.fuse(module, strict=True), module, x, y, grad=True)
    assert sum("grad_silu" in name for name in {each.kernel.name for each in launches}) == 1


def test_a_costly_gradient_is_not_computed_for_each_slice_of_a_mean():
    shape = (4, 64, 32, 16, 16)
    plan = backward_plan(lambda b, x: b.softmax(b.mean(x, 2), 1), shape, ["float32"])
    assert [step.summary for step in plan.steps if 4 * 64 * 32 * 256 in spans(plan, step)] == [
        "copy"
    ]


@pytest.mark.parametrize(("mode", "kernels"), [("nearest", 1), ("bilinear", 2)])
def test_a_norm_is_not_computed_for_each_tap_of_a_resize(mode, kernels):
    module = nn.Sequential(nn.BatchNorm2d(4), nn.SiLU(), nn.Upsample(scale_factor=2, mode=mode))
    x = randn(2, 4, 3, 3)
    assert models.explain(module.to(x.device).eval(), x).count("chain_map") == kernels


def spans(plan, step):
    return [plan.buffers[slot].span for slot in step.slots]


@pytest.mark.parametrize(("kernel", "stride", "passes"), [(3, 1, 1), (9, 1, 2), (11, 11, 1)])
def test_only_large_overlapping_windows_are_split(kernel, stride, passes):
    window = Window((kernel,) * 2, (stride,) * 2, (0, 0), (1, 1))
    assert len(pool_stages(window, (2, 3, 128, 128))) == passes


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(9, 1, 4),
        pytest.param(nn.AvgPool2d(11, (1, 2), 5, True, False), marks=pytest.mark.gpu),
        pytest.param(nn.AvgPool2d(11), marks=pytest.mark.gpu),
        pytest.param(nn.MaxPool2d(3, 2, 1, 3), marks=pytest.mark.gpu),
        pytest.param(nn.MaxPool3d((3, 7, 7), 1, (1, 3, 3)), marks=pytest.mark.gpu),
        pytest.param(nn.AvgPool3d(3, 2, 1), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_large_windows_with_ties(pool, device):
    x = torch.randint(8, (2, 3, 13, 24), device=device).float()
    bridge.check(models.fuse(pool, strict=True), pool, x, grad=True)


@pytest.mark.parametrize(
    ("move", "layout"),
    [
        (lambda x: F.pixel_shuffle(x, 2), channels_last),
        pytest.param(lambda x: F.pixel_shuffle(x, 2), torch.clone, marks=pytest.mark.gpu),
        pytest.param(lambda x: F.pixel_unshuffle(x, 2), channels_last, marks=pytest.mark.gpu),
        pytest.param(lambda x: F.channel_shuffle(x, 2), channels_last, marks=pytest.mark.gpu),
    ],
)
def test_a_shuffle_turns_a_short_axis(move, layout, device):
    module = net(lambda m, x: move(x + m.bias), device, bias=(72, 1, 1))
    x = layout(randn(2, 72, 6, 10, device=device))
    bridge.check(models.fuse(module, strict=True), module, x, grad=True)


def test_a_short_turn_may_share_an_axis_with_the_tiles_width(device):
    x = channels_last(randn(12, 4, 2, 6, device=device))
    module = net(lambda m, x: -x.contiguous(), device)
    bridge.check(models.fuse(module, strict=True), module, x, grad=True)


@pytest.mark.parametrize("shape", [(128, 64, 56, 56), (128, 1024, 14, 14), (64, 96, 224, 224)])
def test_a_sweep_leaves_no_last_wave_of_few_blocks(shape):
    sweep, merge, _ = backward_plan(residual_block, shape, ["bfloat16"] * 2).steps
    at_once = 2 * CARDS["H100"].multiprocessors
    assert "__launch_bounds__(THREADS, 2)" in sweep.plan.kernel.source.text
    assert -sweep.plan.grid % at_once < at_once / 4
    assert merge.plan.grid >= shape[1] / 8
