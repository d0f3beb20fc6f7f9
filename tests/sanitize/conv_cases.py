"""The part of the workload that surrounds a posed conv. A case is a function of the device."""

import dataclasses
from functools import partial
from unittest import mock

import torch

from bridge.fuser.convs.bands import BandedConv
from bridge.fuser.convs.conv import Conv, Geometry
from bridge.fuser.convs.flipped import FlippedConv
from bridge.fuser.convs.fused import FoldWeights, FusedConv
from bridge.fuser.convs.posed import MergedConv, PosedConv
from bridge.fuser.convs.rewrite import upsampling_pose
from bridge.fuser.convs.taps import TapsConv
from bridge.fuser.convs.upsampled import Upsampled
from bridge.fuser.convs.weight_gradients import PosedGradient
from bridge.fuser.lower.lazy import dtype_name
from bridge.ops.chain import Executor
from cupy_kernels.convs.bands import Bands
from cupy_kernels.convs.epilogue import Folding
from cupy_kernels.convs.pose import Merge, Pose
from cupy_kernels.convs.taps import Taps
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Node, Output, Window
from tests.sanitize.tensors import BFLOAT, FLOAT, HALF, draw, label


def _spoiled(shape, *operands):
    """Stands for cuDNN: reads the operands, for initcheck, and gives a result with NaNs to mend."""
    for operand in operands:
        if operand is not None:
            operand.cpu()
    batch, channels, *positions = shape
    result = torch.randn(batch, *positions, channels, dtype=operands[0].dtype)
    result[-1, -1], result.view(-1)[0] = torch.nan, torch.inf
    return result.to(operands[0].device).movedim(-1, 1)


def _instead_of_cudnn(self, *operands):
    shape = self.pose.result_shape if isinstance(self, PosedConv) else self.conv.output_shape
    return _spoiled(shape, *operands)


def _conv(transposed, shape, settings, layout, dtype, device, groups=1):
    """A conv with 8 outputs in each group, its input, and its weight, which stays in float32."""
    kernel, stride, padding = ((n,) * (len(shape) - 2) for n in settings)
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    geometry = Geometry(stride, padding, ones, transposed, zeros, groups)
    channels = (shape[1], 8) if transposed else (8 * groups, shape[1] // groups)
    x = draw(shape, device, dtype, layout == "nhwc").detach()
    weight = draw((*channels, *kernel), device).detach()
    conv = Conv(geometry, shape, dtype, x.device, tuple(weight.shape), weight.stride(), FLOAT)
    return conv, x, weight


def posed(transposed, shape, settings, way, layout, dtype, device):
    """A posed conv, and then a pool of its outputs."""
    conv, x, weight = _conv(transposed, shape, settings, layout, dtype, device)
    run = PosedConv(conv, Pose(conv.problem, *way), dtype_name(dtype), x.stride())
    with mock.patch.object(PosedConv, "_convolve", _instead_of_cudnn):
        result = run(x, weight)

    b = Builder()
    y = b.input(run.shape, dtype_name(dtype))
    y = Node("interleave", (y,), conv.output_shape, run.phases) if run.phases else y
    results = [b.pointwise("tanh", y), b.max_pool(y, Window((2,), (2,), (1,), (1,)))]
    for output in Executor(b.finish([Output(node, "float32") for node in results]))(result):
        output.cpu()


def merged(transposed, shape, settings, dtype, device):
    conv, x, weight = _conv(transposed, shape, settings, "nhwc", dtype, device, groups=6)
    with mock.patch.object(MergedConv, "_convolve", _instead_of_cudnn):
        MergedConv(conv, Merge(conv.problem, 3))(x, weight).cpu()


def flipped(shape, settings, dtype, device):
    conv, x, weight = _conv(True, shape, settings, "nhwc", dtype, device, groups=2)
    weight[0, 0] = torch.inf
    with mock.patch.object(Conv, "__call__", lambda _, *given: _spoiled(conv.output_shape, *given)):
        FlippedConv(conv)(x, weight).cpu()


def weight_gradient(transposed, shape, settings, way, dtype, device):
    conv, x, _ = _conv(transposed, shape, settings, "nhwc", dtype, device)
    grad = draw(conv.output_shape, device, dtype, True).detach()

    def instead_of_cudnn(geometry, cells, folded, posed_shape):
        return _spoiled(posed_shape, cells, folded)

    with mock.patch("bridge.fuser.convs.weight_gradients.weight_gradient", instead_of_cudnn):
        PosedGradient(conv, Pose(conv.problem, *way))(x, grad).cpu()


def upsampled(shape, dtype, device):
    """A conv of pixels that repeat, forward and to the gradient of these."""
    conv, _, weight = _conv(False, shape, (3, 1, 1), "nhwc", dtype, device)
    x = draw((*shape[:2], shape[2] // 2, shape[3] // 3), device, dtype, True).detach()
    run = PosedConv(conv, upsampling_pose(conv, (2, 3)), dtype_name(dtype), x.stride())
    with mock.patch.object(PosedConv, "_convolve", _instead_of_cudnn):
        run(x, weight).cpu()
    grad, gradient = _spoiled(conv.output_shape, x), _spoiled(x.shape, x)
    with (
        mock.patch.object(Upsampled, "_window_sums", lambda self, padded: padded),
        mock.patch("bridge.fuser.convs.upsampled.gradients", lambda *_: [gradient]),
    ):
        Upsampled(conv, (2, 3))(grad, x, weight).cpu()


def epilogue(shape, settings, groups, dtype, device):
    """One launch folds the weight as it is and in channels_last. The convs then add a residual."""
    conv, x, weight = _conv(False, shape, settings, "nhwc", dtype, device, groups)
    weights = weight, weight.contiguous(memory_format=torch.channels_last)
    mean, variance = draw((2, len(weight)), device, dtype).detach().exp()
    vectors = (None, dtype_name(dtype), dtype_name(dtype), None, None)
    merge = Merge(conv.problem, groups)
    foldings = [Folding(merge, 2, "float32", vectors, 1e-5)] * 2
    x[-1, 0, -1, -1] = mean[1] = torch.nan
    folded = FoldWeights(conv, foldings)(weights[0], mean, variance, weights[1], mean, variance)
    run = FusedConv(conv, foldings[0], relu=True, as_matmul=False)
    with mock.patch.object(FusedConv, "_convolve", _instead_of_cudnn):
        first = run(x, weight, *folded[:3], _spoiled(conv.output_shape, x))
        run(x, weight, *folded[3:], first, folded[2]).cpu()


def taps(shape, by_rows, dtype, device):
    conv, x, weight = _conv(False, shape, (3, 1, 1), "nhwc", dtype, device)
    pose = Taps(conv.problem, by_rows)
    with mock.patch.object(TapsConv, "_convolve", lambda _, *xs: _spoiled(pose.parts_shape, *xs)):
        TapsConv(conv, pose)(x, weight).cpu()


def bands(shape, dtype, device):
    conv, x, weight = _conv(False, shape, (3, 1, 1), "nhwc", dtype, device, groups=shape[1])
    conv = dataclasses.replace(conv, weight_shape=(shape[1], *conv.weight_shape[1:]))
    pose = Bands(conv.problem)
    with mock.patch.object(BandedConv, "_convolve", lambda _, *x: _spoiled(pose.result_shape, *x)):
        BandedConv(conv, pose)(x, weight[: shape[1]]).cpu()


_ROWS = [
    # transposed, shape, (kernel, stride, padding), (form, fold, flat), layout, dtype
    (False, (2, 3, 4, 5, 19), (3, 1, 1), ("windows", 8, True), "nchw", FLOAT),
    (False, (2, 8, 37, 70), (3, 2, 1), ("copies", 2, False), "nhwc", BFLOAT),
    (False, (2, 4, 16), (3, 1, 0), ("cells", 4, False), "nhwc", FLOAT),
    (True, (2, 3, 3, 4, 5), (3, 2, 1), ("copies", 2, True), "nchw", HALF),
    (True, (2, 4, 5, 7), (4, 2, 1), ("pixels", 1, False), "nhwc", FLOAT),
    (False, (2, 3, 9, 11), (7, 2, 3), ("blocks", 1, False), "nchw", FLOAT),
]
_OTHERS = [
    (merged, False, (2, 12, 5, 7), (3, 2, 1), FLOAT),
    (merged, True, (2, 6, 2, 3, 4), (2, 2, 0), BFLOAT),
    (flipped, (2, 8, 3, 5), (3, 2, 1), BFLOAT),
    (flipped, (2, 6, 3, 5), (3, 1, 1), BFLOAT),
    (weight_gradient, False, (2, 3, 9, 12), (5, 2, 2), ("blocks", 2, False), FLOAT),
    (weight_gradient, True, (1, 1, 3, 3), (2, 1, 0), ("patches", 2, False, 2), FLOAT),
    (taps, (2, 5, 4, 7), True, HALF),
    (taps, (2, 3, 2, 3, 5), False, FLOAT),
    (bands, (2, 8, 3, 70), BFLOAT),
    (bands, (2, 16, 5), FLOAT),
    (upsampled, (2, 3, 6, 12), FLOAT),
    (epilogue, (2, 8, 5, 7), (3, 1, 1), 1, BFLOAT),
    (epilogue, (2, 6, 5, 7), (2, 2, 0), 3, FLOAT),
]

CASES = {label("posed", *row): partial(posed, *row) for row in _ROWS}
CASES |= {label(case.__name__, *row): partial(case, *row) for case, *row in _OTHERS}
