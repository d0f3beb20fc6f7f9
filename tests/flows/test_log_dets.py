"""Each event gets one log-det, whatever its steps and its base are made of."""

import copy
import math
import pickle

import pytest
import torch
from torch import distributions as D
from torch import nn

import models
from models import AffineCoupling, Flow, FlowTransform, Permutation


class Twice(nn.Module):
    """Doubles vectors of 4, and gives its log-det the shape that it is told."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, z):
        return 2 * z, z.new_full(self.shape, 4 * math.log(2))

    def inverse(self, y):
        return y / 2, -self(y)[1]


@pytest.mark.parametrize("shape", [(3, 2), (3, 1), ()])
def test_a_log_det_that_broadcasts_counts_for_each_vector(device, shape):
    x = torch.randn(3, 2, 4, device=device)
    expected = D.Normal(x.new_zeros(()), 2.0).log_prob(x).sum((1, 2))
    torch.testing.assert_close(Flow((2, 4), [Twice(shape)]).to(device).log_prob(x), expected)


@pytest.mark.parametrize(
    ("event", "shape"), [((3, 4), (3,)), ((4,), (3, 1)), ((4,), (3, 4)), ((4,), (2,))]
)
def test_a_log_det_of_another_shape_is_refused(event, shape):
    with pytest.raises(ValueError, match="Twice gave a log-det of shape"):
        Flow(event, [Twice(shape)]).log_prob(torch.zeros(3, *event))


def test_a_transform_refuses_a_wrong_or_missing_log_det():
    with pytest.raises(ValueError, match="Twice gave a log-det of shape"):
        FlowTransform(Twice((3, 1)))(torch.zeros(3, 4))
    layer = nn.Identity()
    layer.inverse = layer.forward
    with pytest.raises(TypeError, match="Identity must return values and a log-det"):
        Flow(4, [layer])(torch.zeros(2, 4))


@pytest.mark.parametrize("conditional", [False, True])
def test_a_base_that_is_called_decides_the_event(device, conditional):
    base = D.Independent(D.Normal(torch.zeros(2, 3, device=device), 1.0), 2)
    z = torch.randn(4, 2, 3, device=device)
    make, given = (lambda context: base, (z[0, 0],)) if conditional else (lambda: base, ())
    flow = Flow(make, [D.ExpTransform()])
    x, log_det = flow(z, *given)
    torch.testing.assert_close(log_det, z.sum((1, 2)))
    torch.testing.assert_close(flow.inverse(x, *given)[1], -log_det)
    torch.testing.assert_close(FlowTransform(flow, *given).log_abs_det_jacobian(z, x), log_det)


@pytest.mark.parametrize("wrap", [lambda flow: flow, models.fuse, FlowTransform])
@pytest.mark.parametrize("normalizing", [False, True])
def test_a_nested_flow_may_change_the_rank_of_events(device, wrap, normalizing):
    first = [AffineCoupling([1, 0, 0, 1], hidden=(4,)), D.ReshapeTransform((4,), (2, 2))]
    last, base = D.AffineTransform(1.0, 3.0), (2, 2) if normalizing else 4
    flat = Flow(base, [*first, last], normalizing=normalizing).to(device)
    nested = Flow(base, [wrap(Flow(4, first)), last], normalizing=normalizing).to(device)
    x, log_prob = nested.rsample_and_log_prob(3)
    torch.testing.assert_close((log_prob, nested.log_prob(x)), (flat.log_prob(x),) * 2)


@pytest.mark.parametrize("composed", [False, True])
def test_the_inverse_of_a_torch_transform_is_a_step(device, composed):
    logit = D.SigmoidTransform().inv
    flow = Flow(2, [D.ComposeTransform([logit]) if composed else logit], normalizing=True)
    flows = [flow] if composed else [flow, copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))]
    x = torch.rand(5, 2, device=device)
    expected = (D.Normal(x.new_zeros(()), 1.0).log_prob(x.logit()) - (x * (1 - x)).log()).sum(-1)
    for each in flows:
        torch.testing.assert_close(each.to(device).log_prob(x), expected)


class Doubling(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Skipping(nn.Sequential):
    def __iter__(self):
        return iter([self[0], self[2]])


class Scaling(AffineCoupling):
    def __call__(self, z):
        y, log_det = super().__call__(z)
        return 2 * y, log_det + 2 * math.log(2)


class Blind(AffineCoupling):
    def kept_features(self, x):
        return 0 * super().kept_features(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: AffineCoupling(mask, nn.Sequential(Doubling(1, 2))),
        lambda mask: AffineCoupling(mask, Skipping(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 2))),
        Scaling,
        Blind,
    ],
)
def test_what_a_subclass_overrides_runs(device, make):
    layers = [make([1, 0]), make([0, 1]), Permutation([1, 0])]
    flow, z = Flow(2, layers).to(device), torch.randn(9, 2, device=device)
    x, total = z, 0
    for layer in layers:
        x, log_det = layer(x)
        total = total + log_det
    torch.testing.assert_close(flow(z), (x, total))
