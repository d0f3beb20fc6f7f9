"""A fused flow works with torch's transforms, compiler, autocast and CUDA graphs."""

import pytest
import torch
from flow_libraries import (
    CONTEXT,
    DIM,
    IN_PART,
    ONE_OF_EACH,
    WHOLE,
    assert_same,
    dingo_flow,
    each_library,
    formula_on_the_cpu,  # noqa: F401
    inputs_for,
    log_prob,
    maf_layer,
    nflows_flow,
    pair,
)

import bridge
from bridge.ops import flow_stage
from bridge.ops.flow_guard import Guard
from bridge.ops.flow_stage import InputKind
from bridge.ops.flow_steps import Steps
from models.flows.libraries import nflows


def test_a_captures_twins_stand_for_every_tensor_of_a_stage():
    original, fused = pair(dingo_flow)
    x, context = inputs_for(original)
    steps = Steps(nflows.read(fused._transform, guard := Guard()), guard)
    stage, _ = steps._stage(0, False, InputKind(DIM, CONTEXT, x.dtype, x.device))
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
