import copy
import functools
import pickle

import pytest
import torch
import zuko
from glasflow.nflows import transforms as glasflow
from nflows import transforms as nflows
from nflows.nn.nets import ConvResidualNet, ResidualNet

import bridge
from models import fuse_splines

SPLINE = {"num_bins": 4, "tails": "linear", "tail_bound": 2.5, "min_bin_width": 0.02}
SPLINE |= {"min_bin_height": 0.03, "min_derivative": 0.05}


def assert_same(original, outputs, device):
    """The fused copy takes the checkpoint, launches our kernel, and computes the same."""
    original = original.to(device, torch.float64)
    fused = pickle.loads(pickle.dumps(fuse_splines(copy.deepcopy(original))))
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.normal_(std=0.4)
    fused.load_state_dict(original.state_dict(), strict=True)

    def with_gradients(flow):
        torch.manual_seed(1)
        results = outputs(flow)
        loss = sum((result * torch.randn_like(result)).sum() for result in results)
        return results, torch.autograd.grad(loss, list(flow.parameters()))

    with bridge.trace() as launches:
        found = with_gradients(fused)
    assert launches
    torch.testing.assert_close(found, with_gradients(original))


ZUKO_FLOWS = {
    "autoregressive": lambda: zuko.flows.NSF(3, 2, bins=4, transforms=2, slope=1e-2),
    "circular": lambda: zuko.flows.NCSF(3, 2, bins=4, transforms=2),
    "one feature": lambda: zuko.flows.NSF(1, 2, bins=4, transforms=2),
    "coupling": lambda: zuko.flows.NICE(
        3,
        2,
        univariate=zuko.transforms.MonotonicRQSTransform,
        shapes=[(4,), (4,), (3,)],
        hidden_features=(8,),
    ),
}


@pytest.mark.parametrize("kind", ZUKO_FLOWS)
def test_zuko(device, kind):
    def outputs(flow):
        distribution = flow(torch.randn(9, 2, device=device, dtype=torch.float64))
        x, log_prob = distribution.rsample_and_log_prob()
        return x, log_prob, distribution.log_prob(x.detach())

    assert_same(ZUKO_FLOWS[kind](), outputs, device)
    assert "SplineTransform" in repr(fuse_splines(fuse_splines(ZUKO_FLOWS[kind]())))


def test_zuko_without_a_network(device):
    x = torch.randn(9, 1, device=device, dtype=torch.float64)
    assert_same(zuko.flows.NSF(1, bins=4), lambda flow: [flow().log_prob(x)], device)


def dense_coupling(**options):
    return nflows.PiecewiseRationalQuadraticCouplingTransform(
        [1, 0, 1], lambda before, after: ResidualNet(before, after, 9), **SPLINE | options
    )


def test_nflows(device):
    autoregressive = nflows.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(3, 9, **SPLINE)
    layers = [dense_coupling(apply_unconditional_transform=True), autoregressive]
    x = 1.5 * torch.randn(9, 3, device=device, dtype=torch.float64)
    assert_same(nflows.CompositeTransform(layers), lambda t: (*t(x), *t.inverse(x)), device)


def test_nflows_images(device):
    layer = nflows.PiecewiseRationalQuadraticCouplingTransform(
        [1, 0, 1], lambda before, after: ConvResidualNet(before, after, 4), **SPLINE
    )
    x = torch.randn(2, 3, 4, 5, device=device, dtype=torch.float64)
    assert_same(layer, lambda transform: transform(x), device)


@pytest.mark.parametrize(
    ("options", "message"), [({"tails": None}, "tails='linear'"), ({"num_bins": 65}, "64 bins")]
)
def test_an_unsupported_spline_changes_nothing(device, options, message):
    flow = nflows.CompositeTransform([dense_coupling(), dense_coupling(**options)]).to(device)
    with pytest.raises(ValueError, match=rf"_transforms\.1: .*{message}"):
        fuse_splines(flow)
    with bridge.trace() as launches:
        flow._transforms[0](torch.rand(2, 3, device=device))
    assert not launches


def test_a_flow_without_splines_is_refused():
    with pytest.raises(ValueError, match="MAF has no rational-quadratic spline"):
        fuse_splines(zuko.flows.MAF(3))


def test_glasflows_copy_of_nflows(device):
    layer = glasflow.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(3, 9, **SPLINE)
    x = 1.5 * torch.randn(9, 3, device=device, dtype=torch.float64)
    assert_same(layer, lambda transform: transform(x), device)


def test_a_layer_with_a_spline_method_of_its_own_keeps_it():
    flow = nflows.CompositeTransform([dense_coupling(), dense_coupling()])
    flow._transforms[1]._piecewise_cdf = own = lambda x, *_, **__: (x, torch.zeros_like(x))
    assert fuse_splines(flow)._transforms[1]._piecewise_cdf is own


def test_a_subclass_of_zukos_layer_still_gets_three_groups(device):
    class Even(zuko.flows.MaskedAutoregressiveTransform):
        def meta(self, c, x):
            first, *rest = zuko.utils.unpack(self.hyper(x).unflatten(-1, (3, -1)), self.shapes)
            return zuko.transforms.DependentTransform(self.univariate(0 * first, *rest), 1)

    spline = {"univariate": zuko.transforms.MonotonicRQSTransform, "shapes": [(4,), (4,), (3,)]}
    original = Even(3, hidden_features=(8,), **spline).to(device, torch.float64)
    x = torch.randn(9, 3, device=device, dtype=torch.float64)
    torch.testing.assert_close(fuse_splines(copy.deepcopy(original))()(x), original()(x))


def test_a_trained_bound_is_refused():
    bound = torch.nn.Parameter(torch.tensor(2.0))
    layer = zuko.flows.NSF(3, transforms=1).transform.transforms[0]
    layer.univariate = functools.partial(layer.univariate, bound=bound)
    coupling = dense_coupling()
    coupling.tail_bound = bound
    for flow in (layer, coupling):
        with pytest.raises(ValueError, match="bound is trained"):
            fuse_splines(flow)
