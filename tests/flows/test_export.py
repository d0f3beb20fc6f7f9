"""Every flow exports, saves and loads while its kernels run."""

import io

import pytest
import torch
from torch import nn

import bridge
import models
from models import functional

MASK = [True, False, True, False]


class Call(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, x):
        return self.function(self.module, x)


def both_ways(module):
    return Call(module, lambda module, x: (*module(x), *module.inverse(x)))


def amortized(function, *shapes):
    """A function whose per-sample arguments come from a linear layer."""
    sizes = [torch.Size(shape).numel() for shape in shapes]

    def run(encoder, x):
        parts = zip(encoder(x).split(sizes, -1), shapes, strict=True)
        return function(x, *[part.unflatten(-1, shape) for part, shape in parts])

    return Call(nn.Linear(4, sum(sizes)), run)


def density():
    layers = [*models.SplineFlow(4, 2, layers=3, hidden=[8]).transforms, models.PlanarFlow(4, 2)]
    flow = models.Flow(4, [*layers, torch.distributions.AffineTransform(1.0, 2.0)])
    return Call(flow, lambda flow, x: (flow.log_prob(x, x[0, :2]),))


FLOWS = {
    "planar": lambda: both_ways(models.PlanarFlow(4, 2)),
    "radial": lambda: both_ways(models.RadialFlow(4, 2)),
    "Sylvester": lambda: both_ways(models.SylvesterFlow(4, 2, 1)),
    "affine coupling": lambda: both_ways(models.AffineCoupling(MASK, hidden=[8])),
    "spline coupling": lambda: both_ways(models.SplineCoupling(MASK, hidden=[8])),
    "autoregressive": lambda: both_ways(
        models.Flow(
            4, [models.ActNorm(4), models.MaskedAutoregressive(4, 0, [8]), models.LULinear(4)]
        )
    ).eval(),
    "per-sample planar": lambda: amortized(functional.planar_flow, (2, 4), (2, 4), (2,)),
    "per-sample radial": lambda: amortized(functional.radial_flow, (2, 4), (2,), (2,)),
    "spline": lambda: amortized(functional.rq_spline, (4, 8), (4, 8), (4, 7)),
    "density": density,
}


def step(module, x):
    results = module(x)
    names, weights = zip(*module.named_parameters(), strict=True)
    grads = torch.autograd.grad(sum(result.square().sum() for result in results), weights)
    return tuple(results), dict(zip(names, grads, strict=True))


@pytest.mark.parametrize("make", FLOWS.values(), ids=FLOWS)
def test_a_saved_program_runs_the_kernels_and_trains(device, make):
    module, file = make().to(device), io.BytesIO()
    shapes = [{0: torch.export.Dim("batch", min=2, max=100)}]
    example = (torch.randn(3, 4, device=device),)
    torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), torch.randn(7, 4, device=device)
    with bridge.trace() as launches:
        found = step(loaded, x)
    assert launches
    torch.testing.assert_close(found, step(module, x), rtol=1e-4, atol=1e-4)
