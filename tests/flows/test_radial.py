import math

import pytest
import torch
from support import assert_compiles, much_gpu_memory

import bridge
from bridge.ops.radial_formula import radial_formula
from cupy_kernels.flows.radial import MAX_LAYERS
from models.flows.radial import RadialFlow, radial_flow

RAW_ONE = 0.5413248546129181  # softplus gives 1.
gpu = pytest.mark.gpu


def inputs(device, dim, layers, batch, weight_batch=()):
    shapes = (*batch, dim), (*weight_batch, layers, dim), *[(*weight_batch, layers)] * 2
    return [torch.randn(shape, device=device) for shape in shapes]


def check(*arguments):
    bridge.check(radial_flow, radial_formula, *arguments, grad=True)


def one_layer(device, z, alpha=RAW_ONE, beta=2.0):
    values = z, [[0.0, 0.0]], [alpha], [beta]
    return [torch.tensor(value, device=device, requires_grad=True) for value in values]


@pytest.mark.parametrize("function", [radial_flow, radial_formula])
def test_known_values_and_finite_gradients_at_the_center(device, function):
    z, *weights = one_layer(device, [[3.0, 4.0], [0.0, 0.0]])
    y, log_det = function(z, *weights, False)
    assert y.flatten().tolist() == pytest.approx([3.563464, 4.751286, 0, 0], abs=2e-6)
    assert log_det.tolist() == pytest.approx([0.202944, 1.509357], abs=2e-6)
    back, inverse_log_det = function(y, *weights, True)
    torch.testing.assert_close((back, inverse_log_det), (z, -log_det))
    for loss in (y.sum() + log_det.sum(), back.sum() + inverse_log_det.sum()):
        grads = torch.autograd.grad(loss, [z, *weights], retain_graph=True)
        assert all(grad.isfinite().all() for grad in grads)


def test_second_derivatives_are_finite_at_the_center(device):
    z, *weights = one_layer(device, [[0.0, 0.0]])
    (grad,) = torch.autograd.grad(
        sum(map(torch.sum, radial_flow(z, *weights))), z, create_graph=True
    )
    assert all(g.isfinite().all() for g in torch.autograd.grad(grad.sum(), [z, *weights]))


def test_extreme_parameters_neither_cancel_nor_overflow(device):
    _, log_det = radial_flow(*one_layer(device, [[0.0, 0.0]], beta=-20.0))
    assert log_det.item() == pytest.approx(-40.0)
    check(*one_layer(device, [[0.3, -0.1]], alpha=-20.0, beta=100.0), False)


@pytest.mark.parametrize("function", [radial_flow, radial_formula])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("alpha", "beta"), [(-120, RAW_ONE), (RAW_ONE, -800), (-900, -1000)])
def test_a_softplus_that_underflows_is_right_at_the_center(
    device, function, dtype, inverse, alpha, beta
):
    tensors = one_layer(device, [[0.0, 0.0]], float(alpha), float(beta))
    y, log_det = function(*[tensor.to(dtype) for tensor in tensors], inverse)
    sign = -1 if inverse else 1
    assert y.tolist() == [[0, 0]]
    assert log_det.item() == pytest.approx(sign * 2 * (min(beta, 0) - min(alpha, 0)), rel=1e-5)
    grads = torch.autograd.grad(log_det.sum(), tensors)
    slopes = [1 if raw < 0 else 1 - math.exp(-1) for raw in (alpha, beta)]
    expected = [0, 0, 0, 0, -2 * sign * slopes[0], 2 * sign * slopes[1]]
    assert torch.cat([g.flatten() for g in grads]).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("function", [radial_flow, radial_formula])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_softplus_that_underflows_agrees_with_float64_elsewhere(device, function, inverse):
    # The inverse sends the first point to within 1e-52 of the center.
    tensors = one_layer(device, [[0.3, -0.4], [3.0, 4.0]], alpha=-120.0)

    def results(function, dtype):
        y, log_det = function(*[tensor.to(dtype) for tensor in tensors], inverse)
        return y, log_det, *torch.autograd.grad(y.sum() + log_det.sum(), tensors)

    found, exact = results(function, torch.float32), results(radial_formula, torch.float64)
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_a_nan_stays_in_its_row(device):
    z, *weights = one_layer(device, [[1.0, 2.0], [float("nan"), 0.0], [3.0, 4.0]])
    y, log_det = radial_flow(z, *weights)
    assert log_det.isnan().tolist() == y.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("dim", "layers", "rows", "inverse"),
    [
        (1, 2, 700, True),
        (32, 8, 150, False),
        (21, 19, 40, True),
        (300, 3, 19, False),
        pytest.param(2, 32, 300_000, False, marks=gpu),
        pytest.param(80, 256, 99, False, marks=gpu),
        pytest.param(8192, 5, 9, True, marks=gpu),
    ],
)
@pytest.mark.parametrize("per_sample", [False, True])
def test_matches_float64(device, dim, layers, rows, inverse, per_sample):
    check(*inputs(device, dim, layers, (rows,), (rows,) * per_sample), inverse)


def test_gradients_survive_strong_contraction(device):
    z, center, alpha, beta = inputs(device, 32, 8, (50,))
    check(z, center, alpha + 20, beta - 5, False)


def test_weights_broadcast_against_samples(device):
    z, center, alpha, beta = inputs(device, 32, 8, (3, 1), (5,))
    y, log_det = radial_flow(z, center, alpha[0], beta)
    assert y.shape == (3, 5, 32) and log_det.shape == (3, 5)
    torch.testing.assert_close(y[:, 2:3], radial_flow(z, center[2], alpha[0], beta[2])[0])
    check(z, center, alpha[0], beta, False)


def test_half_samples_take_float32_weights(device):
    z, *weights = inputs(device, 8, 2, (9,))
    check(z.bfloat16(), *weights, False)


def test_kernels_compile(device):
    with bridge.trace() as launches:
        for batch in [(), (4,)]:
            tensors = [t.requires_grad_() for t in inputs(device, 32, 8, (4,), batch)]
            radial_flow(*tensors)[0].sum().backward()
    assert len(launches) == 5
    for launch in launches:
        assert_compiles(launch.kernel, [80])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 3), (2, 4), (2,), (2,)], r"z must have shape \(..., 4\)"),
        ([(5, 4), (4,), (1,), (1,)], "center must have shape"),
        ([(5, 4), (2, 4), (3,), (2,)], r"alpha must have shape \(..., 2\)"),
        ([(5, 4), (2, 4), (2,), ()], "beta must have shape"),
        ([(5, 4), (6, 2, 4), (2,), (2,)], r"do not broadcast: z \(5,\), center \(6,\)"),
        ([(1, 8193), (1, 8193), (1,), (1,)], "dim must be from 1 to 8192"),
    ],
)
def test_wrong_shapes_are_refused(device, shapes, message):
    with pytest.raises(ValueError, match=message):
        radial_flow(*[torch.zeros(shape, device=device) for shape in shapes])


def test_too_many_layers_are_refused():
    with pytest.raises(ValueError, match="num_flows must be from 1 to"):
        RadialFlow(2, MAX_LAYERS + 1)


@gpu
def test_more_than_two_billion_elements():
    with much_gpu_memory():
        flow = RadialFlow(256, 2).to("cuda", torch.bfloat16)
        z = torch.zeros(2**23 + 16, 256, device="cuda", dtype=torch.bfloat16)
        z[-16:].normal_()
        with torch.no_grad():
            for whole, part in zip(flow(z), flow(z[-16:]), strict=True):
                assert torch.equal(whole[-16:], part)
