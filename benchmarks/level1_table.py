"""81 tasks of one operation each: 46 that hold no conv, matmul or attention, and 35 convs.

The shapes and operations are those of level 1 of KernelBench (Scaling Intelligence Lab, Stanford;
MIT licence; commit 423217d), and the numbers are its task numbers. The code is our own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = tuple[int, ...]
# Makes one input, from a function that draws a tensor of the task's shape.
Input = Callable[[Callable[[], Tensor]], Tensor]


class Function(nn.Module):
    """A function as a module."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Task(NamedTuple):
    """How to make a module and its inputs."""

    name: str
    make: Callable[[], nn.Module]
    shape: Shape
    inputs: tuple[Input, ...]
    is_conv: bool = False


TASKS: dict[int, Task] = {}


def plain(draw: Callable[[], Tensor]) -> Tensor:
    """As drawn."""
    return draw()


def function(number: int, name: str, shape: Shape, call: Any, *inputs: Input) -> None:
    """Add a task with no parameters."""
    TASKS[number] = Task(name, lambda: Function(call), shape, inputs or (plain,))


def layer(number: int, shape: Shape, kind: type[nn.Module], *args: Any) -> None:
    """Add a task that is one of torch's layers."""
    TASKS[number] = Task(kind.__name__, partial(kind, *args), shape, (plain,))


def conv(
    number: int, shape: Shape, channels: int, kernel: Any, kind: str = "Conv", **options: Any
) -> None:
    """Add a conv, by default with no bias."""
    name = f"{kind}{len(shape) - 2}d"
    make = partial(getattr(nn, name), shape[1], channels, kernel, **{"bias": False, **options})
    TASKS[number] = Task(name, make, shape, (plain,), is_conv=True)


transposed = partial(conv, kind="ConvTranspose")


def _new_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3.0))))


def _exclusive_cumsum(x: Tensor) -> Tensor:
    sums = x.narrow(1, 0, x.size(1) - 1).cumsum(1)
    return torch.cat((torch.zeros_like(x.select(1, 0).unsqueeze(1)), sums), 1)


def _mask(draw: Callable[[], Tensor]) -> Tensor:
    return draw() > 0.5


def _classes(draw: Callable[[], Tensor]) -> Tensor:
    return draw().argmax(1)


def _signs(draw: Callable[[], Tensor]) -> Tensor:
    return torch.where(draw()[0] > 0.5, 1.0, -1.0)


def _probabilities(draw: Callable[[], Tensor]) -> Tensor:
    return draw().softmax(-1)


def _separable() -> nn.Module:
    depthwise = nn.Conv2d(64, 64, 3, padding=1, groups=64, bias=False)
    return nn.Sequential(depthwise, nn.Conv2d(64, 128, 1, bias=False))


WIDE, SQUARE, IMAGES, CUBE = (4096, 393216), (32768, 32768), (112, 64, 512, 512), (128, 4096, 4095)

function(19, "relu", WIDE, torch.relu)
function(20, "leaky_relu", WIDE, F.leaky_relu)
function(21, "sigmoid", WIDE, torch.sigmoid)
function(22, "tanh", WIDE, torch.tanh)
function(23, "softmax", WIDE, lambda x: x.softmax(1))
function(24, "log_softmax", WIDE, lambda x: x.log_softmax(1))
function(25, "swish", WIDE, lambda x: x * x.sigmoid())
function(26, "gelu", WIDE, F.gelu)
function(27, "selu", WIDE, torch.selu)
function(28, "hardsigmoid", WIDE, F.hardsigmoid)
function(29, "softplus", WIDE, F.softplus)
function(30, "softsign", WIDE, lambda x: x / (1 + x.abs()))
function(31, "elu", WIDE, F.elu)
function(32, "hardtanh", WIDE, F.hardtanh)
function(88, "new gelu", (8192, 8192), _new_gelu)

layer(33, (64, 64, 512, 512), nn.BatchNorm2d, 64)
layer(34, IMAGES, nn.InstanceNorm2d, 64)
layer(35, IMAGES, nn.GroupNorm, 8, 64)
function(36, "rms norm", IMAGES, lambda x: x / ((x**2).mean(1, keepdim=True) + 1e-5).sqrt())
function(37, "Frobenius norm", IMAGES, lambda x: x / torch.norm(x, p="fro"))
function(38, "L1 norm", (32768, 65535), lambda x: x / x.abs().mean(1, keepdim=True))
function(39, "L2 norm", (32768, 65535), lambda x: x / torch.norm(x, p=2, dim=1, keepdim=True))
layer(40, (16, 64, 256, 256), nn.LayerNorm, (64, 256, 256))

layer(41, (64, 192, 65536), nn.MaxPool1d, 8, 1, 4, 3)
layer(42, (32, 64, 512, 512), nn.MaxPool2d, 4, 1, 1)
layer(43, (16, 32, 128, 128, 128), nn.MaxPool3d, 3, 2, 1, 3)
layer(44, (64, 128, 65536), nn.AvgPool1d, 8, 1, 4)
layer(45, (16, 64, 2048, 2048), nn.AvgPool2d, 11)
layer(46, (16, 32, 128, 128, 256), nn.AvgPool3d, 3, 2, 1)

function(47, "sum", CUBE, lambda x: x.sum(1, keepdim=True))
function(48, "mean", CUBE, lambda x: x.mean(1))
function(49, "max", CUBE, lambda x: x.max(1)[0])
function(51, "argmax", CUBE, lambda x: x.argmax(1))
function(52, "argmin", CUBE, lambda x: x.argmin(1))
function(53, "min", CUBE, lambda x: x.min(1)[0])

function(89, "cumsum", SQUARE, lambda x: x.cumsum(1))
function(90, "cumprod", SQUARE, lambda x: x.cumprod(1))
function(91, "reverse cumsum", SQUARE, lambda x: x.flip(1).cumsum(1).flip(1))
function(92, "exclusive cumsum", SQUARE, _exclusive_cumsum)
function(93, "masked cumsum", SQUARE, lambda x, mask: (x * mask).cumsum(1), plain, _mask)

function(94, "MSE", SQUARE, lambda x, y: ((x - y) ** 2).mean(), plain, plain)
function(95, "cross-entropy", (32768, 4096), F.cross_entropy, plain, _classes)
function(96, "smooth L1", SQUARE, F.smooth_l1_loss, plain, plain)
function(
    98,
    "KL",
    (16384, 16384),
    lambda p, q: F.kl_div(p.log(), q, reduction="batchmean"),
    _probabilities,
    _probabilities,
)
function(99, "triplet", (32768, 8192), F.triplet_margin_loss, plain, plain, plain)
function(100, "hinge", SQUARE, lambda x, y: (1 - x * y).clamp(min=0).mean(), plain, _signs)

conv(67, (32, 64, 131072), 128, 3)
conv(76, (64, 64, 524280), 128, 3, stride=3, dilation=4)
conv(50, (256, 3, 224, 224), 96, 11, stride=4, padding=2, bias=True)
conv(55, (8, 64, 512, 1024), 128, 3)
conv(56, (8, 64, 512, 256), 128, (5, 7))
conv(62, (8, 32, 512, 512), 64, (5, 9))
conv(63, (16, 16, 1024, 1024), 128, 3)
conv(80, (8, 32, 512, 512), 64, (5, 9), padding=(2, 4), dilation=(2, 3))
conv(82, (16, 64, 512, 512), 64, 3, groups=64)
conv(83, (64, 8, 512, 512), 8, (3, 1), groups=8)
conv(84, (64, 128, 256, 512), 128, 3, groups=128)
conv(85, (32, 128, 128, 256), 128, (3, 7), groups=128)
TASKS[86] = Task("separable Conv2d", _separable, (16, 64, 512, 512), (plain,), is_conv=True)
conv(87, (16, 64, 1024, 1024), 128, 1)
conv(54, (16, 3, 64, 64, 64), 64, 3)
conv(59, (16, 3, 256, 256, 10), 64, (3, 3, 1))
conv(60, (16, 3, 64, 64, 64), 64, (3, 5, 7))
conv(66, (8, 3, 16, 128, 128), 64, (3, 5, 7))

transposed(64, (64, 128, 65536), 128, 3)
transposed(74, (32, 32, 131072), 64, 5, dilation=3)
transposed(79, (16, 32, 131072), 64, 3, stride=2, padding=1, dilation=2)
transposed(57, (8, 64, 1024, 1024), 64, 3)
transposed(65, (8, 64, 512, 512), 64, (3, 7))
transposed(69, (64, 64, 128, 256), 128, (3, 5))
transposed(71, (8, 32, 512, 1024), 32, 3)
transposed(
    75, (16, 32, 128, 256), 64, (3, 5), stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=4
)
transposed(78, (8, 32, 512, 1024), 32, (3, 7), padding=(1, 3))
transposed(81, (16, 32, 64, 128), 64, 3, stride=5, padding=1, dilation=2)
transposed(58, (16, 32, 16, 32, 64), 16, (3, 5, 7))
transposed(61, (8, 48, 64, 64, 64), 48, 3)
transposed(68, (16, 32, 64, 64, 64), 64, (3, 5, 5))
transposed(70, (8, 48, 96, 96, 96), 24, 3)
transposed(
    72, (8, 32, 12, 24, 48), 32, (3, 5, 7), stride=2, padding=(1, 2, 3), output_padding=1, groups=4
)
# Upstream's 4 groups land in an argument that its model ignores.
transposed(73, (4, 32, 32, 64, 128), 32, 3, stride=2, padding=1)
transposed(77, (16, 32, 16, 32, 32), 64, 3, stride=2, padding=1, dilation=2)
