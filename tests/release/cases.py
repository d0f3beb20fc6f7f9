"""What the stored fixtures hold. Only released names are used, so any release can run this."""

import inspect

import torch
from torch import nn
from torch.distributions import AffineTransform

import bridge
import cupy_kernels
import models

TWICE = """
#ifndef ITEMS
#define ITEMS 1
#endif
__global__ void twice(const float* x, float* y, int n) {
  for (int i = threadIdx.x * ITEMS; i < min(n, (threadIdx.x + 1) * ITEMS); ++i) y[i] = 2 * x[i];
}"""
MASK = [True, False, True, False]


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2))


def _zuko():
    import zuko

    return models.fuse_splines(zuko.flows.NSF(4, transforms=1, hidden_features=[8]))


def _nflows():
    from nflows.transforms import MaskedPiecewiseRationalQuadraticAutoregressiveTransform as Layer

    return models.fuse_splines(Layer(4, 8, num_blocks=1, tails="linear"))


def _flow():
    coupling = models.AffineCoupling(MASK, hidden=[8])
    return models.Flow(4, [models.PlanarFlow(4, 2), AffineTransform(1.0, 2.0), coupling])


def _call(module, x):
    return module(x)


def _log_prob(flow, x):
    return flow.log_prob(x)


ROWS, IMAGES = (3, 4), (2, 4, 6, 6)
# How to make it, the shape of its input, and how to call it.
CASES = {
    "PlanarFlow": (lambda: models.PlanarFlow(4, 2), ROWS, _call),
    "RadialFlow": (lambda: models.RadialFlow(4, 2), ROWS, _call),
    "SylvesterFlow": (lambda: models.SylvesterFlow(4, 2, 1), ROWS, _call),
    "AffineCoupling": (lambda: models.AffineCoupling(MASK, hidden=[8]), ROWS, _call),
    "SplineCoupling": (lambda: models.SplineCoupling(MASK, hidden=[8]), ROWS, _call),
    "Permutation": (lambda: models.Permutation(torch.randperm(4)), ROWS, _call),
    "Flow": (_flow, ROWS, _log_prob),
    "SplineFlow": (lambda: models.SplineFlow(4, layers=3, hidden=[8]), ROWS, _log_prob),
    "FlowTransform": (lambda: models.FlowTransform(models.RadialFlow(4, 2)), ROWS, _call),
    "SplineTransform": (lambda: models.SplineTransform(torch.randn(4, 11)), ROWS, _call),
    "fused": (lambda: models.fuse(block(), strict=True, tune=False), IMAGES, _call),
    "zuko": (_zuko, ROWS, lambda flow, x: flow().log_prob(x)),
    "nflows": (_nflows, ROWS, _call),
}


class Functional(nn.Module):
    def forward(self, x):
        return models.functional.softmax(x, 1)


EXPORTED = {
    "fused_eval": (lambda: models.fuse(block().eval()), IMAGES),
    "fused_train": (lambda: models.fuse(block()), IMAGES),
    "functional": (Functional, ROWS),
    "radial": (lambda: models.RadialFlow(4, 2), ROWS),
}


def tune_twice():
    x = torch.randn(16, device="cpu")
    return bridge.tune(
        bridge.kernel(TWICE, "twice"),
        (x, torch.empty_like(x), 16),
        defines={"ITEMS": [1, 2]},
        launch=lambda n, ITEMS: (1, n // ITEMS),
        reference=lambda x: 2 * x,
        progress=False,
    )


def public_surface():
    """The parameters of each public function, class and method, by qualified name."""
    found = {}
    for package in (bridge, cupy_kernels, models, models.functional):
        for name in package.__all__:
            member, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = _parameters(member)
            for cls in getattr(member, "__mro__", ()):
                if cls.__module__.partition(".")[0] in ("bridge", "cupy_kernels", "models"):
                    for method in [method for method in vars(cls) if not method.startswith("_")]:
                        found[f"{path}.{method}"] = _parameters(getattr(member, method))
    return found


def _parameters(member):
    is_own = inspect.isfunction(member.__init__ if inspect.isclass(member) else member)
    if not is_own:
        return []
    parameters = inspect.signature(member).parameters.values()
    return [str(p.replace(annotation=p.empty)) + f" {p.kind.name}" for p in parameters]
