"""Each limit in docs/limits.md: a call at it works, and one past it is refused or split."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bridge
import models
from bridge.op.base import Op
from bridge.ops.chain import MAX_RANK
from cupy_kernels.flows import planar, radial, row_group, spline, sylvester
from cupy_kernels.reductions.schedule import trace
from models import functional
from tests.dry_run import dry_run
from tests.fuse_support import Net
from tests.support import ROOT


def zeros(device, *shapes):
    return [torch.zeros(shape, device=device) for shape in shapes]


def stack(function, batch, vectors):
    def call(device, dim=2, layers=1):
        shapes = [(*batch, layers, dim)] * vectors + [(*batch, layers)] * (3 - vectors)
        return function, zeros(device, (3, dim), *shapes)

    return call


def sylvester_stack(device, dim=2, layers=1):
    shapes = (3, dim), (layers, dim, dim), (layers, dim, dim), (layers, dim)
    return functional.sylvester_flow, zeros(device, *shapes)


def spline_of(device, bins):
    return functional.rq_spline, zeros(device, (3,), (3, bins), (3, bins), (3, bins - 1))


# The row of the page, what makes a call, the size that is limited, and its limit.
FLOWS = [
    ("Planar", stack(functional.planar_flow, (), 2), "dim", planar.MAX_DIM),
    ("Planar, per-sample", stack(functional.planar_flow, (3,), 2), "dim", row_group.MAX_DIM),
    ("Radial", stack(functional.radial_flow, (), 1), "dim", row_group.MAX_DIM),
    ("Radial", stack(functional.radial_flow, (), 1), "layers", radial.MAX_LAYERS),
    ("Radial, per-sample", stack(functional.radial_flow, (3,), 1), "dim", row_group.MAX_DIM),
    ("Radial, per-sample", stack(functional.radial_flow, (3,), 1), "layers", radial.MAX_LAYERS),
    ("Sylvester", sylvester_stack, "dim", sylvester.MAX_DIM),
    ("Spline", spline_of, "bins", spline.MAX_BINS),
]
each_flow_limit = pytest.mark.parametrize(
    ("row", "make", "size", "limit"), FLOWS, ids=[f"{row} {size}" for row, _, size, _ in FLOWS]
)


def stated(row):
    """The numbers in the page's table row that starts with ``row``."""
    (line,) = re.findall(rf"^\| {row} \|.*", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", line)]


def check_against_the_formula(make, device, **size):
    def formula(*given):
        with mock.patch.object(Op, "__call__", Op.in_torch):
            return function(*given)

    function, tensors = make(device, **size)
    # Over a thousand layers, rounding in float32 is too noisy to compare on one seed.
    dtype = torch.float64 if "layers" in size else torch.float32
    tensors = [0.3 * torch.randn_like(t, dtype=dtype) / t.shape[-1] ** 0.5 for t in tensors]
    bridge.check(function, formula, *tensors, grad=True)


@each_flow_limit
def test_a_flow_past_its_limit_is_refused_before_any_launch(row, make, size, limit):
    assert limit in stated(row)
    with dry_run() as planned:
        function, tensors = make("cpu", **{size: limit + 1})
        with pytest.raises(ValueError, match=rf"\b{limit}\b.*\b{limit + 1}\b"):
            function(*tensors)
        assert not planned
        function, tensors = make("cpu", **{size: limit})
        function(*tensors)
    assert planned


@pytest.mark.gpu
@each_flow_limit
def test_a_flow_at_its_limit_is_right(row, make, size, limit, device):
    check_against_the_formula(make, device, **{size: limit})


@pytest.mark.gpu
@pytest.mark.parametrize("row", ["Planar", "Planar, per-sample", "Sylvester"])
def test_the_other_stacks_take_more_layers(row, device):
    make = next(make for name, make, _, _ in FLOWS if name == row)
    check_against_the_formula(make, device, layers=radial.MAX_LAYERS + 1)


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda n: models.PlanarFlow(n, 1), planar.MAX_DIM),
        (lambda n: models.RadialFlow(n, 1), row_group.MAX_DIM),
        (lambda n: models.RadialFlow(1, n), radial.MAX_LAYERS),
        (lambda n: models.SylvesterFlow(n, 1), sylvester.MAX_DIM),
        (lambda n: models.SplineCoupling([0, 1], bins=n), spline.MAX_BINS),
        (lambda n: models.SplineFlow(2, layers=1, bins=n), spline.MAX_BINS),
    ],
)
def test_a_module_past_a_limit_is_refused_when_it_is_made(build, limit):
    build(limit)
    with pytest.raises(ValueError, match=rf"\b{limit}\b.*\b{limit + 1}\b"):
        build(limit + 1)


def of_rank(rank):
    """No memory holds so many elements, but one can stand for them all."""
    return torch.ones(()).expand([2] * rank)


def test_a_reduction_past_the_highest_rank_is_refused():
    assert MAX_RANK in stated("Rank in `models.functional`")
    with dry_run() as planned:
        with pytest.raises(ValueError, match=rf"sum: .* {MAX_RANK} dims .* {MAX_RANK + 1}"):
            functional.sum(of_rank(MAX_RANK + 1), 1)
        assert not planned
        functional.sum(of_rank(MAX_RANK), tuple(range(1, MAX_RANK)))
    assert planned


def test_dims_of_one_do_not_count(device):
    x = torch.randn(2, 4, *[1] * 57, 3, device=device)
    bridge.check(lambda x: functional.softmax(x, 1), lambda x: x.squeeze().softmax(1).view_as(x), x)


def test_fuse_leaves_a_higher_rank_to_torch():
    assert MAX_RANK in stated("Rank in `models.fuse`")
    with pytest.raises(models.FusionError, match=f"at most {MAX_RANK} dims"):
        models.fuse(nn.Tanh(), strict=True)(of_rank(MAX_RANK + 1))


def many_ops(m, x):
    for _ in range(trace.MAX_VALUES + 8):
        x = x.tanh()
    return x


def many_reads(m, x):
    for bias in m.biases:
        x = x + bias
    return x


def many_writes(m, x):
    return [x * float(n + 2) for n in range(trace.MAX_WRITES + 8)]


def many_axes(m, x):
    """Each pool adds three axes of size 1, and tile.cuh's sets hold 62."""
    total = F.avg_pool3d(x, 1, 2)
    for stride in range(3, 24):
        total = total + F.avg_pool3d(x, 1, stride)
    return total


CHAINS = {
    "Values": (many_ops, trace.MAX_VALUES),
    "Tensors read": (many_reads, trace.MAX_READS),
    "Tensors written": (many_writes, trace.MAX_WRITES),
    "Axes": (many_axes, trace.MAX_AXES),
}


def long_chain(row, device):
    biases = nn.ParameterList(torch.randn(2) for _ in range(trace.MAX_READS + 8))
    parts = {"biases": biases} if row == "Tensors read" else {}
    return Net(CHAINS[row][0], **parts).to(device), torch.randn(2, 3, 2, 2, 2, device=device)


@pytest.mark.parametrize("row", CHAINS)
def test_a_chain_past_a_limit_is_split(row):
    assert CHAINS[row][1] in stated(row)
    module, x = long_chain(row, "cpu")
    with dry_run() as planned, torch.no_grad():
        models.fuse(module, strict=True)(x)
    assert 2 <= len(planned) <= 3


# test_chain_kernels.py has the chain with many values.
@pytest.mark.gpu
@pytest.mark.parametrize("row", ["Tensors read", "Tensors written"])
def test_a_split_chain_is_right(row, device):
    module, x = long_chain(row, device)
    bridge.check(models.fuse(module, strict=True), module, x, grad=True)


def test_a_chain_with_too_many_axes_is_right():
    module, x = long_chain("Axes", "cpu")
    with bridge.emulate():  # NVRTC would optimise it for half a minute.
        bridge.check(models.fuse(module, strict=True), module, x)
