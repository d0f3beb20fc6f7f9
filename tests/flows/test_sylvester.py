import pytest
import torch
from support import assert_compiles, much_gpu_memory

import bridge
from bridge.ops.sylvester_formula import sylvester_formula
from models.flows.sylvester import SylvesterFlow, sylvester_flow

gpu = pytest.mark.gpu


def inputs(device, dim, layers, rows, reflections):
    z, b = torch.randn(rows, dim, device=device), torch.randn(layers, dim, device=device)
    r1, r2 = torch.randn(2, layers, dim, dim, device=device) * 0.7 * dim**-0.5
    v = torch.randn(layers, reflections, dim, device=device) if reflections else None
    return [z, r1, r2, b, v]


def check(*arguments):
    bridge.check(sylvester_flow, sylvester_formula, *arguments, grad=True)


@pytest.mark.parametrize("reflections", [0, 2])
def test_computes_the_papers_map(device, reflections):
    z, r1, r2, b, v = inputs(device, 3, 2, 5, reflections)
    expected, eye = z.T, torch.eye(3, device=device)
    for k in range(2):
        q = eye.flip(0) if v is None and k % 2 else eye
        for normal in [] if v is None else v[k]:
            q = q @ (eye - 2 * normal.outer(normal) / normal.dot(normal))
        left, right = (r.triu(1) + r.diag().tanh().diag() for r in (r1[k], r2[k]))
        expected = expected + q @ left @ torch.tanh(right @ q.T @ expected + b[k, :, None])
    torch.testing.assert_close(sylvester_flow(z, r1, r2, b, v)[0], expected.T)


@pytest.mark.parametrize(
    ("dim", "layers", "rows", "reflections", "inverse"),
    [
        (1, 2, 40, 0, False),
        (32, 2, 650, 3, False),
        (18, 3, 140, 0, True),
        (67, 2, 33, 2, True),
        pytest.param(2, 16, 10**6, 2, True, marks=gpu),
        pytest.param(32, 8, 70_001, 0, False, marks=gpu),
        pytest.param(64, 4, 999, 64, False, marks=gpu),
        pytest.param(256, 2, 99, 5, False, marks=gpu),
    ],
)
def test_matches_float64(device, dim, layers, rows, reflections, inverse):
    check(*inputs(device, dim, layers, rows, reflections), inverse)


def test_saturated_diagonals_do_not_cancel(device):
    eye = torch.eye(3, device=device).expand(2, 3, 3)
    z, b = torch.zeros(1, 3, device=device), torch.zeros(2, 3, device=device)
    _, log_det = sylvester_flow(z, 20 * eye, -20 * eye, b)
    # 1 - tanh(20)^2 = 4 exp(-40), for each of six units.
    assert log_det.item() == pytest.approx(6 * (1.3862944 - 40))


def test_a_zero_normal_is_no_reflection(device):
    z, r1, r2, b, v = inputs(device, 3, 2, 5, 2)
    v[0] = 0
    torch.testing.assert_close(
        sylvester_flow(z, r1[:1], r2[:1], b[:1], v[:1]), sylvester_flow(z, r1[:1], r2[:1], b[:1])
    )
    check(z, r1, r2, b, v, False)


def test_half_samples_take_float32_weights(device):
    z, *weights = inputs(device, 3, 2, 9, 2)
    check(z.half(), *weights, False)


def test_kernels_compile(device):
    flow = SylvesterFlow(3, 2, reflections=2).to(device)
    with bridge.trace() as launches:
        flow.inverse(flow(torch.randn(4, 3, device=device))[0])[0].sum().backward()
    assert len(launches) == 10
    for kernel in {launch.kernel for launch in launches}:
        assert_compiles(kernel, [80])


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        (0, (5, 4), r"z must have shape \(..., 3\)"),
        (1, (2, 3, 4), r"r1 must have shape \(2, 3, 3\)"),
        (2, (5, 2, 3, 3), "r2 must have shape"),
        (3, (3,), r"b must have shape \(layers, dim\)"),
        (4, (2, 3), r"v must have shape \(2, reflections, 3\)"),
        (4, (2, 0, 3), "reflections must be at least 1"),
    ],
)
def test_wrong_shapes_are_refused(device, position, shape, message):
    tensors = inputs(device, 3, 2, 5, 2)
    tensors[position] = torch.zeros(shape, device=device)
    with pytest.raises(ValueError, match=message):
        sylvester_flow(*tensors)


def test_too_many_features_are_refused():
    with pytest.raises(ValueError, match="dim must be from 1 to 256"):
        SylvesterFlow(257, 1)


@gpu
def test_more_than_two_billion_elements():
    with much_gpu_memory():
        flow = SylvesterFlow(32, 2).to("cuda", torch.bfloat16)
        z = torch.zeros(2**26 + 16, 32, device="cuda", dtype=torch.bfloat16)
        z[-16:].normal_()
        with torch.no_grad():
            for whole, part in zip(flow(z), flow(z[-16:]), strict=True):
                assert torch.equal(whole[-16:], part)
