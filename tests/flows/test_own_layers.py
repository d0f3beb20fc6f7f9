"""Our autoregressive and linear layers, and flows whose layers share one kernel."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import zuko
from nflows.nn.nets import ResidualNet
from torch import distributions, nn

import bridge
import models
from bridge.ops import flow_steps
from models import (
    ActNorm,
    AffineCoupling,
    AutoregressiveFlow,
    Flow,
    FlowTransform,
    LULinear,
    MaskedAutoregressive,
    Permutation,
    SplineCoupling,
)

DIM, CONTEXT = 4, 2


def randomized(module, device):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module.to(device, torch.float64).eval()


def doubles(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float64)


def mixed_flow(device, normalizing=True):
    own = nn.Sequential(nn.Linear(2 + CONTEXT, 5), nn.LeakyReLU(0.3), nn.Linear(5, 4, bias=False))
    layers = [
        ActNorm(DIM),
        MaskedAutoregressive(DIM, CONTEXT, (6,), order=[2, 0, 3, 1]),
        LULinear(DIM),
        SplineCoupling([1, 0, 0, 1], hidden=(5,), bins=4),
        Permutation([1, 2, 3, 0]),
        AffineCoupling([1, 1, 0, 0], own),
    ]
    return randomized(Flow(DIM, layers, normalizing=normalizing), device)


def results(flow, x, context):
    """What every public method gives, and the gradients of it all."""
    torch.manual_seed(0)
    found = [flow.log_prob(x, context), *flow(x, context), *flow.inverse(x, context)]
    found += flow.rsample_and_log_prob(2, context)
    loss = sum(each.sin().sum() for each in found)
    return found, torch.autograd.grad(loss, list(flow.parameters()))


def assert_as_layer_by_layer(flow, x, context):
    found = results(flow, x, context)
    with mock.patch("models.flows.described.must_run_as_is", lambda: True):
        torch.testing.assert_close(found, results(flow, x, context))


@pytest.mark.parametrize("normalizing", [False, True])
def test_a_mixed_flow_is_one_kernel_and_the_same_as_its_layers(device, normalizing):
    flow = mixed_flow(device, normalizing)
    x, context = doubles(device, 3, 1, DIM), doubles(device, 2, CONTEXT)
    assert_as_layer_by_layer(flow, x, context)
    for call in (lambda: flow.log_prob(x, context), lambda: flow.sample(3, context)):
        with bridge.trace() as launches:
            call()
        assert [launch.name for launch in launches] == ["whole_flow_pick", "whole_flow_forward"]


class Doubled(LULinear):
    def forward(self, z, context=None):
        return super().forward(2 * z)


def shuffle(flow):
    flow.transforms[4].load_state_dict({"order": torch.tensor([3, 2, 0, 1])})


CHANGES = {
    "a tempered base": lambda flow: flow.base.scale.data.fill_(0.5),
    "a moved base": lambda flow: setattr(flow.base, "loc", flow.base.loc + 1),
    "another base": lambda flow: delattr(flow, "base") or setattr(flow, "base", laplace(flow)),
    "the other direction": lambda flow: setattr(flow, "normalizing", False),
    "another order": shuffle,
    "a cut mask": lambda flow: flow.transforms[1].conditioner[0].mask[:, 2].zero_(),
    "another slope": lambda flow: setattr(flow.transforms[5].conditioner[1], "negative_slope", 0.1),
    "a hook": lambda flow: flow.transforms[1].conditioner.register_forward_hook(lambda *a: -a[2]),
    "a subclass": lambda flow: setattr(flow.transforms[2], "__class__", Doubled),
    "a layer between": lambda flow: flow.transforms.insert(
        3, models.flows.chain.as_step(distributions.AffineTransform(1.0, 2.0))
    ),
    "weight norm": lambda flow: nn.utils.parametrizations.weight_norm(
        flow.transforms[3].conditioner[0]
    ),
}


def laplace(flow):
    loc = torch.zeros_like(flow.transforms[0].shift)
    return distributions.Independent(distributions.Laplace(loc, 1.0), 1)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_honoured(device, change):
    flow, x, context = mixed_flow(device), doubles(device, 3, DIM), doubles(device, 3, CONTEXT)
    before = flow.log_prob(x, context)
    CHANGES[change](flow)
    after = flow.log_prob(x, context)
    with mock.patch("models.flows.described.must_run_as_is", lambda: True):
        torch.testing.assert_close(after, flow.log_prob(x, context))
    assert not torch.allclose(after, before) or change == "weight norm"


def test_conditioners_that_do_not_fit_run_in_torch(device, monkeypatch):
    def obstacle(layer, *_):
        return "too wide" if len(getattr(layer, "values", ())) > 1 else ""

    monkeypatch.setattr(flow_steps, "obstacle", obstacle)
    flow, x, context = mixed_flow(device), doubles(device, 3, DIM), doubles(device, 3, CONTEXT)
    assert_as_layer_by_layer(flow, x, context)


def test_a_residual_conditioner_of_nflows_joins_the_kernel(device):
    layer = AffineCoupling([1, 0, 1, 0], ResidualNet(2, 4, 5, context_features=CONTEXT))
    flow = randomized(Flow(DIM, [layer, LULinear(DIM)]), device)
    assert_as_layer_by_layer(flow, doubles(device, 3, DIM), doubles(device, 3, CONTEXT))
    assert models.explain(flow).count("in the kernel") == 2


def test_couplings_made_in_inference_mode_keep_their_own_kernels(device):
    with torch.inference_mode():
        flow = models.SplineFlow(DIM, layers=3, hidden=(4,)).to(device)
    assert models.explain(flow).count("made in inference mode") == 4


def test_explain_says_which_layers_share_a_kernel_and_why_others_do_not():
    flow = mixed_flow("cpu")
    flow.transforms[3].conditioner.insert(1, nn.LayerNorm(5))
    assert models.explain(flow).splitlines() == [
        "Flow, for 4 features and a context of 2:",
        "  one kernel",
        "    transforms.0 (ActNorm): in the kernel",
        "    transforms.1 (MaskedAutoregressive): in the kernel",
        "    transforms.2 (LULinear): in the kernel",
        "  as they are",
        "    transforms.3 (SplineCoupling): LayerNorm is unknown",
        "  one kernel",
        "    transforms.4 (Permutation): in the kernel",
        "    transforms.5 (AffineCoupling): in the kernel",
    ]
    assert "one kernel" in models.explain(LULinear(3))
    assert "not vectors" in models.explain(Flow((2, 3), [LULinear(3)]))


def test_copies_of_a_used_flow_have_weights_of_their_own(device):
    flow, x, context = mixed_flow(device), doubles(device, 3, DIM), doubles(device, 3, CONTEXT)
    expected = flow.log_prob(x, context)
    twins = [copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))]
    randomized(flow, device)
    assert all(torch.equal(twin.log_prob(x, context), expected) for twin in twins)


def test_a_used_flow_can_be_compiled_fused_and_lent_to_torch(device):
    flow, x, context = mixed_flow(device), doubles(device, 3, DIM), doubles(device, 3, CONTEXT)
    expected = flow.log_prob(x, context)
    compiled = torch.compile(flow.log_prob, fullgraph=True, backend="eager")
    base = flow.base().expand([3])
    lent = distributions.TransformedDistribution(base, FlowTransform(flow, context))
    torch.testing.assert_close(compiled(x, context), expected)
    torch.testing.assert_close(lent.log_prob(x), expected)
    torch.testing.assert_close(models.fuse(flow).inverse(x, context), flow.inverse(x, context))


@pytest.mark.parametrize("transform", ["affine", "spline"])
def test_an_autoregressive_flow_is_zukos_with_its_weights_and_masks(device, transform):
    kind = zuko.flows.MAF if transform == "affine" else zuko.flows.NSF
    theirs = randomized(kind(DIM, CONTEXT, transforms=2, hidden_features=(7, 7)), device)
    ours = AutoregressiveFlow(DIM, CONTEXT, 2, (7, 7), transform).to(device, torch.float64)
    for own, other in zip(ours.transforms, theirs.transform.transforms, strict=True):
        own.conditioner.load_state_dict(other.hyper.state_dict())
    x, context = doubles(device, 5, DIM), doubles(device, 5, CONTEXT)
    torch.testing.assert_close(ours.log_prob(x, context), theirs(context).log_prob(x))
    torch.testing.assert_close(ours(x, context)[0], theirs(context).transform.inv(x))


@pytest.mark.parametrize("context", [0, 2])
@pytest.mark.parametrize("hidden", [(), (32, 24)])
@pytest.mark.parametrize("order", [[0], [3, 0, 2, 1]])
def test_a_feature_depends_on_all_before_it_and_on_no_other(order, hidden, context):
    layer = randomized(MaskedAutoregressive(len(order), context, hidden, order=order), "cpu")
    inputs = doubles("cpu", 64, len(order)), doubles("cpu", 64, context)

    def summed(z, given):
        return layer(z, given if context else None)[0].sum(0)

    by_z, by_context = (
        each.abs().sum(1) > 0 for each in torch.autograd.functional.jacobian(summed, inputs)
    )
    assert torch.equal(by_z[order][:, order], torch.ones_like(by_z).tril())
    assert by_context.all()


@pytest.mark.parametrize("normalizing", [False, True])
def test_act_norm_standardises_its_first_batch_and_no_later_one(device, normalizing):
    flow = Flow(DIM, [LULinear(DIM), ActNorm(DIM), LULinear(DIM)], normalizing=normalizing)
    flow, x = flow.to(device, torch.float64), 3 * doubles(device, 2, 9, DIM) + 5
    assert torch.equal(flow.eval().inverse(x)[0], x)
    flow.train().log_prob(x[0, 0])
    first = flow.log_prob(x)
    z = flow.inverse(x)[0].flatten(0, 1)
    torch.testing.assert_close(z.mean(0), torch.zeros_like(z[0]))
    torch.testing.assert_close(z.var(0, correction=0), torch.ones_like(z[0]))
    with bridge.trace() as launches:
        flow.log_prob(2 * x)
    assert [launch.name for launch in launches] == ["whole_flow_pick", "whole_flow_forward"]
    torch.testing.assert_close(flow.log_prob(x), first)


def test_the_call_that_sets_act_norm_is_the_last_to_plan(device, monkeypatch):
    flow = randomized(Flow(DIM, [ActNorm(DIM), LULinear(DIM), ActNorm(DIM)]), device).train()
    x = doubles(device, 9, DIM)
    first = flow.log_prob(x)
    flow.sample(2)
    monkeypatch.delattr(flow_steps, "Stage")  # Making one uploads tables, and so waits for the GPU.
    assert torch.equal(flow.log_prob(x), first)


def test_act_norm_follows_its_checkpoint(device):
    used, fresh = (ActNorm(DIM).to(device, torch.float64) for _ in range(2))
    x, blank = doubles(device, 9, DIM), copy.deepcopy(fresh.state_dict())
    expected = used(x)
    fresh.load_state_dict(used.state_dict())
    fresh(2 * x)
    torch.testing.assert_close(fresh(x), expected)
    for forget in (lambda: used.load_state_dict(blank), used.reset_parameters):
        forget()
        torch.testing.assert_close(used(2 * x + 1)[0], expected[0])
        used(x)


def test_act_norm_is_set_once_under_a_compiler_and_never_by_a_trial_call():
    layer, x = ActNorm(DIM), torch.randn(9, DIM) + 5
    x[:, 0] = 7
    copies = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    torch.func.functional_call(layer, copies, 2 * x)
    torch.export.export(layer, (2 * x,))
    with pytest.raises(TypeError, match="dtype"):
        layer(2 * x.double())
    fused = models.fuse(copy.deepcopy(layer))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    y, log_det = compiled(x)
    compiled(2 * x)
    torch.testing.assert_close(y.mean(0), torch.zeros(DIM))
    torch.testing.assert_close(layer(x), (y, log_det))
    torch.testing.assert_close(fused(x), (y, log_det))
    torch.testing.assert_close(fused(2 * x), layer(2 * x))
    assert log_det.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AutoregressiveFlow(3, transform="cubic"), "'affine' or 'spline'"),
        (lambda: AutoregressiveFlow(3, layers=0), "layers must be at least 1"),
        (lambda: AutoregressiveFlow(3, hidden=(0,)), "each hidden size"),
        (lambda: MaskedAutoregressive(3, order=[1, 0]), "all 3 features"),
        (lambda: MaskedAutoregressive(3, order=[1, 1, 0]), "each of the integers"),
        (lambda: LULinear(0), "dim must be at least 1"),
        (lambda: ActNorm(3)(torch.ones(3), torch.ones(2)), "takes no context"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 3)], "got none"),
        ([(5, 3), (5, 1)], r"context of shape \(\.\.\., 2\)"),
        ([(5, 3), (4, 2)], "does not broadcast"),
        ([(5, 4), (5, 2)], r"expected shape \(\.\.\., 3\)"),
    ],
)
def test_bad_inputs_are_named(device, shapes, message):
    flow = AutoregressiveFlow(3, 2, layers=1, hidden=(4,)).to(device)
    with pytest.raises(ValueError, match=message):
        flow.log_prob(*[torch.zeros(shape, device=device) for shape in shapes])


@pytest.mark.parametrize("kind", [nn.Linear, nn.ReLU, nn.Sequential])
def test_a_patch_of_torchs_modules_reaches_the_conditioners(kind, device, monkeypatch):
    layers = [models.AffineCoupling(mask, hidden=(4,)) for mask in ([1, 0, 1], [0, 1, 0])]
    flow = models.Flow(3, layers).to(device, torch.float64)
    x = torch.randn(5, 3, device=device, dtype=torch.float64)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda m, x: forward(m, x) / 2))
    torch.testing.assert_close(flow(x)[0], layers[1](layers[0](x)[0])[0])
