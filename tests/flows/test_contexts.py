"""A context broadcasts against the batch, and reaches every layer that takes one."""

import pytest
import torch
from nflows.nn.nets import ResidualNet
from torch import distributions, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import models
from models import AffineCoupling, Flow, FlowTransform


class Shift(nn.Module):
    """Its context is optional, so that one which is dropped raises nothing."""

    def forward(self, z, context=None):
        return (z if context is None else z + context.sum(-1, keepdim=True)), 0.0

    def inverse(self, y, context=None):
        return self.forward(y, None if context is None else -context)


class Negate(nn.Module):
    def forward(self, z):
        return -z, z.new_zeros(z.shape[:-1])

    inverse = forward


class PassesOn(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.inverse = inner, inner.inverse

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "fuse": models.fuse,
    "compile": compiled,
    "both": lambda module: compiled(models.fuse(module)),
    "checkpoint": checkpoint_wrapper,
    "a wrapper of one's own": PassesOn,
    "flow": lambda module: Flow(2, [module]),
    "fused flow": lambda module: models.fuse(Flow(2, [models.fuse(module)])),
    "transform": FlowTransform,
    "inverse": lambda module: FlowTransform(Flow(2, [module], normalizing=True)).inv,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_context_reaches_wrapped_layers_that_take_one_and_no_others(device, wrap):
    coupling = AffineCoupling([1, 0], context=3, hidden=(4,))
    plain = Flow(2, [Negate(), Shift(), Negate(), coupling]).to(device)
    wrapped = Flow(2, [wrap(Negate()), wrap(Shift()), wrap(Negate()), coupling]).to(device)
    z, context = torch.randn(5, 2, device=device), torch.randn(5, 3, device=device)
    torch.testing.assert_close(wrapped(z, context), plain(z, context))
    torch.testing.assert_close(wrapped.log_prob(z, context), plain.log_prob(z, context))


@pytest.mark.parametrize("wrap", ["fuse", "compile", "checkpoint"])
def test_a_wrapped_conditioner_gets_the_context_as_it_would_bare(device, wrap):
    mask, net = torch.tensor([1, 0]).view(2, 1, 1), nn.Sequential(nn.Conv2d(4, 2, 1), nn.Tanh())
    bare, wrapped = (AffineCoupling(mask, own).to(device) for own in (net, WRAPPERS[wrap](net)))
    z, context = torch.randn(2, 5, 2, 3, 3, device=device), torch.randn(5, 3, device=device)
    torch.testing.assert_close(wrapped(z, context), bare(z, context))


def test_any_conditioner_of_one_argument_gets_the_context_as_features(device):
    mask, conv = torch.tensor([1, 0]).view(2, 1, 1), nn.Conv2d(4, 2, 1)
    alone, listed = (AffineCoupling(mask, own).to(device) for own in (conv, nn.Sequential(conv)))
    z, context = torch.randn(5, 2, 3, 3, device=device), torch.randn(3, device=device)
    torch.testing.assert_close(alone(z, context), listed(z, context))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_a_scripted_conditioner_gets_the_context(device):
    net = nn.Bilinear(1, 3, 2).to(device)
    bare, scripted = (
        AffineCoupling([1, 0], own).to(device) for own in (net, torch.jit.script(net))
    )
    z, context = torch.randn(5, 2, device=device), torch.randn(3, device=device)
    torch.testing.assert_close(scripted(z, context), bare(z, context))


@pytest.fixture
def layer(device):
    """nflows' networks join and gate along axis 1, so they take exactly one batch axis."""
    return AffineCoupling([1, 0, 1, 0], ResidualNet(2, 4, 8, context_features=5)).to(device)


@pytest.mark.parametrize(
    ("shape", "batch"),
    [((), ()), ((5,), ()), ((2, 3), ()), ((), (3,)), ((3,), (3,)), ((2,), (3, 1))],
)
def test_contexts_broadcast_for_a_conditioner_that_cannot(device, layer, shape, batch):
    flow, context = Flow(4, [layer]).to(device), torch.randn(*batch, 5, device=device)
    x, log_prob = flow.rsample_and_log_prob(shape, context)
    assert x.shape == (*shape, *batch, 4)
    rows = x.reshape(-1, 4), context.expand(*shape, *batch, 5).reshape(-1, 5)
    expected = flow.log_prob(*rows).view(log_prob.shape)
    base = distributions.Normal(torch.zeros(4, device=device), 1.0)
    adapted = distributions.TransformedDistribution(base, FlowTransform(layer, context))
    assert adapted.sample(shape).shape == x.shape
    for found in (log_prob, flow.log_prob(x, context), adapted.log_prob(x)):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("events", "contexts"), [((7,), ()), ((7,), (1,)), ((), (7,))])
def test_a_layer_by_itself_broadcasts(device, layer, events, contexts):
    z, context = torch.randn(*events, 4, device=device), torch.randn(*contexts, 5, device=device)
    torch.testing.assert_close(layer(z, context), layer(z.expand(7, 4), context.expand(7, 5)))


class Sees(nn.Module):
    def forward(self, kept, context):
        self.seen = kept.shape, context.shape
        return torch.cat([kept, kept], dim=-1)


@pytest.mark.parametrize(
    ("event", "context"),
    [
        ((2,), torch.zeros(3, dtype=torch.int64)),
        ((2,), torch.zeros(3, 1, 3, 3)),
        ((3, 2), torch.zeros(3, 5)),
    ],
    ids=["labels", "images", "one for each set"],
)
def test_a_context_for_each_event_arrives_as_it_is(device, event, context):
    flow = Flow(event, [AffineCoupling([1, 0], conditioner := Sees())]).to(device)
    flow.log_prob(torch.randn(3, *event, device=device), context.to(device))
    assert conditioner.seen == ((3, *event[:-1], 1), context.shape)


@pytest.mark.parametrize("shape", [(), (1, 3, 3)])
def test_contexts_of_other_ranks_broadcast(device, shape):
    flow = Flow(2, [AffineCoupling([1, 0], conditioner := Sees())], context_dims=len(shape))
    x = flow.to(device).sample(4, torch.zeros(3, *shape, device=device))
    assert (x.shape, conditioner.seen) == ((4, 3, 2), ((12, 1), (12, *shape)))


def test_a_flow_of_other_peoples_layers_compiles_as_one_graph(device, layer):
    flow = Flow(4, [Shift(), Negate(), Flow(4, [layer]), distributions.ExpTransform()]).to(device)
    x, context = torch.rand(2, 3, 4, device=device), torch.randn(3, 5, device=device)
    log_prob = torch.compile(flow.log_prob, fullgraph=True, backend="eager")
    torch.testing.assert_close(log_prob(x, context), flow.log_prob(x, context))
