"""One example of each family of kernels, for any batch size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import models
from models import functional


class Call(nn.Module):
    """``function(*inputs, *weights)`` with random weights of the given shapes."""

    def __init__(self, function, *shapes, trained=True):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.requires_grad_(trained)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


class FromContext(nn.Module):
    """A conditioner that takes no memory: the context holds the parameters."""

    def forward(self, kept, context):
        return context


class Family(NamedTuple):
    """``shapes`` are those of one sample of each input."""

    make: Callable[[], nn.Module]
    shapes: list[tuple[int, ...]]
    channels_last: bool = False

    def module(self, device):
        return self.make().to(device)

    def inputs(self, rows, device, dtype=torch.float32):
        drawn = [torch.randn(rows, *shape, dtype=dtype, device=device) for shape in self.shapes]
        return [self.laid_out(tensor).requires_grad_() for tensor in drawn]

    def laid_out(self, tensor):
        is_turned = self.channels_last and tensor.ndim == 4
        return tensor.contiguous(memory_format=torch.channels_last) if is_turned else tensor


def _fused(*layers):
    return lambda: models.fuse(nn.Sequential(*(layer() for layer in layers)), strict=True)


def _transposed_softmax(x):
    return functional.softmax(x, 1)  # channels_last in, contiguous out.


FAMILIES = {
    "planar": Family(lambda: models.PlanarFlow(32, 2), [(32,)]),
    "planar on the tensor cores": Family(lambda: models.PlanarFlow(96, 9), [(96,)]),
    "per-sample planar": Family(
        lambda: Call(functional.planar_flow), [(32,), (2, 32), (2, 32), (2,)]
    ),
    "radial": Family(lambda: models.RadialFlow(32, 2), [(32,)]),
    "per-sample radial": Family(lambda: Call(functional.radial_flow), [(32,), (2, 32), (2,), (2,)]),
    "Sylvester": Family(lambda: models.SylvesterFlow(16, 1, reflections=2), [(16,)]),
    "spline": Family(lambda: Call(functional.packed_rq_spline), [(4,), (4, 23)]),
    "spline with shared knots": Family(
        lambda: Call(
            lambda x, knots: functional.packed_rq_spline(x, knots, event_dims=1),
            (32, 11),
            trained=False,
        ),
        [(32,)],
    ),
    "affine coupling": Family(
        lambda: models.AffineCoupling([0, 1] * 16, FromContext()), [(32,), (32,)]
    ),
    "spline coupling": Family(
        lambda: models.SplineCoupling([0, 1] * 4, FromContext(), bins=4), [(8,), (44,)]
    ),
    "transposed softmax": Family(lambda: Call(_transposed_softmax), [(16, 9, 7)], True),
    "softmax in clusters": Family(lambda: Call(lambda x: functional.softmax(x, 1)), [(40_000,)]),
    "layer norm": Family(
        lambda: Call(lambda x, *affine: functional.layer_norm(x, (256,), *affine), 256, 256),
        [(256,)],
    ),
    "batch norm": Family(_fused(lambda: nn.BatchNorm2d(16), nn.Tanh), [(16, 9, 7)], True),
    "pool": Family(_fused(nn.SiLU, lambda: nn.MaxPool2d(3, 2, 1)), [(4, 12, 14)]),
}


def results_of(module, inputs):
    results = module(*inputs)
    return list(results) if isinstance(results, tuple) else [results]


def gradients_of(module, inputs, results, upstream):
    """The inputs' gradients, followed by the parameters'."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return list(torch.autograd.grad(results, [*inputs, *trained], upstream))


def step(module, inputs):
    """Results and gradients. Each result is its own upstream gradient, so a step repeats."""
    results = results_of(module, inputs)
    values = [result.detach() for result in results]
    return [*values, *gradients_of(module, inputs, results, values)]
