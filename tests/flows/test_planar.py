import copy
import math
import pickle

import pytest
import torch
from support import assert_compiles, much_gpu_memory
from torch import nn
from torch.autograd import forward_ad

import bridge
import models
from bridge.ops.planar_formula import planar_formula
from cupy_kernels.flows import partials, planar
from cupy_kernels.runtime.device import EMULATED
from examples.plain_planar import PlainPlanarFlow, check_planar, plain_planar
from models.functional import planar_flow


def draw(batch, dim, layers, device, dtype=torch.float32):
    """Weights with |w.u| near 1, so that one seed's error is not ruled by a single sample."""
    w, u = torch.randn(2, layers, dim) / math.sqrt(dim)
    w = w + 0.5 * w.sign() / math.sqrt(dim)
    tensors = torch.randn(*batch, dim), w, u, torch.randn(layers)
    return [tensor.to(device, dtype) for tensor in tensors]


def one_layer(device, z, w, u, b=0.0):
    values = [z], [w], [u], [b]
    return [torch.tensor(v, dtype=torch.float32, device=device, requires_grad=True) for v in values]


def assert_values(actual, expected):
    expected = torch.tensor(expected, dtype=actual.dtype).view(actual.shape)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=1e-6, atol=1e-6)


@pytest.fixture(params=["kernels", "formula"])
def path(request):
    """The device of the CUDA source, and then the CPU with its torch formula."""
    return request.getfixturevalue("device") if request.param == "kernels" else "cpu"


SHAPES = [
    (1, 3),
    (2, 8),
    (7, 2),
    (32, 8),
    (40, 3),
    (80, 32),
    (257, 2),
    (1024, 9),
    (8192, 2),
    (2, 256),
]
MORE_SHAPES = [(3, 32), (16, 8), (33, 5), (64, 32), (100, 8), (256, 32), (784, 4), (1024, 32)]
MORE_SHAPES += [(4099, 3), (32, 256), (8192, 256), (32768, 2)]


@pytest.mark.parametrize(
    "dim, layers", SHAPES + [pytest.param(*shape, marks=pytest.mark.gpu) for shape in MORE_SHAPES]
)
def test_values_and_gradients(device, dim, layers):
    rows = max(9, min(2**23 if device == "cuda" else 2**15, 2**26 // layers**2) // (dim * layers))
    bridge.check(planar_flow, plain_planar, *draw([rows + 3], dim, layers, device), grad=True)


@pytest.mark.parametrize("direction", [planar.forward_pass, planar.backward_pass])
def test_more_rows_than_one_sweep_of_the_grid(device, card, direction):
    plan = direction(planar.Stack(2, 1, "float32", "float32", False, card))
    inputs = draw([plan.most_blocks * plan.rows_per_block + 1001], 2, 1, device)
    grad = direction is planar.backward_pass
    bridge.check(planar_flow, plain_planar, *inputs, grad=grad, repeatable=device == "cuda")


def test_standard_normal_layers_over_many_seeds(device):
    check_planar(32, 8, 256, device, grad=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(path, dtype):
    bridge.check(planar_flow, plain_planar, *draw([67], 32, 8, path, dtype), grad=True)


def test_half_precision_data_with_float32_parameters_computes_in_float32(device):
    z, *parameters = draw([67], 32, 8, device)
    z = z.bfloat16()
    results = planar_flow(z, *parameters)
    assert [result.dtype for result in results] == [torch.bfloat16] * 2
    for ours, exact in zip(results, plain_planar(z.float(), *parameters), strict=True):
        torch.testing.assert_close(ours.float(), exact, rtol=2**-8, atol=1e-5)


LAYOUTS = {
    "transposed": lambda make: make(32, 50).T,
    "misaligned": lambda make: make(50 * 32 + 1)[1:].view(50, 32),
    "odd row stride": lambda make: make(50, 35)[:, :32],
    "every other row": lambda make: make(100, 32)[::2],
    "permuted batch axes": lambda make: make(5, 3, 32).transpose(0, 1),
    "no batch axis": lambda make: make(32),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    _, w, u, b = draw([1], 32, 8, device)
    z = LAYOUTS[layout](lambda *shape: torch.randn(shape, device=device))
    bridge.check(planar_flow, plain_planar, z, w.T.contiguous().T, u, b, grad=True)


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("wanted", [(0,), (1, 3), (0, 1, 2, 3)])
def test_summed_and_unused_results_and_frozen_inputs(device, used, wanted):
    def gradients(function, tensors):
        leaves = [tensors[i].requires_grad_() for i in wanted]
        return torch.autograd.grad(function(*tensors)[used].sum(), leaves)

    inputs = draw([70], 32, 8, device, torch.float64)
    torch.testing.assert_close(gradients(planar_flow, inputs), gradients(plain_planar, inputs))


@pytest.mark.parametrize("batch", [(0,), (3, 0), (3, 5)])
def test_batch_axes(path, batch):
    inputs = [tensor.requires_grad_() for tensor in draw(batch, 2, 8, path)]
    y, log_det = planar_flow(*inputs)
    assert (y.shape, log_det.shape) == ((*batch, 2), batch)
    grads = torch.autograd.grad(y.sum() + log_det.sum(), inputs)
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in inputs]
    assert all(bool(grad.any()) == all(batch) for grad in grads)


def test_plain_value_and_its_inverse(path):
    z, *layer = one_layer(path, (0.5, -1), (1, 2), (0.3, -0.4), 0.1)
    y, log_det = planar_flow(z, *layer)
    assert_values(y, (0.2389847, -0.6366789))
    assert_values(log_det, -0.1206767)
    back, log_det = planar_flow(y, *layer, inverse=True)
    assert_values(back, (0.5, -1))
    assert_values(log_det, 0.1206767)


def test_softplus_does_not_overflow(path):
    y, log_det = planar_flow(*one_layer(path, (0.01, 0), (10, 0), (10, 0)))
    assert_values(y, (0.996713, 0))
    assert_values(log_det, 4.595287)


def test_determinant_does_not_cancel(path):
    assert_values(planar_flow(*one_layer(path, (0, 0), (1, 0), (-20, 0)), eps=0)[1], -20.0)


@pytest.mark.parametrize("s, per_layer", [(-20.0, -20.0), (1e6, math.log(1e6))])
def test_product_of_determinants_may_leave_float32(path, s, per_layer):
    z, w, u, b = one_layer(path, (0, 0), (1, 0), (s, 0))
    log_det = planar_flow(z, w.expand(16, 2), u.expand(16, 2), b.expand(16), eps=0)[1]
    assert_values(log_det, 16 * per_layer)


@pytest.mark.parametrize("inverse", [False, True])
def test_zero_weight_is_a_translation(path, inverse):
    inputs = one_layer(path, (1, 2), (0, 0), (1, 1), 0.5)
    y, log_det = planar_flow(*inputs, eps=0.1, inverse=inverse)
    assert_values(y, (0.537883, 1.537883) if inverse else (1.462117, 2.462117))
    assert log_det.item() == 0
    grads = torch.autograd.grad(y.sum() + log_det.sum(), inputs)
    on_cpu = [tensor.detach().cpu().requires_grad_() for tensor in inputs]
    results = planar_formula(*on_cpu, 0.1, inverse)
    expected = torch.autograd.grad(sum(result.sum() for result in results), on_cpu)
    torch.testing.assert_close(grads, expected, check_device=False)


def test_saturated_tanh_has_zero_gradient(path):
    inputs = one_layer(path, (89, 0), (1, 0), (1, 0))
    grads = torch.autograd.grad(planar_flow(*inputs)[1].sum(), inputs)
    assert not any(grad.any() for grad in grads)


def test_nan_and_infinity_stay_in_their_rows(device):
    z, *parameters = draw([40], 7, 2, device)
    z[3, 2], z[17, 0] = math.nan, math.inf
    bridge.check(planar_flow, plain_planar, z, *parameters)


@pytest.mark.parametrize("dim, layers", [(2, 8), (32, 8), (1024, 9)])
def test_inverse_round_trip(path, dim, layers):
    z, *parameters = draw([19], dim, layers, path, torch.float64)
    y, log_det = plain_planar(z, *parameters)
    back = planar_flow(y, *parameters, inverse=True)
    torch.testing.assert_close(back, (z, -log_det), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("s", [-60.0, -20.0, -3.0, -1.0, 0.5413, 3.0, 100.0, 1e5])
def test_inverse_leaves_no_residual_at_any_slope(path, s):
    _, *layer = [tensor.detach() for tensor in one_layer(path, (0, 0), (1, 0), (s, 0))]
    t = torch.cat([torch.logspace(-12, 6, 300), -torch.logspace(-3, 3, 50), torch.zeros(1)])
    y = torch.stack([t, torch.ones_like(t)], -1).to(path)
    z, log_det = planar_flow(y, *layer, inverse=True)
    again = plain_planar(z.double(), *(tensor.double() for tensor in layer))[0]
    # z = y - h u_hat is rounded at the size of the larger term, and the layer magnifies that.
    rounding = 2**-23 * (y.abs() + z.abs())[:, :1] * (4 * max(1, abs(s)))
    assert ((again - y).abs() <= rounding).all()
    assert log_det.isfinite().all()


@pytest.mark.parametrize("inverse", [False, True])
def test_first_and_second_derivatives(path, inverse):
    def function(*tensors):
        return planar_flow(*tensors, eps=0.01, inverse=inverse)

    inputs = [tensor.requires_grad_() for tensor in draw([3], 2, 2, path, torch.float64)]
    assert torch.autograd.gradcheck(
        function, inputs, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_second_derivatives_when_inputs_depend_on_each_other(device):
    def penalty(function, z, w, b):
        y, log_det = function(z, w, 2 * w, b)
        (grad,) = torch.autograd.grad(y.square().sum() + log_det.sum(), w, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), w)

    z, w, _, b = draw([5], 2, 2, device, torch.float64)
    w.requires_grad_()
    torch.testing.assert_close(penalty(planar_flow, z, w, b), penalty(plain_planar, z, w, b))


def test_transforms_that_cannot_see_a_launch_get_the_formula(device):
    z, *parameters = draw([5], 2, 2, device, torch.float64)
    expected = torch.func.jacrev(plain_planar)(z, *parameters)
    torch.testing.assert_close(torch.func.jacrev(planar_flow)(z, *parameters), expected)
    with forward_ad.dual_level():
        y = planar_flow(forward_ad.make_dual(z, torch.ones_like(z)), *parameters)[0]
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, expected[0].sum((2, 3)))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.gpu)]
)
def test_a_call_is_one_launch_and_no_torch_arithmetic(device, dtype):
    flow = models.PlanarFlow(80, 32).to(device, dtype)
    z = torch.randn(9, 80, device=device, dtype=dtype)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with bridge.trace() as launches, torch.profiler.profile(activities=activities) as profile:
        flow(z)
    assert len(launches) == 1
    assert all("empty" in e.name for e in profile.events() if e.name.startswith("aten::"))


def test_backward_keeps_the_input_and_one_number_per_row_and_layer(device):
    flow, z, kept = models.PlanarFlow(32, 8).to(device), torch.randn(50, 32, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        flow(z)
    known = {tensor.data_ptr() for tensor in (z, *flow.parameters())}
    assert sum(tensor.numel() for tensor in kept if tensor.data_ptr() not in known) <= 50 * 8


def test_a_write_behind_torchs_back_takes_effect(device):
    flow, z = models.PlanarFlow(2, 8).to(device), torch.randn(9, 2, device=device)
    before = flow(z)[0]
    flow.u.data.mul_(0.5)
    assert not torch.allclose(flow(z)[0], before)
    assert torch.equal(
        flow(z)[0], planar_flow(z, flow.w.clone(), flow.u.clone(), flow.b.clone())[0]
    )


@pytest.mark.parametrize("dim", [3, 32, 40])
def test_same_seed_and_same_checkpoint_as_per_layer_parameters(dim):
    torch.manual_seed(5)
    theirs = nn.Sequential(PlainPlanarFlow(dim, 12))
    torch.manual_seed(5)
    seeded, loaded = models.PlanarFlow(dim, 12), nn.Sequential(models.PlanarFlow(dim, 12))
    checkpoint = theirs.state_dict()
    loaded.load_state_dict(checkpoint, strict=True)
    assert len(checkpoint) == 36
    for flow in (seeded, loaded[0]):
        assert torch.equal(flow.w, torch.stack(list(theirs[0].w)))
        assert torch.equal(flow.u, torch.stack(list(theirs[0].u)))
        assert torch.equal(flow.b, torch.zeros(12))


@pytest.mark.parametrize("dim, layers", [(4, 2), (4, 4), (5, 3)])
def test_a_checkpoint_of_another_shape_is_refused(dim, layers):
    with pytest.raises(RuntimeError, match="size mismatch for w"):
        models.PlanarFlow(4, 3).load_state_dict(PlainPlanarFlow(dim, layers).state_dict())


def test_copies_and_pickles(device):
    flow, z = models.PlanarFlow(2, 8, eps=0.1).to(device), torch.randn(9, 2, device=device)
    expected = flow(z)
    for twin in (copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        assert twin.w.data_ptr() != flow.w.data_ptr()
        torch.testing.assert_close(twin(z), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_float32(path, dtype):
    flow, z = models.PlanarFlow(32, 8).to(path), torch.randn(9, 32, device=path).to(dtype)
    with torch.autocast(path, torch.bfloat16):
        results = flow(z)
    torch.testing.assert_close(results, flow(z.float()), rtol=0, atol=0)


def test_torch_compile_runs_the_kernels(device):
    flow = models.PlanarFlow(32, 8).to(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(flow, fullgraph=True, backend=backend)
    for rows in (9, 20, 31):  # The second size makes the batch axis dynamic.
        z, found = torch.randn(rows, 32, device=device, requires_grad=True), []
        for module in (flow, compiled):
            with bridge.trace() as launches:
                y, log_det = module(z)
                grads = torch.autograd.grad(y.sum() + log_det.sum(), [z, *flow.parameters()])
            found.append((y, log_det, grads, len(launches)))
        torch.testing.assert_close(found[1], found[0], rtol=0, atol=0)


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    flow, z = models.PlanarFlow(24, 5).cuda(), torch.randn(999, 24, device="cuda")

    def step():
        y, log_det = flow(z)
        return y.detach(), torch.autograd.grad(y.sum() + log_det.sum(), list(flow.parameters()))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # This also compiles, and proves that nothing synchronises.
        captured = step()
    z.normal_()
    flow.w.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [2, 9])
def test_more_than_two_to_the_31_elements(layers):
    _, *parameters = draw([1], 256, layers, "cuda")
    tail = torch.randn(16, 256, device="cuda").bfloat16().requires_grad_()
    expected = planar_flow(tail, *parameters)
    (expected_grad,) = torch.autograd.grad(expected[1].sum(), tail)
    with much_gpu_memory():
        z = torch.zeros(2**23 + 16, 256, device="cuda", dtype=torch.bfloat16)
        z[-16:] = tail.detach()
        y, log_det = planar_flow(z.requires_grad_(), *parameters)
        (grad,) = torch.autograd.grad(log_det.sum(), z)
        found = y[-16:].detach().clone(), log_det[-16:].detach().clone(), grad[-16:].clone()
        del z, y, log_det, grad
    torch.testing.assert_close(found, (*expected, expected_grad), rtol=0, atol=0)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: models.PlanarFlow(0, 2), ValueError, "dim must be from 1"),
        (lambda: models.PlanarFlow(2.0, 2), TypeError, "dim must be an integer"),
        (lambda: models.PlanarFlow(2, 0), ValueError, "num_flows"),
        (lambda: models.PlanarFlow(2, 2, eps=-1), ValueError, "eps"),
        (lambda: models.PlanarFlow(2, 2)(torch.ones(4, 3)), ValueError, r"\(\.\.\., 2\).*\(4, 3\)"),
        (lambda: models.PlanarFlow(2, 2)(torch.ones(4, 2).double()), TypeError, "float64.*float32"),
        (lambda: models.PlanarFlow(2, 2)(torch.ones(4, 2).long()), TypeError, "int64"),
        (lambda: models.PlanarFlow(2, 2)(torch.ones(4, 2, device="meta")), ValueError, "device"),
        (lambda: planar_flow(*torch.ones(3, 2, 2), torch.ones(3)), ValueError, r"b \(\.\.\., K\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "dim, layers, dtype, inverse",
    [(32, 8, "float32", False), (1024, 32, "bfloat16", True), (7, 2, "float64", False)],
)
def test_nvrtc_compiles_without_spills(dim, layers, dtype, inverse):
    stack = planar.Stack(dim, layers, dtype, dtype, inverse, EMULATED)
    forward = planar.forward_pass(stack)
    plans = [forward, forward.prepare, planar.backward_pass(stack), planar.finish_plan(stack)]
    for plan in filter(None, [*plans, partials.sum_plan(1, dtype)]):
        reports = assert_compiles(plan.kernel)
        assert plan is not forward or " 0 bytes spill stores" in reports[1].log
