"""The generated kernels' part of the workload. A case is a function of the device.

Chains are built directly, so that no conv has to run under the tools.
"""

from functools import partial, reduce

import torch

import bridge
from bridge.launch import DTYPE_NAME
from bridge.ops import scan as scans
from bridge.ops.casts import Casts
from bridge.ops.chain import Executor
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.maps import MAPS, IndexMap, Resampling
from cupy_kernels.reductions.ir.nodes import Output, Window, dense_strides
from cupy_kernels.reductions.ir.pointwise import LOSSES, POINTWISE, TESTS
from models import functional
from tests.sanitize.tensors import BFLOAT, DOUBLE, FLOAT, HALF, both_ways, draw, label


def _output(node, dtype, layout):
    order = [0, *range(2, len(node.shape)), 1] if layout == "nhwc" else None
    return Output(node, DTYPE_NAME[dtype], dense_strides(node.shape, order))


def _window(rank, kernel, stride, padding, dilation=1, **options):
    return Window(*((n,) * rank for n in (kernel, stride, padding, dilation)), **options)


def _pixel_shuffle(b, x):
    """Four phases of channels become the pixels of an image twice the size."""
    n, c, h, w = x.shape
    phases = b.permute(b.reshape(x, (n, 2, 2, c // 4, h, w)), (0, 3, 4, 1, 5, 2))
    return b.pointwise("tanh", b.reshape(phases, (n, c // 4, 2 * h, 2 * w)))


def _every_map(b, x):
    """The last dim grows by three, or for a flip stays."""
    size = x.shape[3]
    outputs = dict.fromkeys(MAPS, size + 3) | {"flip": size, "windows": 2 * (size + 3)}
    maps = [Resampling(kind, (IndexMap(3, size, n, 2),)) for kind, n in outputs.items()]
    return reduce(b.add, (b.reduce("sum", b.resample(x, each), 3) for each in maps))


def _resize_and_cat(b, x):
    maps = tuple(IndexMap(dim, x.shape[dim], 2 * x.shape[dim] + 1) for dim in (2, 3))
    return b.cat([b.resample(x, Resampling(kind, maps)) for kind in ("linear", "nearest")], 1)


EPILOGUES = {
    "mish": lambda b, x: b.pointwise("mish", x),
    "softmax": lambda b, x: b.softmax(x, 1),
    "spatial softmax": lambda b, x: b.softmax(x, (2, 3)),
    "group norm": lambda b, x: b.pointwise("silu", b.group_norm(x, 2, None, None, 1e-5)),
    "mean": lambda b, x: b.mean(x, (2, 3)),
    "max": lambda b, x: b.reduce("max", x, 1),
    "min": lambda b, x: b.reduce("min", x, 1),
    "extremes": lambda b, x: b.sub(*(b.reduce(r, x, range(4)) for r in ("max_all", "min_all"))),
    "max pool": lambda b, x: b.max_pool(x, _window(2, 3, 2, 1, ceil_mode=True)),
    "dilated pool": lambda b, x: b.max_pool(x, _window(1, 2, 3, 1, dilation=2)),
    "avg pool": lambda b, x: b.avg_pool(x, _window(3, 3, 2, 1, count_include_pad=False)),
    "pool, softmax": lambda b, x: b.softmax(b.avg_pool(x, _window(2, 2, 2, 0)), 1),
    "pixel shuffle": _pixel_shuffle,
    "every map": _every_map,
    "resize, cat": _resize_and_cat,
}


def epilogue(name, shape, source, result, dtype, device):
    """A bias and then ``name``, as after a conv: backward may write over the input."""
    x = draw(shape, device, dtype, source == "nhwc")
    bias = draw((shape[1], *[1] * (len(shape) - 2)), device, dtype)
    b = Builder()
    y = EPILOGUES[name](b, b.add(*(b.input(t.shape, DTYPE_NAME[dtype]) for t in (x, bias))))
    both_ways(Executor(b.finish([_output(y, dtype, result)]), private=(0,)), x, bias)


def batch_norm(shape, source, result, dtype, device):
    b = Builder()
    x, *vectors = (
        b.input(shape, DTYPE_NAME[dtype]),
        *(b.input(shape[1:2], "float32") for _ in "1234"),
    )
    y, updates = b.batch_norm(x, vectors[:2], *vectors[2:], True, 0.1, 1e-5)
    output = _output(b.pointwise("relu", y), dtype, result)
    chain = b.finish([output], updates, [b.input((), "int64")])
    mean, variance, weight, bias = (draw(shape[1], device) for _ in vectors)
    state = mean.detach(), variance.detach()
    x, count = draw(shape, device, dtype, source == "nhwc"), torch.tensor(0).to(device)
    both_ways(Executor(chain), x, *state, weight, bias, count)


def every_pointwise_op(device):
    b = Builder()
    y = b.input((301,), "float32")
    for name, row in POINTWISE.items():
        y = b.pointwise(name, y, *(b.scalar(n) for n in range(1, row.arity)))
    both_ways(Executor(b.finish([Output(y, "float32")])), draw(301, device))


def masks_and_losses(device):
    b = Builder()
    x, mask = b.input((2, 24, 9, 11), "float32"), b.input((2, 24, 9, 11), "bool")
    y = b.pointwise("where", mask, b.pointwise("sigmoid", x), 0.5)
    for name in ("binary_cross_entropy", "logistic_loss", "huber"):
        y = b.pointwise(name, y, *[0.5] * (LOSSES[name].arity - 1))
    test = mask
    for name, row in TESTS.items():
        test = b.pointwise(name, test, *[x] * (row.arity - 1))
    first, last = (b.reduce(name, y, 1) for name in ("argmax", "argmin"))
    positions = b.pointwise("class_index", b.pointwise("maximum", first, last), 24, -100)
    outputs = [Output(b.reduce("prod", y, 1), "float32"), Output(test, "bool")]
    run = Executor(b.finish([*outputs, Output(positions, "int64")]))
    given = draw(x.shape, device, FLOAT, True)
    both_ways(lambda x: run(x, (given > 0).contiguous())[:1], given)


def scan(op, shape, dim, dtype, device):
    masks = [draw(shape, device) > 0] if op == "masked_cumsum" else []
    run, options = getattr(scans, f"{op}_op"), scans.Options(dim, False, scans.DTYPES.index(dtype))
    both_ways(lambda x: run([x, *masks], options), draw(shape, device, dtype))


def casts(dtype, device):
    weights = [draw(shape, device) for shape in ((70, 5, 3, 3), (7,), (3, 700))]
    strides = [dense_strides((70, 5, 3, 3), (0, 2, 3, 1)), (1,), (700, 1)]
    both_ways(lambda *given: Casts(given, dtype, strides)(given), *weights)


def reduction(name, shape, dim, dtype, device):
    both_ways(lambda x: [getattr(functional, name)(x, dim)], draw(shape, device, dtype))


def norm(name, shape, dtype, device):
    x, weight = draw(shape, device, dtype), draw(shape[-1], device, dtype)
    both_ways(lambda x, weight: [getattr(functional, name)(x, shape[-1:], weight)], x, weight)


def misaligned(device):
    both_ways(lambda x: [functional.softmax(x, 1)], draw(1 + 37 * 64, device)[1:].view(37, 64))


def wide_index(device):
    """Two rows that lie 2^31 elements apart. Only they are ever written."""
    x = torch.empty_strided((2, 72), (2**31, 1), dtype=BFLOAT, device=device)
    for row in range(2):
        x[row].copy_(torch.randn(72, dtype=BFLOAT))
    both_ways(lambda x: [functional.logsumexp(x, 1)], x.requires_grad_())


def elementwise(device):
    source = "template <class T> __device__ T gate(T x, T a) { return x * tanh(a * x); }"
    x, a = (draw(shape, device).requires_grad_() for shape in ((37, 21), (37, 1)))
    bridge.elementwise(source, "gate")(x, a).sum().backward()


_TABLE = {
    epilogue: [
        # what follows the bias, shape, the input's layout, the output's, dtype
        ("mish", (2, 20, 9, 15), "nhwc", "nchw", FLOAT),
        ("mish", (2, 16, 61, 63), "nhwc", "nchw", FLOAT),
        ("mish", (2, 16, 43, 46), "nhwc", "nchw", HALF),
        ("mish", (2, 32, 67, 69), "nhwc", "nchw", HALF),
        ("mish", (2, 3, 37, 41), "nchw", "nhwc", DOUBLE),
        ("mish", (3, 40, 6, 12), "nhwc", "nhwc", BFLOAT),
        ("softmax", (3, 20, 5, 7), "nhwc", "nchw", FLOAT),
        ("softmax", (3, 70, 5, 7), "nchw", "nchw", BFLOAT),
        ("spatial softmax", (2, 8, 40, 41), "nhwc", "nchw", FLOAT),
        ("group norm", (3, 8, 23, 23), "nhwc", "nchw", FLOAT),
        ("mean", (2, 24, 17, 19), "nhwc", "nchw", HALF),
        ("max", (2, 20, 5, 7), "nhwc", "nchw", FLOAT),
        ("min", (2, 300, 3, 3), "nchw", "nchw", FLOAT),
        ("extremes", (2, 5, 3, 3), "nchw", "nchw", FLOAT),
        ("max pool", (2, 8, 25, 24), "nhwc", "nchw", FLOAT),
        ("max pool", (2, 32, 9, 23), "nhwc", "nhwc", BFLOAT),
        ("max pool", (2, 3, 16, 40), "nchw", "nchw", FLOAT),
        ("dilated pool", (2, 3, 50), "nchw", "nchw", HALF),
        ("avg pool", (2, 4, 5, 6, 3), "nhwc", "nhwc", FLOAT),
        ("pool, softmax", (2, 16, 13, 12), "nhwc", "nchw", BFLOAT),
        ("pixel shuffle", (2, 32, 9, 11), "nhwc", "nchw", FLOAT),
        ("every map", (2, 4, 3, 5), "nhwc", "nhwc", FLOAT),
        ("resize, cat", (2, 8, 5, 7), "nhwc", "nhwc", BFLOAT),
    ],
    batch_norm: [
        ((3, 12, 17, 19), "nhwc", "nchw", FLOAT),
        ((5, 6, 24, 24), "nchw", "nchw", BFLOAT),
    ],
    every_pointwise_op: [()],
    masks_and_losses: [()],
    casts: [(HALF,), (BFLOAT,)],
    scan: [
        ("cumsum", (37, 7), 1, HALF),
        ("cumsum", (70001,), 0, DOUBLE),
        ("masked_cumsum", (3, 600), 1, BFLOAT),
        ("cumprod", (2, 300, 5), 1, FLOAT),
    ],
    elementwise: [()],
    reduction: [
        ("softmax", (7, 1100), 1, FLOAT),
        ("softmax", (3, 16384), 1, HALF),
        ("softmax", (3, 40_001), 1, FLOAT),
        ("log_softmax", (2, 131_072), 1, BFLOAT),
        ("log_softmax", (2, 270_001), 1, FLOAT),
        ("logsumexp", (3001, 6), 0, DOUBLE),
        ("sum", (6, 5001), 1, FLOAT),
        ("mean", (70_001,), 0, FLOAT),
        ("amax", (2, 300, 9), 1, FLOAT),
        ("amin", (37, 3), 1, HALF),
    ],
    norm: [
        ("layer_norm", (261, 1024), FLOAT),
        ("layer_norm", (3, 50_000), FLOAT),
        ("rms_norm", (70, 33), DOUBLE),
    ],
    misaligned: [()],
    wide_index: [()],
}

CASES = {
    label(case.__name__, *row): partial(case, *row) for case, rows in _TABLE.items() for row in rows
}
