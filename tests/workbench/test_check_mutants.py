"""bridge.check passes the shipped kernels, and fails each when a fault is seeded into it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import bridge
import models
from bridge.ops.planar_formula import planar_formula
from bridge.ops.radial_formula import radial_formula
from cupy_kernels.runtime import kernel
from cupy_kernels.runtime.source import PACKAGE, override
from models import functional


def draw(device, *shapes):
    """The same numbers on any device."""
    return [torch.randn(shape).to(device) for shape in shapes]


def planar(device):
    z, w, u, b = draw(device, (67, 6), (3, 6), (3, 6), (3,))
    return functional.planar_flow, planar_formula, z, w / 2, u / 2, b, 1e-8, False


def radial(device):
    return functional.radial_flow, radial_formula, *draw(device, (300, 6), (3, 6), 3, 3), False


def coupling(device):
    class ByDefinition(models.AffineCoupling):
        def forward(self, z):
            shift, raw = self.conditioner(z[:, :2]).unflatten(1, (-1, 2)).unbind(-1)
            log_scale = raw / (1 + (raw / torch.tensor(1e-3, dtype=z.dtype).log().item()).abs())
            return torch.cat([z[:, :2], z[:, 2:] * log_scale.exp() + shift], 1), log_scale.sum(1)

    net, mask = torch.nn.Linear(2, 6), [1, 1, 0, 0, 0]
    layers = [kind(mask, net).to(device) for kind in (models.AffineCoupling, ByDefinition)]
    return *layers, *draw(device, (67, 5))


def masked_log_softmax(device):
    (x,) = draw(device, (9, 300))
    x[:, 200:] = -1e9
    return partial(functional.log_softmax, dim=1), partial(F.log_softmax, dim=1), x


def layer_norm(device):
    x, weight, bias = draw(device, (9, 300), 300, 300)
    return functional.layer_norm, F.layer_norm, x, (300,), weight, bias


# The case, the file, a piece of it, what replaces that, and what the report must say. No fault
# reaches outside a tensor, so each is safe on a GPU.
MUTANTS = {
    "a rough tanh": (planar, "flows/planar_layer.cuh", "s < 0.36f", "s < 1.0f", "output"),
    "a dropped term in backward": (
        *(planar, "flows/planar_layer.cuh", "- by_shift * sigmoid(-s)", ""),
        r"grad of input\[2\]: L2",
    ),
    "a sign": (radial, "flows/radial_layer.cuh", "? -sum : sum", "? sum : -sum", r"output\[1\]"),
    "an unwritten last row": (
        *(radial, "flows/radial.cu", "if (real) x.store(y", "if (row + 1 < rows) x.store(y"),
        "6 of 1800 elements were never written",
    ),
    "a write to the input": (
        *(radial, "flows/radial.cu", "if (real) x.store(y + row * DIM);"),
        "if (real) x.store(y + row * DIM), x.store(const_cast<Stored*>(z) + row * DIM);",
        r"input\[0\]: .* were modified",
    ),
    "a lost partial sum": (
        *(radial, "flows/partials.cu", "int slice = 1", "int slice = 2"),
        r"grad of input\[1\]: L2",
    ),
    "no gradient for a parameter": (
        *(coupling, "flows/affine.cuh", "-grad_input : grad.value", "-grad_input : C(0)"),
        r"grad of conditioner\.bias: L2",
    ),
    "no rescaling, beside a mask": (
        masked_log_softmax,
        "include/reducers.cuh",
        *("a.word[TOTAL], scale, leading)", "a.word[TOTAL], Real(scale > 0), leading)"),
        "output: among the elements",
    ),
    "the sample variance": (
        *(layer_norm, "include/reducers.cuh", "/ state.word[COUNT]", "/ (state.word[COUNT] - 1)"),
        "output: L2",
    ),
}


@pytest.mark.parametrize(("case", "file", "old", "new", "message"), MUTANTS.values(), ids=MUTANTS)
def test_a_seeded_fault_is_caught(device, monkeypatch, case, file, old, new, message):
    arguments, path = case(device), PACKAGE / file
    with bridge.trace() as launches:
        bridge.check(*arguments, grad=True)
    # Other tests' kernels read these headers too, and need not be compiled again.
    monkeypatch.setattr(kernel, "live_kernels", lambda: [launch.kernel for launch in launches])
    assert path.read_text().count(old) == 1
    override(str(path), path.read_text().replace(old, new))
    try:
        assert kernel.refresh()
        with pytest.raises(AssertionError, match=message):
            bridge.check(*arguments, grad=True)
    finally:
        override(str(path), None)
        kernel.refresh()
