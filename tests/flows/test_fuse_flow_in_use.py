"""A fused flow follows whatever is done to it, and works with the rest of torch."""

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
    IN_PART,
    WHOLE,
    assert_same,
    dingo_flow,
    formula_on_the_cpu,  # noqa: F401
    inputs_for,
    log_prob,
    maf_layer,
    mlp,
    nflows_flow,
    normflows_flow,
    outcome,
    pair,
    spline_layer,
)
from nflows import transforms
from nflows.nn.nets import ConvResidualNet
from torch import nn

import bridge
import models
from bridge.ops import flow_stage
from bridge.ops.flow_steps import Guard, Kind, Steps
from models.flows.libraries import nflows

ONE_OF_EACH = ["zuko MAF", "nflows autoregressive", "normflows conditional"]
each_library = pytest.mark.parametrize("name", ONE_OF_EACH)


@pytest.fixture
def built(monkeypatch):
    """Gains an item for each run of layers that is prepared for the kernel."""
    made, original = [], flow_stage.WholeFlow

    class Counted(original):
        def __init__(self, *args):
            made.append(args)
            super().__init__(*args)

    monkeypatch.setattr(flow_stage, "WholeFlow", Counted)
    return made


def first(flow, test):
    return next(module for module in flow.modules() if test(module))


def masked(flow):
    return first(flow, lambda module: isinstance(module, nn.Linear) and hasattr(module, "mask"))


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


def test_a_later_patch_of_the_library_is_respected(monkeypatch):
    original, fused = pair(WHOLE["zuko MAF"])
    assert_same(fused, original)
    forward = zuko.nn.MaskedLinear.forward
    monkeypatch.setattr(zuko.nn.MaskedLinear, "forward", lambda self, x: forward(self, x) / 2)
    assert_same(fused, original)


def test_a_captures_twins_stand_for_every_tensor_of_a_stage():
    original, fused = pair(dingo_flow)
    x, context = inputs_for(original)
    steps = Steps(nflows.read(fused._transform, guard := Guard()), guard)
    stage, _ = steps._stage(0, False, Kind(DIM, CONTEXT, x.dtype, x.device))
    slots = flow_stage._slots_of([step.module for step in steps.steps], x.device)
    twins = [t.detach().requires_grad_(t.requires_grad) for t in (at[name] for at, name in slots)]
    (density,) = flow_stage._run_with(stage._parts, slots, True, x, context, *twins)
    for each in (density, original.log_prob(x, context)):
        each.sum().backward()
    found = [twin.grad for twin in twins if twin.requires_grad]
    torch.testing.assert_close(found, [parameter.grad for parameter in original.parameters()])
    assert all(parameter.grad is None for parameter in fused.parameters())
    assert guard.holds()


def test_a_replica_does_not_call_the_original():
    _, fused = pair(WHOLE["zuko MAF"])
    replica = fused._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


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


@each_library
def test_second_derivatives_and_torch_func(name):
    original, fused = pair(WHOLE[name])
    x, context = inputs_for(original)

    def derivatives(flow):
        (score,) = torch.autograd.grad(log_prob(flow, x, context).sum(), x, create_graph=True)
        by_func = torch.func.grad(lambda x: log_prob(flow, x, context).sum())(x.detach())
        return torch.autograd.grad(score.square().sum(), x), by_func

    torch.testing.assert_close(derivatives(fused), derivatives(original))


@each_library
def test_compiled_code_breaks_its_graph_for_the_kernel(name, built):
    original, fused = pair(WHOLE[name])
    inputs = inputs_for(original)
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: 2 * log_prob(fused, *given), backend="eager")
    torch.testing.assert_close(compiled(*inputs), 2 * log_prob(original, *inputs))
    assert len(built) == 1


def test_one_whole_graph_gets_the_librarys_code():
    original, fused = pair(lambda: nflows_flow(maf_layer()))
    inputs = inputs_for(original)
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: fused.log_prob(*given), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), original.log_prob(*inputs))


@pytest.mark.parametrize("make", [WHOLE["zuko MAF"], IN_PART["LayerNorm is unknown"]])
def test_autocast(make, device):
    original, fused = pair(make, device, torch.float32)
    x, context = inputs_for(original)
    narrow = context.bfloat16()
    with torch.autocast(device, torch.bfloat16), bridge.trace() as launches:
        found = log_prob(fused, x, narrow)
    found.sum().backward()
    assert launches
    torch.testing.assert_close(found, log_prob(original, x, narrow.float()), rtol=0.05, atol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [dingo_flow, IN_PART["dropout is active"]])
def test_conditioners_in_torch_replay_and_never_wait(make):
    original, fused = pair(make, "cuda")
    for _ in range(5):
        assert_same(fused, original, samples=False)
        for flow in (original, fused):
            next(flow.parameters()).data.mul_(0.9)
    inputs = inputs_for(fused)
    torch.cuda.set_sync_debug_mode("error")
    try:
        density = log_prob(fused, *inputs)
        density.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "Stage" in density.grad_fn.name()


@pytest.mark.gpu
@pytest.mark.parametrize("make", [*(WHOLE[name] for name in ONE_OF_EACH), dingo_flow])
def test_a_users_graph_captures_a_warm_call(make):
    original, fused = (flow.eval() for flow in pair(make, "cuda"))
    x, context = (tensor.detach() for tensor in inputs_for(original))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        log_prob(fused, x, context)
        with torch.cuda.graph(graph):
            found = log_prob(fused, x, context)
        for tensor in (x, next(fused.parameters()), next(original.parameters())):
            tensor.mul_(0.5)
        graph.replay()
        torch.testing.assert_close(found, log_prob(original, x, context))
