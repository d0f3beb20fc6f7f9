"""What must hold for every transform. A new one needs a row in ``TRANSFORMS``."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import bridge
from bridge.op.base import Op
from models.flows.autoregressive import MaskedAutoregressive
from models.flows.coupling import AffineCoupling, SplineCoupling
from models.flows.described import VectorLayer
from models.flows.linear import ActNorm, LULinear
from models.flows.permutation import Permutation
from models.flows.planar import PlanarFlow, planar_flow
from models.flows.radial import RadialFlow, radial_flow
from models.flows.spline import rq_spline
from models.flows.sylvester import SylvesterFlow

DIM, LAYERS, ROWS = 3, 2, 5
MASK = [True, False, False]


class PerSample(nn.Module):
    """A function whose three weights have one set for each of ``ROWS`` samples."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Parameter(torch.empty(ROWS, *shape)) for shape in shapes)

    def forward(self, z):
        return self.function(z, self.a, self.b, self.c)

    def inverse(self, y):
        return self.function(y, self.a, self.b, self.c, inverse=True)


def summed_spline(x, *weights, inverse=False):
    return rq_spline(x, *weights, inverse=inverse, event_dims=1)


class Inverted(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, y):
        return self.transform.inverse(y)


TRANSFORMS = {
    "planar": lambda: PlanarFlow(DIM, LAYERS, eps=0.0),
    "per-sample planar": lambda: PerSample(planar_flow, (LAYERS, DIM), (LAYERS, DIM), (LAYERS,)),
    "radial": lambda: RadialFlow(DIM, LAYERS),
    "per-sample radial": lambda: PerSample(radial_flow, (LAYERS, DIM), (LAYERS,), (LAYERS,)),
    "triangular Sylvester": lambda: SylvesterFlow(DIM, LAYERS),
    "Householder Sylvester": lambda: SylvesterFlow(DIM, LAYERS, reflections=2),
    "spline": lambda: PerSample(summed_spline, (DIM, 4), (DIM, 4), (DIM, 3)),
    "affine coupling": lambda: AffineCoupling(MASK, hidden=(4,)),
    "spline coupling": lambda: SplineCoupling(MASK, bins=4, hidden=(4,)),
    "permutation": lambda: Permutation([2, 0, 1]),
    "autoregressive": lambda: MaskedAutoregressive(DIM, 0, (4,), "spline", order=[1, 2, 0], bins=4),
    "LU": lambda: LULinear(DIM),
    "ActNorm": lambda: ActNorm(DIM).eval(),
}


@pytest.fixture(params=TRANSFORMS)
def name(request):
    return request.param


def build(name, device, dtype=torch.float32):
    transform = TRANSFORMS[name]()
    for parameter in transform.parameters():
        nn.init.normal_(parameter, std=0.7)
    return transform.to(device, dtype)


@pytest.fixture(params=["forward", "inverse"])
def directed(request, name, device):
    """One direction of a transform, as a module in float32."""
    transform = build(name, device)
    return transform if request.param == "forward" else Inverted(transform)


def is_described(transform):
    return any(isinstance(module, VectorLayer) for module in transform.modules())


def samples(device, dtype=torch.float32, batch=(ROWS,)):
    return torch.randn(*batch, DIM, device=device).to(dtype).requires_grad_()


def as_function(module, z):
    """Return ``module`` as a function of its input and its parameters, and those."""
    names = [key for key, _ in module.named_parameters()]

    def function(z, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), z)

    return function, (z, *module.parameters())


def results_and_gradients(function, module, z):
    y, log_det = function(z)
    loss = y.sin().sum() + log_det.cos().sum()
    return y, log_det, *torch.autograd.grad(loss, (z, *module.parameters()))


def test_round_trip(name, device):
    transform, z = build(name, device, torch.float64), samples(device, torch.float64)
    y, log_det = transform(z)
    assert not torch.allclose(y, z)
    torch.testing.assert_close(transform.inverse(y), (z, -log_det), rtol=1e-9, atol=1e-9)


def test_log_det_is_that_of_the_jacobian(directed, device):
    z = samples(device, torch.float64)
    y, log_det = directed.double()(z)
    rows = [torch.autograd.grad(y[:, i].sum(), z, retain_graph=True)[0] for i in range(DIM)]
    expected = torch.stack(rows, dim=1).cpu().slogdet().logabsdet
    torch.testing.assert_close(log_det.cpu(), expected, rtol=0, atol=1e-6)  # Planar adds an eps.


def test_gradcheck(directed, device):
    function, tensors = as_function(directed.double(), samples(device, torch.float64))
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)


def test_second_derivatives(directed, device):
    z = samples(device, torch.float64)
    function, tensors = as_function(directed.double(), z)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)
    # That compares the formula with itself, so also tie the formula to the kernels.
    loss = sum(result.sin().sum() for result in directed(z))
    by_formula = torch.autograd.grad(loss, tensors, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, tensors), by_formula)


def test_save_and_load(name, device):
    transform, z = build(name, device), samples(device)
    file = io.BytesIO()
    torch.save(transform.state_dict(), file)
    file.seek(0)
    loaded = build(name, device)
    loaded.load_state_dict(torch.load(file), strict=True)
    for twin in (loaded, copy.deepcopy(transform), pickle.loads(pickle.dumps(transform))):
        torch.testing.assert_close(twin(z), transform(z), rtol=0, atol=0)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_accuracy_and_repeatability(name, directed, device, bits):
    # The half types differ only in conversions, so each direction compiles one of them.
    half = torch.float16 if isinstance(directed, Inverted) else torch.bfloat16
    dtype = {16: half, 32: torch.float32, 64: torch.float64}[bits]

    def in_torch(z, *parameters):
        with mock.patch.object(Op, "__call__", Op.in_torch):
            return function(z, *parameters)

    function, tensors = as_function(directed.to(dtype), samples(device, dtype))
    if name == "autoregressive" and bits == 32:
        # Each spline feeds the next, so a steep one amplifies the rounding of a knot.
        def case(seed):
            return function, in_torch, *[0.7 * torch.randn_like(tensor) for tensor in tensors]

        bridge.check_median(case, seeds=7, grad=True)
    else:
        bridge.check(function, in_torch, *tensors, grad=True)


def test_batch_axes_and_strides(directed, device):
    z = torch.randn(DIM, ROWS, 3, device=device).permute(2, 1, 0).requires_grad_()
    y, log_det, grad, *_ = results_and_gradients(directed, directed, z)
    assert y.shape == z.shape and log_det.shape == (3, ROWS)
    part = results_and_gradients(directed, directed, z[2].contiguous())
    torch.testing.assert_close((y[2], log_det[2], grad[2]), part[:3])


def test_an_empty_batch(directed, device):
    y, log_det, _, *grads = results_and_gradients(
        directed, directed, samples(device, batch=(0, ROWS))
    )
    assert y.shape == (0, ROWS, DIM) and log_det.shape == (0, ROWS)
    assert not any(grad.any() for grad in grads)


def test_repeated_calls_follow_their_inputs(directed, device):
    for _ in range(4):
        z = samples(device)
        nn.init.normal_(next(directed.parameters(), z), std=0.7)
        found = results_and_gradients(directed, directed, z)
    with mock.patch.object(Op, "__call__", Op.in_torch):
        expected = results_and_gradients(directed, directed, z)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_wrong_dim_is_refused(directed, device):
    with pytest.raises(ValueError, match="shape"):
        directed(torch.randn(ROWS, DIM + 1, device=device))


def test_torch_compile(directed, device):
    torch.compiler.reset()
    # A described layer runs other kernels under a compiler, which round differently.
    dtype = torch.float64 if is_described(directed) else torch.float32
    compiled = torch.compile(directed.to(dtype), fullgraph=True, backend="aot_eager")
    z = samples(device, dtype)
    torch.testing.assert_close(
        results_and_gradients(compiled, directed, z), results_and_gradients(directed, directed, z)
    )


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_inputs(directed, device):
    z, stream = samples(device), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results_and_gradients(directed, directed, z)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = [result.detach() for result in results_and_gradients(directed, directed, z)]
    for tensor in (z, *directed.parameters()):
        nn.init.normal_(tensor, std=0.7)
    graph.replay()
    torch.testing.assert_close(captured, results_and_gradients(directed, directed, z))


@pytest.mark.gpu
def test_the_host_never_waits(directed, device):
    z = samples(device)
    if is_described(directed):
        results_and_gradients(
            directed, directed, z
        )  # The first call reads masks and uploads plans.
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = results_and_gradients(directed, directed, z)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)
