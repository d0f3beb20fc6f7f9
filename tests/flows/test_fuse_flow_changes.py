"""A fused flow follows whatever is done to its weights, layers, hooks and code."""

import copy
import functools

import glasflow
import normflows as nf
import pytest
import torch
import zuko
from flow_libraries import (
    CONTEXT,
    DIM,
    IN_PART,
    WHOLE,
    assert_same,
    each_library,
    first,
    formula_on_the_cpu,  # noqa: F401
    inputs_for,
    log_prob,
    maf_layer,
    masked,
    mlp,
    nflows_flow,
    normflows_flow,
    pair,
    spline_layer,
    zuko_flow,
    zuko_layer,
)
from nflows import flows, transforms
from torch import nn

import models


def replace_activation(flow):
    owner = first(flow, lambda m: hasattr(m, "activation") or isinstance(m, nn.Sequential))
    if isinstance(owner, nn.Sequential):
        owner[1] = nn.Softplus(2.0)
    else:
        del owner.activation
        owner.activation = torch.sigmoid


def drop_first_layer(flow):
    del first(flow, lambda module: isinstance(module, nn.ModuleList))[0]


def give_own_forward(flow):
    layer = masked(flow)
    layer.forward = lambda x: 2 * type(layer).forward(layer, x)


CHANGES = {
    "a step of training": lambda flow: masked(flow).weight.data.mul_(2),
    "a new parameter": lambda flow: setattr(
        masked(flow), "bias", nn.Parameter(masked(flow).bias * 3)
    ),
    "no bias": lambda flow: setattr(masked(flow), "bias", None),
    "a mask edited": lambda flow: masked(flow).mask[1].zero_(),
    "a mask replaced": lambda flow: setattr(masked(flow), "mask", masked(flow).mask * 0.5),
    "a mask's data": lambda flow: setattr(masked(flow).mask, "data", masked(flow).mask.tril()),
    "an activation": replace_activation,
    "a layer less": drop_first_layer,
    "a hook": lambda flow: masked(flow).register_forward_hook(lambda m, x, y: y * 2),
    "a method": give_own_forward,
    "a parametrization": lambda flow: nn.utils.parametrize.register_parametrization(
        masked(flow), "weight", nn.Tanh()
    ),
}


@each_library
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(name, change):
    original, fused = pair(WHOLE[name])
    inputs = inputs_for(original)
    before = log_prob(fused, *inputs)
    for flow in (original, fused):
        CHANGES[change](flow)
    assert not torch.allclose(log_prob(fused, *inputs), before)
    assert_same(fused, original, inputs, samples=False)


@each_library
def test_a_checkpoint_brings_its_own_masks_and_orders(name):
    (_, fused), (other, _) = pair(WHOLE[name]), pair(WHOLE[name])
    log_prob(fused, *inputs_for(other))
    fused.load_state_dict(other.state_dict())
    assert_same(fused, other)


@each_library
def test_training_describes_once_for_each_mode(name, built):
    _, fused = pair(WHOLE[name])
    inputs, optimiser = inputs_for(fused), torch.optim.SGD(fused.parameters(), 1e-3)
    for _ in range(3):
        log_prob(fused.train(), *inputs).sum().backward()
        optimiser.step()
        with torch.inference_mode():
            log_prob(fused.eval(), *inputs)
        fused.load_state_dict(copy.deepcopy(fused.state_dict()))
    assert len(built) == 2


@each_library
def test_another_dtype(name):
    original, fused = pair(WHOLE[name], dtype=torch.float32)
    log_prob(fused, *inputs_for(fused))
    assert_same(fused.double(), original.double())


def test_dropout_joins_the_kernel_in_evaluation():
    original, fused = pair(IN_PART["dropout is active"])
    for training in (True, False, True):
        assert_same(fused.train(training), original.train(training))
        assert ("dropout" in models.explain(fused)) == training


@pytest.mark.parametrize(
    "make",
    [
        lambda: nflows_flow(maf_layer(), transforms.ActNorm(DIM), maf_layer()),
        lambda: normflows_flow(nf.flows.ActNorm(DIM), nf.flows.AffineCouplingBlock(mlp(2, 2))),
    ],
)
def test_act_norm_starts_from_its_first_batch(make):
    original, fused = pair(make)
    assert "first batch" in models.explain(fused)
    assert_same(fused, original)
    assert "first batch" not in models.explain(fused)
    assert_same(fused, original)


def test_hooks_fire_until_they_are_removed(built):
    _, fused = pair(WHOLE["nflows couplings"])
    inputs, seen = inputs_for(fused), []
    watched = fused._transform, fused._transform._transforms[1], fused._embedding_net
    hooks = [m.register_forward_hook(lambda m, *_: seen.append(m)) for m in watched]
    log_prob(fused, *inputs)
    assert seen == list(watched[::-1])
    for hook in hooks:
        hook.remove()
    log_prob(fused, *inputs)
    assert [len(layers) for layers, *_ in built] == [1, 8, 11]


def test_overrides_are_respected():
    class Doubled(transforms.MaskedAffineAutoregressiveTransform):
        def _unconstrained_scale_and_shift(self, parameters):
            return super()._unconstrained_scale_and_shift(2 * parameters)

    class Renamed(transforms.LULinear):
        def __init__(self):
            super().__init__(DIM)

    class Tempered(zuko.flows.MAF):
        def forward(self, c=None):
            return super().forward(c / 2)

    original, fused = pair(lambda: nflows_flow(Doubled(DIM, 6, CONTEXT), Renamed()))
    assert "Doubled has its own _unconstrained_scale_and_shift" in models.explain(fused)
    assert "Renamed: in the kernel" in models.explain(fused)
    assert_same(fused, original)
    original, fused = pair(lambda: Tempered(DIM, CONTEXT))
    assert_same(fused, original)


def halving(method):
    return lambda self, *args: method(self, *(arg / 2 for arg in args))


PATCHES = {
    "plain": halving,
    "under the library's name": lambda method: functools.wraps(method)(halving(method)),
    "no function": lambda method: functools.partialmethod(halving(method)),
}


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize(
    ("name", "owner", "method"),
    [
        ("zuko MAF", zuko.nn.MaskedLinear, "forward"),
        ("zuko MAF", zuko.lazy.Flow, "forward"),
        ("nflows couplings", nn.Linear, "forward"),
        ("nflows couplings", flows.Flow, "_log_prob"),
        ("glasflow RealNVP", glasflow.flows.base.Flow, "log_prob"),
    ],
)
def test_a_later_patch_of_the_library_is_respected(name, owner, method, patch, monkeypatch):
    original, fused = pair(WHOLE[name])
    inputs = inputs_for(original)
    before = log_prob(fused, *inputs)
    monkeypatch.setattr(owner, method, PATCHES[patch](getattr(owner, method)))
    assert not torch.allclose(log_prob(original, *inputs), before)
    assert_same(fused, original, inputs, samples=False)


def test_a_transform_that_borrows_zukos_name_is_unknown():
    affine = zuko.transforms.MonotonicAffineTransform
    doubled = functools.wraps(affine, updated=())(lambda shift, scale: affine(2 * shift, scale))
    original, fused = pair(lambda: zuko_flow(zuko_layer(univariate=doubled), zuko_layer()))
    assert_same(fused, original)


def test_a_distribution_follows_its_transform_being_replaced():
    original, fused = pair(WHOLE["zuko MAF"])
    x, context = inputs_for(original)
    distributions = fused(context), original(context)
    for distribution in distributions:
        distribution.transform = distribution.transform.inv
    torch.testing.assert_close(*(each.log_prob(x) for each in distributions))


@pytest.mark.parametrize("change", ["weights", "context", "functional_call"])
def test_a_distribution_that_zuko_would_have_frozen_refuses_other_weights(change):
    original, fused = pair(lambda: zuko.flows.MAF(1, CONTEXT, transforms=1))
    x, context = torch.randn(4, 1).double(), torch.randn(4, CONTEXT).double()
    old = fused(context)
    for each in (old, copy.deepcopy(old)):
        torch.testing.assert_close(each.log_prob(x), original(context).log_prob(x))
    if change == "functional_call":
        doubled = {name: 2 * weight for name, weight in fused.named_parameters()}
        old = torch.func.functional_call(fused, doubled, context)
    else:
        (context if change == "context" else next(fused.parameters())).detach().mul_(2)
    for use in (lambda: old.log_prob(x), old.sample, lambda: old.transform.inv(x)):
        with pytest.raises(RuntimeError, match="Call the flow again"):
            use()
    assert fused(context).log_prob(x).isfinite().all()


def test_a_conditioner_of_ones_own_is_called_each_time(built):
    class Counting(nn.Linear):
        calls = ()

        def forward(self, x, context):
            self.calls += (len(x),)
            return super().forward(x * context[:, :1])

    original, fused = pair(lambda: nflows_flow(spline_layer(Counting), maf_layer()))
    assert "not replayed" in models.explain(fused)
    with pytest.warns(UserWarning, match="not scaled down"):
        assert_same(fused, original)
    assert len(built) == 2  # One for each direction, though the conditioner changes in each call.
    assert [first(flow, lambda m: type(m) is Counting).calls for flow in (fused, original)] == [
        (5, 10, 10)
    ] * 2


@each_library
def test_a_flows_own_attributes_may_change_but_its_base_is_followed(name, built):
    original, fused = pair(WHOLE[name])
    inputs = inputs_for(original)
    for step in range(3):
        fused.step = step
        log_prob(fused, *inputs)
    assert len(built) == 1
    assert models.explain(fused, *inputs) == models.explain(fused)
    for flow in (original, fused):
        name = next(name for name in ("base", "_distribution", "q0") if hasattr(flow, name))
        setattr(flow, name, copy.deepcopy(getattr(flow, name)))
        next(getattr(flow, name).buffers()).add_(1)
    assert_same(fused, original, inputs)
