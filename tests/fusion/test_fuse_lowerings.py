"""Every spelling of every operation fuses, and gives eager's values, dtypes and layouts."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_alike, channels_last, check_fused, net, randn
from torch import nn

import bridge
import models


def in_place_operators(m, x):
    y = x * 1.5
    y += m.b
    y -= 0.5
    y *= m.s
    y /= 3
    y **= 2
    return y


def unpacked(m, x):
    batch, channels, height, width = x.shape
    values, _ = x.view(batch, channels, height, width).max(dim=1)
    return values.reshape(batch, -1) / (height * width)


def by_hand_group_norm(m, x):
    grouped = x.reshape(x.size(0), 2, -1)
    variance, mean = torch.var_mean(grouped, -1, unbiased=False, keepdim=True)
    return ((grouped - mean) * torch.rsqrt(variance + 1e-5)).view_as(x)


def gated(m, x):
    value, gate = (x + m.b).chunk(2, dim=1)
    return value * gate.sigmoid()


# Each entry is a list of expressions, so that one chain checks several.
FUNCTIONS = {
    "operators": lambda m, x: [x + 1, 1 + x, x - m.b, 2 - x, -x, +x * m.s, 3 * x, x / 4, 2 / x],
    "powers": lambda m, x: [x**2, x**3, 2**x, abs(x) ** 0.5, x.abs() ** m.s, x.square()],
    "parameter first": lambda m, x: [
        m.b + x,
        m.b - x,
        m.b * x,
        m.b / x,
        (1 - m.s) * x,
        2 / m.b * x,
    ],
    "torch arithmetic": lambda m, x: [
        *(torch.add(x, m.b, alpha=2), torch.sub(x, 1, alpha=3), torch.subtract(x, m.b)),
        *(torch.multiply(x, other=2), torch.true_divide(x, 3), torch.div(input=x, other=m.b)),
        *(torch.rsub(x, 2), torch.negative(x), torch.addcmul(x, x, m.b, value=0.5)),
    ],
    "in-place operators": in_place_operators,
    "in-place methods": lambda m, x: (x + 1).mul_(2).sub_(m.b).clamp_(-1, 2).neg_().sigmoid_(),
    "in-place functions": lambda m, x: [
        *(F.relu(x + 1, inplace=True), torch.relu_(x - 1), F.leaky_relu_(x * 2, 0.3)),
        *(F.hardtanh_(x * 3, -2, 1), F.elu_(x / 2), F.silu(x * 4, True), torch.tanh_(-x)),
    ],
    "bounds": lambda m, x: [
        *(x.clamp(min=0), x.clamp(max=0.5), torch.clip(x, -1, 1), x.clamp_min(0.1)),
        *(x.clamp_max(m.s), torch.clamp(x, min=-m.b.abs(), max=m.b.abs()), F.relu6(x * 5)),
        *(torch.minimum(x, m.b), x.maximum(m.s), torch.max(x, m.b), x.min(other=m.b)),
    ],
    "constants": lambda m, x: [
        torch.min(x, torch.tensor(0.5, device=x.device)),
        torch.max(x, torch.tensor(0.25)),
        x * torch.tensor([2.0], dtype=x.dtype, device=x.device),
        torch.minimum(x, x.new_tensor(1)) + torch.tensor(3).to(x.device),
        torch.max(x, torch.zeros_like(x)) * torch.full_like(x, 2) + x.new_ones(1),
        x.mean(1, keepdim=True) + torch.ones_like(x),
        x * np.float32(0.5) + math.pi,
        x / (2 * np.sqrt(x.shape[1])) + float(np.log(3)),
    ],
    "elementary": lambda m, x: [x.exp(), x.abs().log(), torch.sqrt(x * x + 1), (x * x + 1).rsqrt()],
    "activations": lambda m, x: [
        *(F.relu(x), F.leaky_relu(x, negative_slope=0.2), F.elu(x, 0.7), F.selu(x), F.gelu(x)),
        *(F.gelu(x, approximate="tanh"), F.silu(x), F.sigmoid(x), torch.special.expit(x * 2)),
    ],
    "more activations": lambda m, x: [
        *(F.tanh(x), F.softplus(x), F.softplus(x, 2, 3), F.mish(x), F.hardswish(x * 3)),
        *(F.hardsigmoid(x * 3), F.hardtanh(x, min_val=-0.5, max_val=0.25)),
    ],
    "residuals": lambda m, x: [x * torch.sigmoid(x) + x, x - x.mean((2, 3), keepdim=True)],
    "sums": lambda m, x: [
        x.sum(),
        x.sum(1),
        torch.sum(x, dim=[2, 3], keepdim=True),
        x.sum(-1).sum(0),
    ],
    "means": lambda m, x: [x.mean(), torch.mean(x, (0, 2, 3)), x.mean(axis=2, keepdims=True)],
    "extrema": lambda m, x: [
        *(x.max(), x.min(1)[0], torch.max(x, dim=-1, keepdim=True).values),
        *(x.amax((2, 3)), torch.amin(x, 1, True)),
    ],
    "spread": lambda m, x: [
        x.var(1),
        x.var((2, 3), correction=0),
        x.std(-1, False, True),
        x.var(False),
    ],
    "softmax": lambda m, x: [F.softmax(x, 1), x.softmax(dim=-1), torch.log_softmax(x, 2)],
    "logsumexp": lambda m, x: [x.logsumexp(1), torch.special.logsumexp(x, (2, 3), keepdim=True)],
    "unpacked": unpacked,
    "views": lambda m, x: [
        torch.flatten(x + m.v.view(1, -1, 1, 1), 2).softmax(2).unflatten(2, x.shape[2:]),
        (x * m.v[None, :, None, None]).amax(3, keepdim=True).squeeze(-1).unsqueeze(0),
        x.clone().detach().flatten(1) + x.contiguous().view(x.size(0), -1),
    ],
    "permutes": lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (4,), m.v).transpose(1, 3) * 2,
    "slices": lambda m, x: [x.relu()[:, 1:, ::2] * 2, x[0] + 1, x[..., -1].tanh()],
    "expanded": lambda m, x: x * x.mean((2, 3), keepdim=True).sigmoid().expand_as(x),
    "gated": gated,
    "casts": lambda m, x: [(x.double() * 2).type_as(x), x.to(x.device, x.dtype) + 1],
    "by hand": by_hand_group_norm,
    "max pools": lambda m, x: [
        *(F.max_pool2d(x, 2), F.max_pool2d(x, (3, 2), 2, 1, ceil_mode=True)),
        torch.max_pool2d(x, [2], [1], dilation=2),
    ],
    "average pools": lambda m, x: [
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 4, ceil_mode=True),
        F.avg_pool2d(x, 2, divisor_override=3),
    ],
    "adaptive pools": lambda m, x: [
        *(F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, (1, 1))),
        *(F.adaptive_avg_pool2d(x, (None, 1)), F.adaptive_max_pool2d(x, (3, 7))),
        F.avg_pool2d(x, x.shape[2:]),
    ],
    "norms": lambda m, x: [
        *(F.group_norm(x, 2, m.v, m.v * 2), F.layer_norm(x, x.shape[1:])),
        *(
            F.instance_norm(x),
            F.batch_norm(x, None, None, m.v, training=True),
            F.rms_norm(x, (7,), eps=1e-6),
        ),
    ],
}

LAYERS = {
    "activations": lambda: nn.Sequential(
        *(nn.ELU(), nn.LeakyReLU(0.2, True), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish()),
        *(
            nn.Softplus(),
            nn.Tanh(),
            nn.Hardtanh(0, 0.7),
            nn.Hardsigmoid(),
            nn.Sigmoid(),
            nn.ReLU6(),
        ),
    ),
    "softmax": lambda: nn.Sequential(nn.Softmax2d(), nn.Flatten(2), nn.LogSoftmax(-1)),
    "pools": lambda: nn.Sequential(nn.MaxPool2d(2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)),
    "1-d pools": lambda: nn.Sequential(
        nn.Flatten(2), nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2), nn.AdaptiveMaxPool1d(1)
    ),
    "3-d pools": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.AvgPool3d(2, 1), nn.MaxPool3d((1, 2, 2))
    ),
    "batch norm": lambda: nn.BatchNorm2d(4, momentum=0.3),
    "batch norm, eval": lambda: nn.BatchNorm2d(4).eval(),
    "batch norm, plain average": lambda: nn.BatchNorm2d(4, momentum=None),
    "batch norm, untracked": lambda: nn.BatchNorm2d(
        4, affine=False, track_running_stats=False
    ).eval(),
    "batch norm of rows": lambda: nn.Sequential(nn.Flatten(0, 2), nn.BatchNorm1d(7)),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "instance norm, eval": lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "instance norm, no batch": lambda: nn.InstanceNorm3d(3, affine=True),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm((6, 7)),
    "rms norm": lambda: nn.RMSNorm(7, eps=1e-6),
    "dropout, eval": lambda: nn.Sequential(
        nn.ReLU(), nn.Dropout(), nn.Dropout2d(), nn.Tanh()
    ).eval(),
}


def build(name):
    if name in FUNCTIONS:
        return net(FUNCTIONS[name], b=(4, 1, 1), s=(), v=(4,))
    return net(lambda m, x: m.layer(x), layer=LAYERS[name.removeprefix("nn ")]())


NAMES = [*FUNCTIONS, *(f"nn {name}" for name in LAYERS)]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(name):
    check_fused(build(name), randn(3, 4, 6, 7), grad=True)


@pytest.mark.parametrize("name", NAMES)
def test_layouts_and_dtypes_are_eagers(name, planning_only):
    module, x = build(name), randn(3, 4, 6, 7)
    fused = models.fuse(module, strict=True)
    layouts = [channels_last(x), x.mT.contiguous().mT, randn(3, 4, 6, 14)[..., ::2]]
    for given in layouts:
        assert_alike(fused(given), module(given))
    for dtype in (torch.bfloat16, torch.float32):
        with torch.autocast(PLACE, torch.bfloat16):
            try:
                expected = module(x.to(dtype))
            except RuntimeError:  # Some ops of eager torch refuse mixed dtypes.
                continue
            assert_alike(fused(x.to(dtype)), expected)


CONVS = {
    "1-d": (lambda: nn.Conv1d(4, 6, 3, 2, 1), (2, 4, 9)),
    "1-d transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 9)),
    "dilated": (lambda: nn.Conv2d(4, 6, (3, 2), (1, 2), (2, 0), (2, 1)), (2, 4, 7, 8)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 7, 8)),
    "same": (lambda: nn.Conv2d(4, 6, 3, padding="same", dilation=2), (2, 4, 7, 8)),
    "valid, no bias": (lambda: nn.Conv2d(4, 6, 1, padding="valid", bias=False), (2, 4, 7, 8)),
    "reflected": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 7, 8)),
    "circular": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), (2, 4, 7, 8)),
    "one channel": (lambda: nn.Conv2d(1, 6, 3, bias=False), (2, 1, 7, 8)),
    "one pixel": (lambda: nn.Conv2d(4, 6, 3, padding=2), (2, 4, 1, 1)),
    "no batch": (lambda: nn.Conv2d(4, 6, 3), (4, 7, 8)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2, dilation=2), (2, 4, 4, 5)),
    "3-d": (lambda: nn.Conv3d(4, 6, 3, padding=1, groups=2), (2, 4, 3, 4, 5)),
    "3-d transposed": (lambda: nn.ConvTranspose3d(4, 6, 2, 2), (2, 4, 2, 3, 3)),
}


@pytest.mark.parametrize("name", CONVS)
def test_convs(name):
    make, shape = CONVS[name]
    module, x = make().to(PLACE), randn(*shape)
    check_fused(module, x, grad=True)
    check_fused(module, channels_last(x))
    if x.ndim > 3:
        memory_format = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        check_fused(module.to(memory_format=memory_format), x)
    check_fused(module.double(), channels_last(x.double()))


def test_a_mask_and_a_number_on_the_cpu_are_operands():
    module = net(lambda m, x, mask: (x * mask + m.shift).relu(), shift=torch.tensor(0.5))
    check_fused(module, randn(2, 3, 4), randn(2, 1, 4) > 0)


def test_std_of_a_constant_has_torchs_gradient():
    x = torch.ones(2, 4, device=PLACE, requires_grad=True)
    models.fuse(net(lambda m, x: x.std(1)), strict=True)(x).sum().backward()
    assert x.grad.eq(0).all()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_padded_average_pool_has_the_right_gradient_in_channels_last(create_graph, device):
    """The reference runs in NCHW, since torch's CUDA kernel for channels_last errs here."""
    pool, x = nn.AvgPool2d(3, 2, 1), randn(2, 4, 7, 9, device=device, requires_grad=True)
    upstream = torch.randn_like(pool(x))
    ours = models.fuse(pool, strict=True)(channels_last(x))
    found = torch.autograd.grad(ours, x, channels_last(upstream), create_graph=create_graph)
    bridge.check_tensors(found[0], torch.autograd.grad(pool(x.double()), x, upstream)[0].double())
