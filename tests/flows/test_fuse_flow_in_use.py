"""A fused flow is copied, called and refused as the library's own is."""

import copy
import inspect
import pickle

import normflows as nf
import pytest
import torch
import zuko
from flow_libraries import (
    CONTEXT,
    DIM,
    WHOLE,
    assert_same,
    each_library,
    formula_on_the_cpu,  # noqa: F401
    inputs_for,
    log_prob,
    masked,
    nflows_flow,
    outcome,
    pair,
    spline_layer,
)
from nflows import transforms
from nflows.nn.nets import ConvResidualNet
from torch import nn

import models


@each_library
def test_copies_stand_alone_and_unfuse_leaves_nothing(name, built):
    original, fused = pair(WHOLE[name])
    inputs = inputs_for(original)
    log_prob(fused, *inputs)
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    assert models.unfuse(models.fuse_flow(fused)) is fused
    assert [list(vars(m)) for m in fused.modules()] == [list(vars(m)) for m in original.modules()]
    masked(fused).weight.data.zero_()
    for each in copies:
        assert_same(each, original, inputs, samples=False)
    assert len(built) == 3


@pytest.mark.parametrize("name", ["zuko NSF", "nflows couplings"])
def test_with_fuse_splines(name):
    original, fused = pair(WHOLE[name])
    assert_same(models.fuse_splines(fused), original)
    assert models.explain(fused) == models.explain(original)
    assert_same(models.unfuse(fused), original)


def test_zukos_objects_keep_their_ways():
    original, fused = pair(WHOLE["zuko mixed"])
    x, context = torch.randn(4, 1, DIM).double(), torch.randn(2, CONTEXT).double()

    def uses(flow):
        torch.manual_seed(1)
        distribution, transform = flow(context), flow.transform(context)
        assert isinstance(distribution, zuko.distributions.NormalizingFlow)
        assert (distribution.batch_shape, distribution.event_shape) == ((2,), (DIM,))
        y = distribution.transform(x.expand(4, 2, DIM))
        return [
            *(y, transform.inv(y), transform.inv.call_and_ladj(y), flow(context).log_prob(y)),
            transform.log_abs_det_jacobian(y, transform(y)),
            flow(context[0]).log_prob(x[0, 0]),
            flow(context).expand((3, 2)).sample((2,)),
            transform.transforms[0](y),
        ]

    torch.testing.assert_close(uses(fused), uses(original))
    copied = pickle.loads(pickle.dumps(fused(context[0])))
    torch.testing.assert_close(copied.log_prob(x), original(context[0]).log_prob(x))


@each_library
def test_cpu_tensors_run_the_librarys_code(name, monkeypatch):
    monkeypatch.undo()
    original, fused = pair(WHOLE[name])
    inputs = inputs_for(original)
    torch.testing.assert_close(outcome(fused, *inputs), outcome(original, *inputs), rtol=0, atol=0)


def test_every_method_of_normflows():
    original, fused = pair(WHOLE["normflows affine"])
    x = torch.randn(5, DIM).double()

    def uses(flow):
        torch.manual_seed(1)
        flow.p = nf.distributions.DiagGaussian(DIM, trainable=False).double()
        losses = [
            flow.forward_kld(x),
            flow.reverse_kld(4, score_fn=False),
            flow.log_prob(x=x).sum(),
        ]
        losses += [flow.reverse_alpha_div(4, 0.5, dreg=dreg) for dreg in (False, True)]
        gradients = [torch.autograd.grad(loss, flow.flows[0].parameters()) for loss in losses]
        maps = flow(x), flow.inverse(x), flow.forward_and_log_det(x), flow.inverse_and_log_det(x)
        return losses, gradients, maps

    torch.testing.assert_close(uses(fused), uses(original), rtol=1e-5, atol=1e-5)


def test_images_run_as_they_are():
    layer = spline_layer(lambda i, o: ConvResidualNet(i, o, 4))
    original, fused = pair(lambda: transforms.CompositeTransform([layer]))
    x = torch.randn(2, DIM, 2, 2).double()
    torch.testing.assert_close(fused(x), original(x), rtol=0, atol=0)
    assert list(inspect.signature(fused.inverse).parameters) == ["inputs", "context"]


@each_library
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, context: (x[:, 1:], context),
        lambda x, context: (x, context[:, 1:]),
        lambda x, context: (x, context[1:]),
        lambda x, context: (x.float(), context.float()),
    ],
    ids=["features", "context", "rows", "dtype"],
)
def test_bad_input_fails_as_in_the_library(name, spoil):
    original, fused = pair(WHOLE[name])
    inputs = spoil(*inputs_for(original))
    with pytest.raises((ValueError, RuntimeError, IndexError)) as theirs:
        log_prob(original, *inputs)
    with pytest.raises(theirs.type):
        log_prob(fused, *inputs)


def test_a_module_with_nothing_to_fuse_is_refused_and_unchanged():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a function"):
        models.fuse_flow(log_prob)
    with pytest.raises(ValueError, match="Linear holds no flow of zuko, nflows"):
        models.fuse_flow(nn.Linear(2, 2))
    flow = nflows_flow(spline_layer(tails=None), transforms.Sigmoid())
    before = [list(vars(module)) for module in flow.modules()]
    with pytest.raises(
        ValueError, match=r"(?s)no layer of Flow.*tails are None.*Sigmoid is unknown"
    ):
        models.fuse_flow(flow)
    assert [list(vars(module)) for module in flow.modules()] == before
