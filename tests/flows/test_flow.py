import copy
import pickle

import pytest
import torch
from torch import distributions, nn

import bridge
from models import AffineCoupling, Flow, FlowTransform, PlanarFlow, SplineFlow


def small_flow(dim=5, context=0, **options):
    return SplineFlow(dim, context, **{"layers": 3, "bins": 4, "hidden": (8,)} | options)


def test_a_density_in_two_dimensions_integrates_to_one(device):
    flow = small_flow(2, layers=2).to(device)
    axis = torch.linspace(-6, 6, 161, device=device)
    with torch.no_grad():
        density = flow.log_prob(torch.cartesian_prod(axis, axis)).exp()
    assert density.sum().item() * (12 / 160) ** 2 == pytest.approx(1, abs=2e-3)


def test_a_sample_comes_with_its_density_in_one_pass(device):
    flow, context = small_flow(context=2).to(device), torch.randn(9, 2, device=device)
    with bridge.trace() as launches:
        x, log_prob = flow.rsample_and_log_prob((), context)
    assert [launch.name for launch in launches] == ["whole_flow_pick", "whole_flow_forward"]
    assert x.requires_grad
    torch.testing.assert_close(log_prob, flow.log_prob(x, context), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("own_base", [False, True])
def test_an_empty_batch_has_an_empty_density(device, own_base):
    normal = distributions.Normal(torch.zeros(5, device=device), 1.0)
    flow = Flow(normal if own_base else 5, small_flow().transforms).to(device)
    x, log_prob = flow.rsample_and_log_prob((3, 0))
    assert x.shape == (3, 0, 5)
    assert log_prob.shape == flow.log_prob(x).shape == (3, 0)
    grads = torch.autograd.grad(log_prob.sum(), list(flow.parameters()))
    assert not any(grad.any() for grad in grads)


def test_each_context_gets_samples_of_its_own():
    flow, context = small_flow(context=2), torch.zeros(3, 2)
    x = flow.sample((4, 6), context)
    assert x.shape == (4, 6, 3, 5)
    assert not x.requires_grad
    assert not torch.equal(x[:, :, 0], x[:, :, 1])
    assert flow.log_prob(x, context).shape == (4, 6, 3)


def test_one_feature_with_a_context_integrates_to_one(device):
    axis, context = torch.linspace(-7, 7, 2001, device=device), torch.randn(2, device=device)
    flow = small_flow(1, context=2).to(device)
    density = flow.log_prob(axis[:, None], context.expand(2001, 2)).exp()
    torch.testing.assert_close(flow.log_prob(axis[:, None], context).exp(), density)
    assert torch.trapezoid(density, axis).item() == pytest.approx(1, abs=1e-3)


def test_torch_transforms_go_beside_ours():
    base = distributions.Normal(torch.zeros(4).double(), torch.ones(4).double())
    layer, planar = AffineCoupling([1, 0, 0, 1]).double(), PlanarFlow(4, 2).double()
    scale = distributions.AffineTransform(0.5, 0.3)
    last = [distributions.ReshapeTransform((4,), (2, 2)), distributions.StickBreakingTransform()]
    flow = Flow(base, [scale, layer, FlowTransform(planar).inv, *last])
    expected = distributions.TransformedDistribution(
        base, [scale, FlowTransform(layer), FlowTransform(planar).inv, *last]
    )
    x, log_prob = flow.rsample_and_log_prob(6)
    assert x.shape == (6, 2, 3)
    torch.testing.assert_close(log_prob, expected.log_prob(x))
    torch.testing.assert_close(flow.log_prob(x), log_prob)
    assert set(flow.parameters()) == {*layer.parameters(), *planar.parameters()}


class ConditionalNormal(nn.Linear):
    def forward(self, context):
        return distributions.Independent(distributions.Normal(super().forward(context), 1.0), 1)


def test_the_base_may_depend_on_the_context():
    base, x, context = ConditionalNormal(2, 3), torch.randn(4, 3), torch.randn(4, 2)
    flow = Flow(base, [distributions.AffineTransform(0.0, 2.0)])
    expected = distributions.Normal(2 * base(context).mean, 2.0).log_prob(x).sum(-1)
    torch.testing.assert_close(flow.log_prob(x, context), expected)
    assert flow.sample(7, context).shape == (7, 4, 3)


def test_a_flow_is_a_layer_of_another():
    inner, x, context = small_flow(context=2), torch.randn(4, 5), torch.randn(4, 2)
    assert torch.equal(Flow(5, [inner]).log_prob(x, context), inner.log_prob(x, context))


def test_copies_give_the_same_density(device):
    flow, x = small_flow().to(device), torch.randn(9, 5, device=device)
    loaded = small_flow().to(device)
    loaded.load_state_dict(flow.state_dict())
    for other in (copy.deepcopy(flow), pickle.loads(pickle.dumps(flow)), loaded):
        assert torch.equal(other.log_prob(x), flow.log_prob(x))


def loss_and_gradients(log_prob, flow, *inputs):
    loss = log_prob(*inputs).mean()
    return loss, torch.autograd.grad(loss, list(flow.parameters()))


def test_second_derivatives(device):
    flow = small_flow(3).to(device, torch.float64)
    x = torch.randn(2, 3, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(flow.log_prob, x, fast_mode=True)


def test_compiles_as_one_graph(device):
    flow = small_flow(context=2).to(device)
    compiled = torch.compile(flow.log_prob, fullgraph=True, backend="aot_eager")
    inputs = torch.randn(9, 5, device=device), torch.randn(9, 2, device=device)
    expected = loss_and_gradients(flow.log_prob, flow, *inputs)
    torch.testing.assert_close(loss_and_gradients(compiled, flow, *inputs), expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_loss_and_gradients_for_new_data(device):
    flow, x = small_flow().to(device), torch.randn(64, 5, device=device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loss_and_gradients(flow.log_prob, flow, x)
    with torch.cuda.graph(graph, stream=stream):
        found = loss_and_gradients(flow.log_prob, flow, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(found, loss_and_gradients(flow.log_prob, flow, x))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="neither the base nor a transform"):
        small_flow().log_prob(torch.zeros(5), torch.zeros(2))
    with pytest.raises(ValueError, match=r"events of shape \(1,\)"):
        Flow(1, [AffineCoupling([0, 1])]).log_prob(torch.zeros(2))
    with pytest.raises(TypeError, match="got Linear"):
        Flow(2, [nn.Linear(2, 2)])
    with pytest.raises(ValueError, match="layers must be at least 1"):
        SplineFlow(2, layers=0)
