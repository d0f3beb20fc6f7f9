"""What the kernels of a chain give for each op, and at kinks, ties, NaNs and subnormals."""

import functools

import pytest
import torch
import torch.nn.functional as F

import bridge
import models
from cupy_kernels.reductions.ir.pointwise import POINTWISE
from tests.chain_support import executor, window
from tests.fuse_support import Net

NUMBERS = {"hardtanh": (-1.0, 3.0), "leaky_relu": (0.2,), "elu": (1.5,), "softplus": (2.0, 6.0)}
NUMBERS |= {"celu": (1.5,), "hardshrink": (1.0,), "softshrink": (1.0,), "threshold": (1.0, 2.0)}
POSITIVE = {(name, 0) for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow")}


def in_torch(name, *operands):
    if name == "gelu_tanh":
        return F.gelu(*operands, approximate="tanh")
    if name == "prelu":
        return F.prelu(operands[0][None], operands[1])[0]
    return (getattr(torch, name, None) or getattr(F, name))(*operands)


def every_op(apply, tensors):
    """One result for each op, each from its own operands."""
    operands = iter(tensors)
    return [
        apply(
            name,
            next(operands),
            *(NUMBERS.get(name) or [next(operands) for _ in range(row.arity - 1)]),
        )
        for name, row in POINTWISE.items()
    ]


def operands_of_every_op(make):
    return [
        make(name, position)
        for name, row in POINTWISE.items()
        for position in range(1 if name in NUMBERS else row.arity)
    ]


def in_kernels(tensors):
    """Every op. A factor of one that all operands share puts many ops in each kernel."""

    def build(b, one, *nodes):
        return every_op(b.pointwise, [b.mul(node, one) for node in nodes])

    one = torch.ones_like(tensors[0])
    return functools.partial(executor(build, [one, *tensors]), one)


@pytest.mark.long  # With a GPU, its kernels take long to compile.
def test_every_pointwise_op(device):
    def make(name, position):
        x = 3 * torch.randn(301, device=device)
        if name in ("asin", "acos", "atanh", "erfinv", "acosh"):
            return x.abs() + 1.1 if name == "acosh" else 0.99 * x.sin()
        return x.abs() + 0.1 if (name, position) in POSITIVE | {("xlogy", 1)} else x

    tensors = operands_of_every_op(make)
    bridge.check(in_kernels(tensors), lambda *t: tuple(every_op(in_torch, t)), *tensors, grad=True)


def test_kinks_ties_and_nans_are_as_in_torch(device):
    points = torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0, torch.nan], device=device)
    grid = torch.cartesian_prod(points, points, points)[:-1].T.contiguous()
    grid = torch.cat([grid, grid[:, :86]], 1)
    tensors = operands_of_every_op(lambda name, position: grid[position].clone().requires_grad_())
    ours = in_kernels(tensors)(*tensors)
    theirs = every_op(in_torch, tensors)
    for name, actual, expected in zip(POINTWISE, ours, theirs, strict=True):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=name)
    # What a gradient is at a NaN differs between torch's own back ends.
    real = ~grid.isnan().any(0)
    grads = [torch.autograd.grad(y, tensors, [real.float()] * len(y)) for y in (ours, theirs)]
    for name, actual, expected in zip(operands_of_every_op(lambda *n: n), *grads, strict=True):
        torch.testing.assert_close(actual[real], expected[real], equal_nan=True, msg=str(name))


def test_max_pool_keeps_nan_and_gives_the_first_tie_the_gradient(device):
    x = torch.tensor([[[2.0, 2, 1, 1, torch.nan, 3]]], device=device, requires_grad=True)
    (y,) = executor(lambda b, x: b.max_pool(x, window(3, 3, 0, rank=1)), [x])(x)
    y.sum().backward()
    assert y[0, 0, 0] == 2 and y[0, 0, 1].isnan()
    assert x.grad.flatten().tolist() == [1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("reducer", ["max", "min"])
def test_max_along_a_dim_keeps_nan_and_gives_the_first_tie_the_gradient(device, reducer):
    sign = 1 if reducer == "max" else -1
    x = (sign * torch.tensor([[2.0, 2, 1], [1, torch.nan, 3]], device=device)).requires_grad_()
    (y,) = executor(lambda b, x: b.reduce(reducer, x, 1), [x])(x)
    y.sum().backward()
    assert y[0] == 2 * sign and y[1].isnan()
    assert x.grad.tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    "reduce", [torch.max, torch.min, torch.amax, torch.amin], ids=lambda f: f.__name__
)
@pytest.mark.parametrize("values", [[1, torch.nan, 2, torch.nan], [2, -1, 2, -1]], ids=str)
def test_an_extremum_of_all_elements_has_eagers_gradient(device, reduce, values):
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    ours, theirs = models.fuse(Net(lambda m, x: reduce(x)), strict=True), reduce
    (expected,) = torch.autograd.grad(theirs(x), x)
    for create_graph in (False, True):  # The second goes by the formula.
        (found,) = torch.autograd.grad(ours(x), x, create_graph=create_graph)
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_subnormals_are_kept(device):
    def apply(pointwise, softmax, x, tiny):
        smooth = [pointwise(name, x) for name in ("sigmoid", "exp", "silu", "mish")]
        exact = [pointwise(name, tiny) for name in ("relu", "sqrt", "rsqrt", "log", "tanh")]
        return [*smooth, softmax(x, 0), pointwise("mul", tiny, 0.5), *exact]

    x = torch.tensor([-88.5, -88, -87.5, 0], device=device)
    tiny = torch.tensor([1e-38, 1e-39, 1e-40, 1e-41], device=device)
    run = executor(lambda b, *nodes: apply(b.pointwise, b.softmax, *nodes), [x, tiny])
    expected = apply(in_torch, torch.softmax, x.double(), tiny.double())
    for actual, exact in zip(run(x, tiny), expected, strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=1e-5, atol=2**-149)


def test_variance_does_not_cancel(device):
    x = torch.tensor([10000.0, 10001, 10002, 10003], device=device)
    assert executor(lambda b, x: b.var(x, 0, correction=0), [x])(x)[0].item() == 1.25
