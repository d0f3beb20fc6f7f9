import math

import pytest
import torch
from nflows.transforms.splines import unconstrained_rational_quadratic_spline
from support import assert_compiles, much_gpu_memory
from zuko.transforms import MonotonicRQSTransform

import bridge
from cupy_kernels.flows import spline
from cupy_kernels.runtime.device import EMULATED
from models.functional import packed_rq_spline, rq_spline

CONVENTIONS = ["nflows", "zuko"]


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def random_spline(shape, bins, device, dtype=torch.float32):
    """Values, a few of them in the tails, and the three groups of parameters."""
    sizes = [shape, (*shape, bins), (*shape, bins), (*shape, bins - 1)]
    return [(1.5 * torch.randn(size)).to(device, dtype) for size in sizes]


def in_library(convention, inverse=False, event_dims=0):
    """The spline as the convention's own library computes it."""

    def reference(x, *groups):
        if len(groups) == 1:
            bins = (groups[0].shape[-1] + 1) // 3
            groups = groups[0].split([bins, bins, bins - 1], -1)
        dtype = torch.promote_types(x.dtype, groups[0].dtype)
        # In half precision the libraries' own knots can coincide, so they compute in float32.
        wide = torch.promote_types(dtype, torch.float32)
        shape = torch.broadcast_shapes(x.shape, *[group.shape[:-1] for group in groups])
        x, groups = x.to(wide).expand(shape), [g.to(wide).expand(*shape, -1) for g in groups]
        if convention == "nflows":
            y, log_det = unconstrained_rational_quadratic_spline(
                x, *groups, inverse=inverse, tail_bound=3.0
            )
        else:
            transform = MonotonicRQSTransform(*groups, bound=3.0)
            y, log_det = (transform.inv if inverse else transform).call_and_ladj(x)
        log_det = log_det.flatten(-event_dims).sum(-1) if event_dims else log_det
        return y.to(dtype), log_det.to(dtype)

    return reference


def in_ours(convention, inverse=False, event_dims=0):
    def candidate(x, *groups):
        function = packed_rq_spline if len(groups) == 1 else rq_spline
        return function(x, *groups, 3.0, inverse, convention, event_dims=event_dims)

    return candidate


def check(inputs, *options):
    bridge.check(in_ours(*options), in_library(*options), *inputs, grad=True)


def check_over_seeds(make_inputs, *options):
    """One narrow bin decides the error of a single draw, for the libraries as for us."""
    sides = in_ours(*options), in_library(*options)
    bridge.check_median(lambda seed: (*sides, *make_inputs()), grad=True)


def tensors(device, *values, dtype=torch.float32):
    return [torch.tensor(value, device=device, dtype=dtype) for value in values]


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_values_and_gradients_match_the_libraries(device, convention, inverse):
    check(random_spline((290, 5), 8, device), convention, inverse)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_cpu_formula_matches_the_libraries(convention, inverse):
    check_over_seeds(lambda: random_spline((29, 5), 8, "cpu"), convention, inverse)


@pytest.mark.parametrize("bins", [2, 11, 64, gpu(10)])
def test_numbers_of_bins(device, bins):
    x, *groups = random_spline((45, 3), bins, device)
    check((x, torch.cat(groups, -1)), "nflows", bins % 2 == 1, 1)


@pytest.mark.gpu
def test_the_most_bins_in_float64(device):
    check(random_spline((50, 3), 64, device, torch.float64), "zuko", True, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(device, dtype):
    check(random_spline((29, 5), 4, device, dtype), "nflows")


def test_autocast_reads_half_parameters_and_returns_float32(device):
    x, *groups = random_spline((29, 5), 4, device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        found = rq_spline(x, *groups)
    reference = in_library("nflows")
    exact = reference(x.double(), *groups)
    bridge.check_tensors(found, exact, reference(x.float(), *groups))


LAYOUTS = {
    "slices of one tensor": lambda x, p: (x, p[..., :8], p[..., 8:16], p[..., 16:]),
    "slices out of order": lambda x, p: (x, p[..., 8:16], p[..., :8], p[..., 16:]),
    "slices of every other row": lambda x, p: (x[::2], *p[::2].split([8, 8, 7], -1)),
    "misaligned": lambda x, p: (x[1:], p[1:]),
    "transposed values": lambda x, p: (x.T.contiguous().T, p),
    "parameters first in memory": lambda x, p: (x, p.movedim(-1, 0).contiguous().movedim(0, -1)),
    "shared by the batch": lambda x, p: (x, *p[0].split([8, 8, 7], -1)),
    "one value for all": lambda x, p: (x[0, 0], p),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    def arrange(function):
        return lambda x, packed: function(*LAYOUTS[layout](x, packed))

    sides = arrange(in_ours("nflows")), arrange(in_library("nflows"))
    x, packed = torch.randn(29, 5, device=device), torch.randn(29, 5, 23, device=device)
    bridge.check(*sides, x, packed, grad=True)


@pytest.mark.parametrize(
    ("shape", "event_dims"),
    [((300, 1), 1), ((30, 31), 1), ((9, 32), 1), ((5, 50), 1), ((3, 100), 1), ((2, 300), 1),
     ((7, 9), 2), ((1, 2500), 1), ((3, 2200), 1)],
)  # fmt: skip
def test_the_log_det_is_summed_in_the_same_launch(device, shape, event_dims):
    inputs = random_spline(shape, 4, device, torch.float64)
    with bridge.trace() as launches:
        rq_spline(*inputs, event_dims=event_dims)
    assert len(launches) == 1
    check(inputs, "nflows", False, event_dims)


def test_repeated_calls_read_their_own_arguments(device):
    for layout in ["slices of one tensor", "slices out of order", "misaligned"] * 2:
        for _ in range(4):
            x, packed = torch.randn(29, 5, device=device), torch.randn(29, 5, 23, device=device)
            inputs = LAYOUTS[layout](x, packed)
            found = in_ours("nflows")(*inputs)
            with bridge.trace():  # A traced call is planned afresh.
                torch.testing.assert_close(found, in_ours("nflows")(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty(device, shape):
    inputs = [tensor.requires_grad_() for tensor in random_spline(shape, 8, device)]
    y, log_det = rq_spline(*inputs, event_dims=1)
    assert y.shape == shape
    assert log_det.tolist() == [0] * shape[0]
    (y.sum() + log_det.sum()).backward()
    assert inputs[1].grad.shape == (*shape, 8)


@pytest.mark.parametrize("inverse", [False, True])
def test_first_and_second_derivatives(device, inverse):
    inputs = [t.requires_grad_() for t in random_spline((2, 3), 4, device, torch.float64)]
    function = in_ours("nflows", inverse, 1)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_only_the_wanted_gradients_are_computed(device):
    inputs = random_spline((29, 5), 8, device)
    every = [tensor.clone().requires_grad_() for tensor in inputs]
    rq_spline(*every)[1].sum().backward()
    for tensor, expected in zip(inputs, every, strict=True):
        tensor.requires_grad_()
        (found,) = torch.autograd.grad(rq_spline(*inputs)[1].sum(), tensor)
        assert torch.equal(found, expected.grad)
        tensor.requires_grad_(False)


def test_backward_keeps_only_the_inputs(device):
    inputs = [tensor.requires_grad_() for tensor in random_spline((29, 5), 8, device)]
    y, _ = rq_spline(*inputs)
    saved = y.grad_fn.saved_tensors
    assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in inputs]


@pytest.mark.parametrize(
    ("convention", "expected"), [("nflows", (2.122083, -1.582360)), ("zuko", (2.099861, -1.284846))]
)
def test_conventions_differ(device, convention, expected):
    inputs = tensors(device, 0.5, [0, 1], [1, 0], [0.5])
    found = rq_spline(*inputs, 3.0, convention=convention)
    assert [value.item() for value in found] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("inverse", [False, gpu(True)])
def test_exactly_on_the_bound(device, inverse):
    x, *groups = random_spline((1, 2), 4, device, torch.float16)
    x = x.new_tensor([[3, -3]])
    y, log_det = rq_spline(x, *[0 * group for group in groups], 3.0, inverse)
    assert torch.equal(y, x)
    assert not log_det.any()


def test_inverse_just_under_a_knot(device):
    inputs = tensors(device, -0.46768907, [-6, 0, 7], [-2, -2, -3], [-3, -3])
    x, log_det = rq_spline(*inputs, 3.0, inverse=True)
    assert x.item() == pytest.approx(-2.99399, abs=1e-4)
    assert math.isfinite(log_det.item())


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_extreme_logits_give_finite_results(device, convention, inverse):
    x, *groups = random_spline((200, 5), 8, device)
    inputs = [tensor.requires_grad_() for tensor in (x, *[100 * group for group in groups])]
    results = rq_spline(*inputs, 3.0, inverse, convention)
    grads = torch.autograd.grad(sum(result.sum() for result in results), inputs)
    assert all(tensor.isfinite().all() for tensor in (*results, *grads))


@pytest.mark.parametrize("inverse", [False, True])
def test_everything_in_the_tails(device, inverse):
    _, *groups = random_spline((1, 4), 8, device)
    (x,) = tensors(device, [[5, -6, math.inf, -math.inf]])
    inputs = [tensor.requires_grad_() for tensor in (x, *groups)]
    y, log_det = rq_spline(*inputs, 4.0, inverse)
    grad_x, *grads = torch.autograd.grad(y.sum() + log_det.sum(), inputs)
    assert torch.equal(y, x)
    assert (grad_x == 1).all()
    assert not any(tensor.any() for tensor in (log_det, *grads))


@pytest.mark.parametrize("inverse", [False, True])
def test_nan_stays_in_its_element(device, inverse):
    x, widths, heights, derivatives = random_spline((1, 4), 8, device)
    x = x.clamp(-2, 2)
    x[0, 0] = widths[0, 1, 7] = heights[0, 2, 0] = math.nan
    for result in rq_spline(x, widths, heights, derivatives, inverse=inverse):
        assert result.isnan().tolist() == [[True, True, True, False]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"heights": torch.zeros(3, 5)}, ValueError, r"\(\.\.\., K\).*\(3, 5\)"),
        ({"derivatives": torch.zeros(3, 5)}, ValueError, "K - 1"),
        ({"x": torch.zeros(2)}, ValueError, "does not broadcast"),
        ({"x": torch.zeros(3, dtype=torch.int64)}, TypeError, "x must be a floating-point"),
        ({"widths": torch.zeros(3, 4, device="meta")}, ValueError, "widths is on meta"),
        ({"bound": 0.0}, ValueError, "bound"),
        ({"bound": math.nan}, ValueError, "bound"),
        ({"convention": "pyro"}, ValueError, "'nflows' or 'zuko'"),
        ({"event_dims": 2}, ValueError, "event_dims"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    names = ("x", "widths", "heights", "derivatives")
    arguments = dict(zip(names, random_spline((3,), 4, "cpu"), strict=True))
    with pytest.raises(error, match=message):
        rq_spline(**arguments | change)


@pytest.mark.parametrize(("size", "message"), [(2, "2 to 64"), (194, "2 to 64"), (24, "3K - 1")])
def test_bad_numbers_of_parameters(size, message):
    with pytest.raises(ValueError, match=message):
        packed_rq_spline(torch.zeros(3), torch.zeros(3, size))


@pytest.mark.parametrize(
    ("dtype", "layout", "inverse", "settings"),
    [
        ("float32", spline.PACKED, False, spline.Settings.clipped(3.0)),
        ("bfloat16", spline.STRIDED, True, spline.Settings(3.0)),
    ],
)
def test_kernels_compile_without_spills(dtype, layout, inverse, settings):
    problem = spline.Spline((9, 5), 1, 8, dtype, dtype, layout, inverse, settings)
    launches = spline.plan(problem, EMULATED)
    for plan in (launches.forward, launches.backward):
        for report in assert_compiles(plan.kernel):
            assert " 0 bytes spill stores" in report.log


@pytest.mark.gpu
def test_more_than_2_to_the_31_parameters(device):
    with much_gpu_memory():
        rows = 2**31 // 23 + 1000
        x = torch.zeros(rows, device=device, dtype=torch.bfloat16)
        packed = x.new_zeros(rows, 23)
        x[-50:], packed[-50:] = torch.randn(50), torch.randn(50, 23)
        last = x[-50:], packed[-50:].clone().requires_grad_()
        found, expected = packed_rq_spline(x, packed.requires_grad_()), packed_rq_spline(*last)
        for results in (found, expected):
            results[1].sum().backward()
        assert torch.equal(found[0][-50:], expected[0])
        assert torch.equal(packed.grad[-50:], last[1].grad)
