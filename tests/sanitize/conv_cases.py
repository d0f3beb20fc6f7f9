"""The part of the workload that surrounds a posed conv. A case is a function of the device."""

from functools import partial
from unittest import mock

import torch

from bridge.fuser.convs.conv import Conv, Geometry
from bridge.fuser.convs.posed import PosedConv
from bridge.fuser.lower.lazy import dtype_name
from bridge.ops.chain import Executor
from cupy_kernels.convs.pose import Pose
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Node, Output, Window
from tests.sanitize.tensors import BFLOAT, FLOAT, HALF, draw, label


def _instead_of_cudnn(self, cells, weight):
    """Reads both operands, for initcheck, and gives a result with NaNs to mend."""
    cells.cpu(), weight.cpu()
    batch, channels, *positions = self.pose.result_shape
    result = torch.randn(batch, *positions, channels, dtype=cells.dtype)
    result[-1, -1, -1], result[0, 0, 0, 0] = torch.nan, torch.inf
    return result.to(cells.device).movedim(-1, 1)


def posed(transposed, shape, settings, way, layout, dtype, device):
    """A conv with 8 outputs, and then a pool of them. Its weight stays in float32."""
    kernel, stride, padding = ((n,) * (len(shape) - 2) for n in settings)
    geometry = Geometry(stride, padding, (1,) * len(kernel), transposed, (0,) * len(kernel), 1)
    x = draw(shape, device, dtype, layout == "nhwc").detach()
    weight = draw((*((shape[1], 8) if transposed else (8, shape[1])), *kernel), device).detach()
    conv = Conv(geometry, shape, dtype, x.device, tuple(weight.shape), weight.stride(), FLOAT)
    run = PosedConv(conv, Pose(conv.problem, *way), dtype_name(dtype), x.stride())
    with mock.patch.object(PosedConv, "_convolve", _instead_of_cudnn):
        result = run(x, weight)

    b = Builder()
    y = b.input(run.shape, dtype_name(dtype))
    y = Node("interleave", (y,), conv.output_shape, run.phases) if run.phases else y
    results = [b.pointwise("tanh", y), b.max_pool(y, Window((2,), (2,), (1,), (1,)))]
    for output in Executor(b.finish([Output(node, "float32") for node in results]))(result):
        output.cpu()


_ROWS = [
    # transposed, shape, (kernel, stride, padding), (form, fold, flat), layout, dtype
    (False, (2, 3, 4, 5, 19), (3, 1, 1), ("windows", 8, True), "nchw", FLOAT),
    (False, (2, 8, 37, 70), (3, 2, 1), ("copies", 2, False), "nhwc", BFLOAT),
    (False, (2, 4, 16), (3, 1, 0), ("cells", 4, False), "nhwc", FLOAT),
    (True, (2, 3, 3, 4, 5), (3, 2, 1), ("copies", 2, True), "nchw", HALF),
    (True, (2, 4, 5, 7), (4, 2, 1), ("pixels", 1, False), "nhwc", FLOAT),
]

CASES = {label("posed", *row): partial(posed, *row) for row in _ROWS}
