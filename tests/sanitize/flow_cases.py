"""The flows' part of the workload. A case is a function of the device.

Row counts are odd, so that the last tile is ragged. The workload plans for one multiprocessor, so
the larger counts send blocks round their loops again, where a missing barrier shows.
"""

from functools import partial

import torch
from torch import nn

import models
from bridge.ops.flow_description import Affine
from models import functional
from tests.described import CIRCULAR_SPLINE, NFLOWS_SPLINE, ZUKO_AFFINE, ZUKO_SPLINE, Described
from tests.sanitize.tensors import BFLOAT, DOUBLE, FLOAT, HALF, both_ways, draw, label


def planar(dim, layers, rows, dtype, weights, inverse, device):
    shapes = (layers, dim), (layers, dim), (layers,)
    tensors = draw((rows, dim), device, dtype), *(draw(s, device, weights) for s in shapes)
    flow = partial(functional.planar_flow, inverse=inverse)
    both_ways(flow, *tensors)
    with torch.no_grad():
        flow(*tensors)[0].cpu()


def planar_strided(dim, rows, device):
    """Rows that start off a 128-bit boundary, and columns that are not neighbours."""
    weights = [draw(shape, device) for shape in ((2, dim), (2, dim), (2,))]
    both_ways(functional.planar_flow, draw(rows * dim + 1, device)[1:].view(rows, dim), *weights)
    both_ways(functional.planar_flow, draw((dim, rows), device).T, *weights)


def _vectors(batch, layers, dim, dtype, aligned, device):
    count = torch.Size(batch).numel() * layers * dim
    return draw(count + (not aligned), device, dtype)[-count:].view(*batch, layers, dim)


def planar_per_sample(dim, batch, dtype, weights, aligned, inverse, device):
    w, u = (_vectors(batch, 3, dim, weights, aligned, device) for _ in range(2))
    z, b = draw((*batch, dim), device, dtype), draw((*batch, 3), device, weights)
    both_ways(partial(functional.planar_flow, inverse=inverse), z, w, u, b)


def radial(dim, layers, rows, batch, dtype, weights, inverse, device):
    """``batch`` is that of the weights: empty if they are shared."""
    center = _vectors(batch, layers, dim, weights, len(batch) < 2, device)
    alpha, beta = (draw((*batch, layers), device, weights) for _ in range(2))
    z = draw((*(batch or [rows]), dim), device, dtype)
    both_ways(partial(functional.radial_flow, inverse=inverse), z, center, alpha, beta)


def sylvester(dim, reflections, rows, dtype, weights, inverse, device):
    shapes = [(2, dim, dim), (2, dim, dim), (2, dim), (2, reflections, dim)]
    tensors = [draw(shape, device, weights) for shape in shapes if 0 not in shape]
    z = draw((rows, dim), device, dtype)
    both_ways(partial(functional.sylvester_flow, inverse=inverse), z, *tensors)


def spline(shape, event_dims, bins, layout, convention, dtype, weights, inverse, device):
    options = {"inverse": inverse, "convention": convention, "event_dims": event_dims}
    x, sizes = draw(shape, device, dtype), (bins, bins, bins - 1)
    if layout == "packed":
        packed = draw((*shape, sum(sizes)), device, weights)
        both_ways(partial(functional.packed_rq_spline, **options), x, packed)
        return
    if layout == "separate":
        groups = [draw((*shape, size), device, weights) for size in sizes]
    else:
        groups = [draw((size, *shape), device, weights).movedim(0, -1) for size in sizes]
    both_ways(partial(functional.rq_spline, **options), x, *groups)


class FromContext(nn.Module):
    """A conditioner that launches nothing: the context holds the parameters."""

    def forward(self, kept, context):
        return context


def coupling(shape, mask_shape, bins, convention, dtype, weights, inverse, device):
    """Two layers in a flow: the first permutes, and writes the second's kept features."""
    mask = (torch.arange(torch.Size(mask_shape).numel()) % 2).view(mask_shape)
    layer = partial(models.SplineCoupling, bins=bins, convention=convention)
    first, second = ((layer if bins else models.AffineCoupling)(mask, FromContext()) for _ in "12")
    permutation = models.Permutation(torch.randperm(shape[1]), len(mask_shape))
    flow = models.Flow(shape[1:], [first, permutation, second]).to(device)
    x = draw(shape, device, dtype)
    parameters = draw((shape[0], first.outputs, *shape[2:]), device, weights)
    both_ways(flow.inverse if inverse else flow, x, parameters)


WHOLE_FLOWS = {
    "masked": lambda: Described(7, 3).made(ZUKO_AFFINE, (90, 41), "tanh").permuted().lu(),
    "residual": lambda: Described(4, 2).residual_made(ZUKO_SPLINE, 18, "gelu"),
    "gated": lambda: Described(5, 70).gated_coupling(NFLOWS_SPLINE, 21).constant(CIRCULAR_SPLINE),
    "two nets": lambda: Described(141).two_nets(Affine(), 213).scaled(Affine("raw")),
}


def whole_flow(name, rows, dtype, inverse, device):
    kernel, _, *tensors = WHOLE_FLOWS[name]().case(device, rows, inverse, not inverse, dtype)
    both_ways(kernel, *[tensor.requires_grad_(tensor.numel() > 0) for tensor in tensors])


_TABLE = {
    whole_flow: [
        # flow, rows, dtype, inverse
        ("masked", 13, FLOAT, False),
        ("masked", 37, FLOAT, True),
        ("masked", 19, DOUBLE, True),
        ("residual", 21, FLOAT, True),
        ("gated", 67, FLOAT, False),
        ("two nets", 29, FLOAT, True),
    ],
    planar: [
        # dim, layers, rows, dtype, the weights' dtype, inverse
        (1, 2, 37, FLOAT, FLOAT, False),
        (2, 3, 4099, FLOAT, FLOAT, False),
        (2, 3, 1031, HALF, HALF, True),
        (7, 2, 1031, FLOAT, FLOAT, True),
        (8, 32, 1031, FLOAT, FLOAT, False),
        (32, 8, 1031, FLOAT, FLOAT, False),
        (32, 8, 1031, BFLOAT, BFLOAT, False),
        (32, 2, 33_001, FLOAT, FLOAT, True),
        (32, 300, 37, FLOAT, FLOAT, False),
        (50, 3, 261, DOUBLE, DOUBLE, False),
        (128, 16, 261, BFLOAT, FLOAT, False),
        (256, 3, 261, FLOAT, FLOAT, False),
        (1024, 4, 67, FLOAT, FLOAT, False),
        (4099, 2, 131, FLOAT, FLOAT, False),
        (4096, 2, 7, DOUBLE, DOUBLE, True),
        (32768, 2, 3, BFLOAT, FLOAT, False),
        # On the tensor cores: a padded chunk, an odd dim, and a block alone on its multiprocessor.
        (40, 11, 1031, FLOAT, FLOAT, True),
        (83, 25, 523, HALF, HALF, False),
        (1000, 9, 131, FLOAT, FLOAT, False),
    ],
    planar_strided: [(32, 261)],
    planar_per_sample: [
        # dim, batch, dtype, the weights' dtype, aligned, inverse
        (3, (8301,), FLOAT, FLOAT, True, False),
        (32, (37,), BFLOAT, FLOAT, True, True),
        (40, (3, 5), HALF, HALF, False, False),
        (1030, (37,), FLOAT, FLOAT, True, True),
        (200, (7,), DOUBLE, DOUBLE, True, False),
    ],
    radial: [
        # dim, layers, rows, the weights' batch, dtype, the weights' dtype, inverse
        (2, 3, 1031, (), FLOAT, FLOAT, False),
        (32, 10, 261, (), BFLOAT, FLOAT, True),
        (2050, 2, 67, (), FLOAT, FLOAT, False),
        (300, 2, 7, (), DOUBLE, DOUBLE, True),
        (7, 9, 0, (37,), FLOAT, FLOAT, False),
        (520, 2, 0, (3, 5), HALF, HALF, True),
    ],
    sylvester: [
        # dim, reflections, rows, dtype, the weights' dtype, inverse
        (3, 0, 4099, FLOAT, FLOAT, False),
        (16, 2, 1031, BFLOAT, FLOAT, True),
        (30, 3, 261, DOUBLE, DOUBLE, False),
        (64, 0, 8301, HALF, HALF, False),
        (70, 1, 131, FLOAT, FLOAT, True),
    ],
    spline: [
        # shape, event_dims, bins, layout, convention, dtype, the parameters' dtype, inverse
        ((261,), 0, 8, "packed", "nflows", FLOAT, FLOAT, False),
        ((37, 5), 1, 2, "packed", "zuko", BFLOAT, BFLOAT, True),
        ((37, 5), 1, 5, "separate", "zuko", FLOAT, HALF, False),
        ((3, 301), 1, 8, "separate", "nflows", DOUBLE, DOUBLE, True),
        ((2, 7, 301), 2, 4, "strided", "nflows", HALF, HALF, False),
        ((131,), 0, 64, "packed", "nflows", FLOAT, FLOAT, True),
    ],
    coupling: [
        # shape, the mask's shape, bins (0: affine), convention, dtypes, inverse
        ((261, 5), (5,), 0, "zuko", FLOAT, FLOAT, False),
        ((37, 6), (6,), 8, "zuko", FLOAT, BFLOAT, True),
        ((2, 4301), (4301,), 4, "nflows", FLOAT, FLOAT, False),
        ((3, 4, 9, 7), (4, 1, 1), 0, "zuko", HALF, HALF, True),
        ((3, 2, 5, 7), (2, 5, 7), 3, "nflows", DOUBLE, DOUBLE, False),
    ],
}

CASES = {
    label(case.__name__, *row): partial(case, *row) for case, rows in _TABLE.items() for row in rows
}
