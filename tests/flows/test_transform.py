import copy

import pyro
import pytest
import torch
from torch import distributions, nn

import bridge
from models import AffineCoupling, Flow, FlowTransform, PlanarFlow, SplineTransform
from models.functional import planar_flow, rq_spline


def normal(dim, device):
    loc = torch.zeros(dim, device=device)
    return pyro.distributions.Normal(loc, torch.ones_like(loc)).to_event(1)


@pytest.fixture
def layer(device):
    return AffineCoupling([True, False, False], hidden=(8,)).to(device)


@pytest.fixture
def distribution(device, layer):
    return distributions.TransformedDistribution(normal(3, device), FlowTransform(layer))


def test_the_density_of_data_takes_one_launch(device, layer, distribution):
    x = torch.randn(9, 3, device=device)
    with bridge.trace() as launches:
        found = distribution.log_prob(x)
    assert len(launches) == 1
    torch.testing.assert_close(found, Flow(3, [layer]).to(device).log_prob(x))


def test_a_sample_and_its_density_take_one_launch(layer, distribution):
    with bridge.trace() as launches:
        x = distribution.rsample((9,))
        found = distribution.log_prob(x)
    assert len(launches) == 1
    expected = distribution.log_prob(x.clone())
    weights = list(layer.parameters())
    grads = [torch.autograd.grad(p.sum(), weights, retain_graph=True) for p in (found, expected)]
    torch.testing.assert_close((found, grads[0]), (expected, grads[1]))


@pytest.mark.parametrize("change", ["weights", "fused optimiser", "sample", "gradient mode"])
def test_no_answer_is_stale(layer, distribution, change):
    x = distribution.sample((9,))
    with torch.no_grad():
        if change == "weights":
            layer.conditioner[2].bias += 1
        elif change == "fused optimiser":
            bias = layer.conditioner[2].bias
            bias.grad = torch.ones_like(bias)
            torch.optim.Adam([bias], lr=1.0, fused=True).step()
        elif change == "sample":
            x += 1
    with torch.set_grad_enabled(change == "gradient mode"):
        found, expected = distribution.log_prob(x), distribution.log_prob(x.clone())
    assert torch.equal(found, expected)
    assert found.requires_grad == expected.requires_grad


@pytest.mark.parametrize("mode", ["inference", "compiled"])
def test_a_write_that_leaves_no_version_is_seen(distribution, mode):
    def moved():
        x = distribution.rsample((9,))
        return distribution.log_prob(x.add_(1)), x

    with torch.inference_mode() if mode == "inference" else torch.no_grad():
        found, x = (moved if mode == "inference" else torch.compile(moved, backend="eager"))()
    torch.testing.assert_close(found, distribution.log_prob(x.clone()))


@pytest.mark.parametrize("change", ["eval", "a torch transform's tensor"])
def test_no_answer_outlives_the_map(device, change):
    shift = torch.zeros(2, device=device)
    layer = AffineCoupling([1, 0], nn.Sequential(nn.Linear(1, 2), nn.Dropout()))
    transform = FlowTransform(Flow(2, [layer, distributions.AffineTransform(shift, 1.0)]))
    transform.to(device).train(change == "eval")
    y = transform(torch.randn(9, 2, device=device))
    transform.eval() if change == "eval" else shift.add_(1)
    assert torch.equal(transform.inv(y), transform.module.inverse(y)[0])


class Amortized(nn.Module):
    """Takes per-sample weights, and counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, z, w, u, b):
        self.calls += 1
        return planar_flow(z, w, u, b)

    def inverse(self, y, w, u, b):
        return planar_flow(y, w, u, b, inverse=True)


@pytest.mark.parametrize("kind", ["layer", "flow", "weights"])
def test_each_set_of_arguments_gets_noise_of_its_own(device, kind):
    layer = AffineCoupling([1, 0, 1], context=2, hidden=(4,))
    module = {"layer": layer, "flow": Flow(3, [layer]), "weights": Amortized()}[kind].to(device)
    shapes = [(5, 1, 3), (5, 1, 3), (5, 1)] if kind == "weights" else [(5, 2)]
    transform = FlowTransform(module, *[torch.ones(shape, device=device) for shape in shapes])
    distribution = distributions.TransformedDistribution(normal(3, device), transform)
    assert (distribution.batch_shape, distribution.event_shape) == ((5,), (3,))
    assert transform.inv.forward_shape((7, 1, 3)) == (7, 5, 3)
    assert transform.forward_shape((5, 3)) == (5, 3)
    assert getattr(module, "calls", 0) == 0
    assert distribution.sample((2,))[..., 0].unique().numel() == 10


@pytest.mark.parametrize("normalizing", [False, True])
def test_a_flow_has_the_shapes_and_the_support_of_its_steps(device, normalizing):
    steps = [distributions.ReshapeTransform((4,), (2, 2)), distributions.StickBreakingTransform()]
    given = [step.inv for step in reversed(steps)] if normalizing else steps
    transform = FlowTransform(Flow(4, given, normalizing=normalizing))
    ours = distributions.TransformedDistribution(normal(4, device), transform)
    theirs = distributions.TransformedDistribution(normal(4, device), steps)
    x = ours.sample((5,))
    assert (ours.batch_shape, ours.event_shape) == ((), (2, 3))
    assert transform.inverse_shape(x.shape) == (5, 4)
    assert ours.support.check(torch.stack([x[0], 2 * x[0]])).tolist() == [True, False]
    torch.testing.assert_close(ours.log_prob(x.clone()), theirs.log_prob(x))


def test_the_same_data_can_be_trained_on_again(device, layer, distribution):
    x = torch.randn(9, 3, device=device)
    distribution.log_prob(x).sum().backward()
    once = layer.conditioner[0].bias.grad.clone()
    distribution.log_prob(x).sum().backward()
    torch.testing.assert_close(layer.conditioner[0].bias.grad, 2 * once)


def test_the_log_det_of_another_pair_is_computed(device, layer):
    transform, (a, b) = FlowTransform(layer), torch.randn(2, 9, 3, device=device)
    y = transform(a)
    transform(b)
    assert torch.equal(transform.log_abs_det_jacobian(a, y), layer(a)[1])


def test_caching_can_be_turned_off_and_a_used_transform_copied(device, layer):
    transform, z = FlowTransform(layer), torch.randn(9, 3, device=device)
    assert transform.inv(transform(z)) is z
    uncached = transform.with_cache(0)
    y = uncached(z)
    assert torch.equal(copy.deepcopy(uncached)(z), y)
    assert uncached.inv(y) is not z


def test_further_arguments_reach_the_module():
    layer, z, context = AffineCoupling([0, 1], context=2), torch.randn(4, 2), torch.randn(4, 2)
    assert torch.equal(FlowTransform(layer, context)(z), layer(z, context)[0])


def test_the_spline_as_a_transform(device):
    groups = [torch.randn(9, 5, size, device=device) for size in (8, 8, 7)]
    base = distributions.Normal(torch.zeros((), device=device), 1.0)
    distribution = distributions.TransformedDistribution(base, SplineTransform(*groups))
    assert distribution.batch_shape == (9, 5)
    x = torch.randn(9, 5, device=device)
    with bridge.trace() as launches:
        found = distribution.log_prob(x)
    assert len(launches) == 1
    z, log_det = rq_spline(x, *groups, inverse=True)
    torch.testing.assert_close(found, base.log_prob(z) + log_det)


def test_pyro_svi_fits_a_shifted_normal(device):
    layers = [AffineCoupling(mask, hidden=()) for mask in ([0, 1], [1, 0])]
    transform = FlowTransform(Flow(2, [PlanarFlow(2, 1), *layers])).to(device)
    mean = torch.tensor([1.5, -1.0], device=device)

    def model():
        with pyro.plate("particles", 64):
            pyro.sample("z", pyro.distributions.Normal(mean, 0.5).to_event(1))

    def guide():
        pyro.module("flow", transform)
        posterior = pyro.distributions.TransformedDistribution(normal(2, device), [transform])
        with pyro.plate("particles", 64):
            pyro.sample("z", posterior)

    with pyro.get_param_store().scope():
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
        divergences = [svi.step() / 64 for _ in range(120)]
    assert divergences[0] > 2
    assert abs(sum(divergences[-20:]) / 20) < 0.15
