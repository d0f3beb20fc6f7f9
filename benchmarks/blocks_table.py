"""47 conv blocks, each a conv and the chain of operations after it.

The shapes and chains are those of level 2 of KernelBench (Scaling Intelligence Lab, Stanford; MIT
licence; commit 423217d), and the numbers are its task numbers. The code is our own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = tuple[int, ...]


class Block(nn.Module):
    """``chain(self, conv(x))``. Each of `parts` is a parameter's shape, or makes a layer."""

    def __init__(
        self, conv: nn.Module, chain: Callable[..., Tensor], parts: dict[str, Any]
    ) -> None:
        super().__init__()
        self.conv, self.chain = conv, chain
        self.before = nn.Identity()
        for name, part in parts.items():
            setattr(self, name, part() if callable(part) else nn.Parameter(torch.randn(part)))

    def forward(self, x: Tensor) -> Tensor:
        return self.chain(self, self.conv(self.before(x)))


class Task(NamedTuple):
    """How to make a block, and the shape of its input."""

    make: Callable[[], nn.Module]
    shape: Shape


TASKS: dict[int, Task] = {}


def task(
    number: int, shape: Shape, conv: Callable[..., nn.Module], chain: Any, **parts: Any
) -> None:
    """Add a block whose conv fits an input of `shape`."""
    TASKS[number] = Task(lambda: Block(conv(shape), chain, parts), shape)


def conv(channels: int) -> Callable[[Shape], nn.Module]:
    """A conv with a kernel of 3 and no padding."""
    return padded_conv(channels, padding=0)


def padded_conv(channels: int, padding: int) -> Callable[[Shape], nn.Module]:
    """A conv with a kernel of 3."""
    return lambda shape: getattr(nn, f"Conv{len(shape) - 2}d")(shape[1], channels, 3, 1, padding)


def deconv(channels: int, *settings: int, bias: bool = True) -> Callable[[Shape], nn.Module]:
    """A transposed conv: `settings` are its kernel, stride, padding and output padding."""
    return lambda shape: getattr(nn, f"ConvTranspose{len(shape) - 2}d")(
        shape[1], channels, *settings, bias=bias
    )


def _residual_twice(m: Any, x: Tensor) -> Tensor:
    original = x.clone().detach()
    return (x + m.bias + original) * original + original


def _softmax_over_space(m: Any, x: Tensor) -> Tensor:
    batch, channels, depth, height, width = x.shape
    x = torch.softmax(x.clamp(0.0, 1.0).view(batch, channels, -1), dim=2)
    return x.view(batch, channels, depth, height, width) * m.scale


def _pooled_logsumexp(m: Any, x: Tensor) -> Tensor:
    x = x.mean(dim=(2, 3), keepdim=True) + m.bias
    return torch.logsumexp(x, dim=1, keepdim=True).sum(dim=(2, 3)) * 10.0


def _relu_then_hardswish(m: Any, x: Tensor) -> Tensor:
    x = torch.relu(x)
    return x * torch.clamp((x + 3) / 6, 0, 1)


def _at_most(x: Tensor, bound: float) -> Tensor:
    return torch.min(x, torch.tensor(bound, device=x.device))


# fmt: off
task(1, (128, 64, 128, 128), conv(128), lambda m, x: torch.relu(x) + m.bias, bias=(128, 1, 1))
task(2, (128, 64, 128, 128), deconv(64, 3, 2, 1, 1),
     lambda m, x: ((x + m.bias).clamp(0.0, 1.0) * 2.0).clamp(0.0, 1.0) / 2.0, bias=(64, 1, 1))
task(3, (32, 32, 16, 32, 32), deconv(64, 3, 2, 1, 1),
     lambda m, x: F.gelu(F.avg_pool3d(m.norm(x + m.shift), 2)),
     shift=(), norm=partial(nn.LayerNorm, 64))
task(4, (64, 64, 256, 256), conv(128), lambda m, x: F.mish(F.mish(x)))
task(5, (32, 64, 256, 256), deconv(64, 4, 2, 1, 1),
     lambda m, x: torch.tanh(x - m.bias), bias=(64, 1, 1))
task(6, (128, 3, 16, 32, 32), conv(16),
     lambda m, x: m.pool(m.pool(torch.softmax(x, dim=1))), pool=partial(nn.MaxPool3d, 2))
task(8, (128, 8, 16, 64, 64), conv(16),
     lambda m, x: (F.adaptive_avg_pool3d(F.max_pool3d(x / 2.0, 2), 1) + m.bias).sum(dim=1),
     bias=(16, 1, 1, 1))
task(11, (512, 64, 32, 32), deconv(128, 5, 1, 1),
     lambda m, x: m.group_norm(F.max_pool2d(torch.tanh(m.batch_norm(x)), 2)),
     batch_norm=partial(nn.BatchNorm2d, 128), group_norm=partial(nn.GroupNorm, 8, 128))
task(13, (16, 16, 32, 128, 128), deconv(64, 3, 1, 1),
     lambda m, x: torch.tanh(torch.softmax(x.mean(dim=2, keepdim=True) + m.bias, dim=1)) * 2.0,
     bias=(1, 64, 1, 1, 1))
task(16, (128, 64, 128, 128), deconv(64, 3, 2, 1, 1),
     lambda m, x: F.hardtanh(F.mish(x) + 0.5, -1, 1) * 2)
task(17, (128, 64, 128, 128), conv(128),
     lambda m, x: m.norm(x) / 2.0, norm=partial(nn.InstanceNorm2d, 128))
task(19, (128, 64, 256, 256), deconv(64, 3),
     lambda m, x: m.norm(F.gelu(x)), norm=partial(nn.GroupNorm, 8, 64))
task(20, (16, 32, 16, 32, 32), deconv(64, 3, 2, 1, 1), _residual_twice, bias=(64, 1, 1, 1))
task(21, (128, 8, 256, 256), conv(32),
     lambda m, x: m.norm(torch.sigmoid((x + m.bias) * m.scale)),
     bias=(32, 1, 1), scale=(32, 1, 1), norm=partial(nn.GroupNorm, 8, 32))
task(23, (128, 3, 24, 32, 32), conv(24),
     lambda m, x: m.norm(x).mean(dim=[1, 2, 3, 4]), norm=partial(nn.GroupNorm, 8, 24))
task(25, (128, 16, 256, 256), conv(64),
     lambda m, x: torch.min(x, dim=1, keepdim=True)[0].tanh().tanh())
task(31, (128, 64, 128, 128), conv(128),
     lambda m, x: (_at_most(x, 0.5) + m.bias) * 2.0, bias=(128, 1, 1))
task(32, (64, 64, 256, 256), conv(128), lambda m, x: torch.min(x * 2.0, dim=1, keepdim=True)[0])
task(35, (128, 64, 128, 128), conv(128),
     lambda m, x: F.mish(F.max_pool2d(F.hardswish(x - 0.5), 2)))
task(36, (16, 64, 128, 128), deconv(128, 3, 2, 1, 1),
     lambda m, x: F.gelu(x.min(dim=1, keepdim=True)[0].sum(dim=2, keepdim=True)) + m.bias,
     bias=(1, 1, 1))
task(38, (32, 32, 32, 64, 64), deconv(64, 3, 2, 1, 1), _softmax_over_space,
     before=partial(nn.AvgPool3d, 2), scale=(1, 64, 1, 1, 1))
task(42, (16, 64, 512, 512), deconv(128, 3), _pooled_logsumexp, bias=(128, 1, 1))
task(43, (4, 32, 32, 128, 128), padded_conv(64, padding=1),
     lambda m, x: torch.relu(torch.logsumexp(F.max_pool3d(x, 2), dim=1, keepdim=True)))
task(44, (16, 64, 128, 128), deconv(128, 3, 2, 1, 1),
     lambda m, x: (x * 0.5).mean(dim=[2, 3], keepdim=True).mean(dim=[2, 3], keepdim=True))
task(47, (16, 32, 32, 64, 64), conv(64), lambda m, x: torch.tanh(F.mish(x)))
task(48, (128, 3, 16, 64, 64), conv(16),
     lambda m, x: torch.sigmoid(torch.tanh(x * m.scale) * m.bias),
     scale=(16, 1, 1, 1), bias=(16, 1, 1, 1))
task(49, (16, 32, 16, 32, 32), deconv(64, 3, 2, 1, 1),
     lambda m, x: torch.sigmoid(torch.softmax(x, dim=1)))
task(50, (128, 3, 16, 32, 32), deconv(16, 3, 2, 1),
     lambda m, x: (F.avg_pool3d(x * m.scale1, 2) + m.bias) * m.scale2,
     scale1=(), scale2=(), bias=(16, 1, 1, 1))
task(52, (64, 64, 128, 128), conv(128),
     lambda m, x: m.norm(x * torch.tanh(F.softplus(x))), norm=partial(nn.BatchNorm2d, 128))
task(57, (128, 8, 128, 128), conv(64), _relu_then_hardswish)
task(60, (128, 3, 16, 32, 32), deconv(16, 3, 2, 1),
     lambda m, x: F.hardswish(m.norm(torch.sigmoid(x) * x)), norm=partial(nn.GroupNorm, 4, 16))
task(61, (16, 64, 32, 32, 32), deconv(128, 3, bias=False),
     lambda m, x: m.norm(torch.relu(x)), norm=partial(nn.GroupNorm, 8, 128))
task(65, (128, 8, 384, 384), conv(64),
     lambda m, x: torch.sigmoid(F.avg_pool2d(x, 4)).sum(dim=[1, 2, 3]))
task(69, (128, 8, 128, 128), conv(64), lambda m, x: torch.relu(F.hardswish(x)))
task(71, (128, 8, 128, 128), conv(64), lambda m, x: F.leaky_relu(x / 2, 0.01))
task(73, (128, 8, 128, 128), conv(64),
     lambda m, x: m.norm(x) * 2.0, norm=partial(nn.BatchNorm2d, 64))
task(74, (16, 16, 16, 32, 32), deconv(32, 3, 2, 1, 1),
     lambda m, x: F.max_pool3d(F.leaky_relu(F.leaky_relu(x, 0.2) * m.scale, 0.2), 2),
     scale=(32, 1, 1, 1))
task(77, (16, 64, 16, 32, 32), deconv(128, 5),
     lambda m, x: F.adaptive_avg_pool3d(m.norm(x * 2.0), 1), norm=partial(nn.BatchNorm3d, 128))
task(78, (16, 32, 32, 32, 32), deconv(64, 5, 2, 2),
     lambda m, x: F.max_pool3d(F.max_pool3d(x, 2), 3).sum(dim=1, keepdim=True))
task(79, (128, 3, 16, 32, 32), conv(16),
     lambda m, x: torch.max(m.norm(x * m.scale).clamp(-1.0, 1.0) * m.scale, dim=1)[0],
     scale=(16, 1, 1, 1), norm=partial(nn.InstanceNorm3d, 16))
task(82, (128, 8, 256, 256), conv(64),
     lambda m, x: F.max_pool2d(torch.tanh(x) * 2.0 + m.bias, 4), bias=(64, 1, 1))
task(83, (128, 3, 16, 64, 64), conv(16),
     lambda m, x: m.dropout(_at_most(m.norm(x), 0.0).clamp(0.0, 1.0)),
     norm=partial(nn.GroupNorm, 8, 16), dropout=partial(nn.Dropout, 0.2))
task(87, (128, 8, 256, 256), conv(64), lambda m, x: F.mish(x - 0.5 - 0.2))
task(90, (128, 8, 16, 64, 64), conv(64),
     lambda m, x: F.gelu((F.leaky_relu(x, 0.2) + m.bias).clamp(-1.0, 1.0)), bias=(64, 1, 1, 1))
task(91, (128, 64, 64, 64), deconv(128, 4, 2, 1, 1),
     lambda m, x: torch.sigmoid((torch.softmax(x, dim=1) + m.bias) * 2.0), bias=(128, 1, 1))
task(96, (128, 3, 16, 32, 32), deconv(16, 3, 2, 1),
     lambda m, x: F.adaptive_avg_pool3d(F.max_pool3d(x * 0.5, 2), 1).clamp(0, 1))
task(100, (16, 64, 24, 48, 48), deconv(128, 3, 2, 1), lambda m, x: x.clamp(min=-1.0) / 2.0)
# fmt: on
