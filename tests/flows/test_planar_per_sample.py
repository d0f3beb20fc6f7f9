import pytest
import torch
from support import assert_compiles, much_gpu_memory

import bridge
from bridge.ops.planar_formula import planar_formula
from models.flows.planar import planar_flow

gpu = pytest.mark.gpu


def inputs(device, dim, layers, batch, weight_batch=None):
    weight_batch = batch if weight_batch is None else weight_batch
    w, u = torch.randn(2, *weight_batch, layers, dim, device=device)
    # Weights near 0 give huge shifts, and then one sample's rounding decides a comparison.
    w = (w + 0.5 * w.sign()) * dim**-0.5
    b = torch.randn(*weight_batch, layers, device=device)
    return [torch.randn(*batch, dim, device=device), w, u * dim**-0.5, b]


def check(z, w, u, b, inverse=False):
    bridge.check(planar_flow, planar_formula, z, w, u, b, 1e-8, inverse, grad=True)


@pytest.mark.parametrize(
    ("dim", "layers", "rows", "inverse"),
    [
        (1, 2, 300, False),
        (64, 8, 100, False),
        (21, 5, 40, True),
        (300, 3, 7, True),
        pytest.param(2, 4, 9999, True, marks=gpu),
        pytest.param(40, 64, 999, False, marks=gpu),
        pytest.param(64, 2, 100_000, False, marks=gpu),
        pytest.param(8192, 5, 9, False, marks=gpu),
    ],
)
def test_matches_float64(device, dim, layers, rows, inverse):
    check(*inputs(device, dim, layers, (rows,)), inverse)


@pytest.mark.parametrize(
    ("batch", "weight_batch"),
    [((3, 5), (5,)), ((3, 5), (3, 1)), ((), (2, 3, 4)), ((2, 1, 4), (3, 1))],
)
def test_weights_broadcast_against_samples(device, batch, weight_batch):
    z, w, u, b = inputs(device, 64, 2, batch, weight_batch)
    check(z, w, u, b)
    check(z, w, u.flatten(0, -3)[0], b)


@pytest.mark.parametrize("layers", [4, 3], ids=["aligned", "misaligned"])
def test_slices_of_an_encoders_output_are_read_in_place(device, layers):
    z, w, u, b = inputs(device, 64, layers, (9,))
    encoded = torch.cat([w.flatten(1), u.flatten(1), b], dim=1)
    w, u, b = encoded.split([layers * 64, layers * 64, layers], dim=1)
    tensors = z, w.view(9, layers, 64), u.view(9, layers, 64), b
    check(*tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        planar_flow(*tensors, 1e-8, False)
    assert "aten::copy_" not in [event.name for event in profile.events()]


def test_transposed_weights(device):
    z, w, u, b = inputs(device, 64, 3, (5,))
    check(z, w.mT.contiguous().mT, u, b.T.contiguous().T)


def test_hard_layers_give_their_known_values(device):
    z, w, u, b = tensors = [
        torch.tensor(values, device=device, requires_grad=True)
        for values in (
            [[0.5, -1], [0.01, 0], [0, 0], [1, 2], [89, 0]],
            [[[1.0, 2]], [[10, 0]], [[1, 0]], [[0, 0]], [[1, 0]]],
            [[[0.3, -0.4]], [[10, 0]], [[-20, 0]], [[1, 1]], [[1, 0]]],
            [[0.1], [0], [0], [0.5], [0]],
        )
    ]
    y, log_det = planar_flow(z, w, u, b, 0.0, False)
    expected = [0.2389847, -0.6366789, 0.996713, 0, 0, 0, 1.462117, 2.462117]
    assert y[:4].flatten().tolist() == pytest.approx(expected, abs=2e-6)
    assert log_det.tolist() == pytest.approx([-0.1206767, 4.595287, -20, 0, 0], abs=4e-6)
    for grad in torch.autograd.grad(log_det.sum(), tensors):
        assert grad.isfinite().all() and not grad[4].any()


@pytest.mark.parametrize(("dim", "inverse"), [(64, False), (300, True)])
def test_a_huge_jump_does_not_blur_earlier_layers_gradients(device, dim, inverse):
    def log_det_of(function):
        return lambda *tensors: function(*tensors, 1e-8, inverse)[1]

    z, w, u, b = inputs(device, dim, 3, (6,))
    w[::2, 0 if inverse else -1] *= 1e-5
    bridge.check(log_det_of(planar_flow), log_det_of(planar_formula), z, w, u, b, grad=True)


def test_half_samples_take_float32_weights(device):
    z, *weights = inputs(device, 8, 2, (9,))
    check(z.bfloat16(), *weights)


def test_kernels_compile(device):
    tensors = [tensor.requires_grad_() for tensor in inputs(device, 64, 8, (4,))]
    with bridge.trace() as launches:
        planar_flow(*tensors, 1e-8, False)[0].sum().backward()
    assert len(launches) == 2
    for launch in launches:
        assert_compiles(launch.kernel)


def test_batches_that_do_not_broadcast_are_refused(device):
    with pytest.raises(ValueError, match=r"do not broadcast: z \(3,\), w \(4,\)"):
        planar_flow(*inputs(device, 2, 2, (3,), (4,)), 1e-8, False)


@gpu
def test_more_than_two_billion_weights():
    with much_gpu_memory():
        w = torch.zeros(2**20 + 16, 8, 256, device="cuda", dtype=torch.bfloat16)
        w[-16:].normal_()
        tensors = w[:, 0], w, w, w[:, :, 0]
        tail = planar_flow(*[tensor[-16:] for tensor in tensors], 1e-8, False)
        for whole, part in zip(planar_flow(*tensors, 1e-8, False), tail, strict=True):
            assert torch.equal(whole[-16:], part)
