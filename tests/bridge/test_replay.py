import pytest
import torch

import bridge
import models
from bridge.launch import run
from bridge.op.base import Op
from bridge.op.replay import Replays
from cupy_kernels import Kernel
from cupy_kernels.runtime.kernel import Plan, refresh
from cupy_kernels.runtime.source import Source, override
from models.functional import planar_flow

SOURCE = """#include "view.cuh"
__global__ void axpy(ck::View<const float, 1> x, const float* y, float a, float* out) {
  out[threadIdx.x] = a * x(threadIdx.x) + y[threadIdx.x];
}"""


@pytest.fixture
def kernel():
    return Kernel(Source("<axpy>", SOURCE), "axpy")


@pytest.fixture
def axpy(kernel):
    """An op that has been recorded by its second call, and counts those that were not replays."""

    def forward(tensors, options, outputs):
        op.planned += 1
        x, y = tensors
        run(Plan(kernel, 1, len(x)), x, y.contiguous(), *options, *outputs)

    op = Op(
        "test_axpy",
        formula=lambda x, y, a: (a * x + y,),
        allocate=lambda tensors, options, save: (tensors[0].new_empty(tensors[0].shape),),
        forward=forward,
        backward=lambda tensors, options, kept, grads, needs: (options[0] * grads[0], None),
        results=1,
    )
    op.planned = 0
    return op


def assert_right(op, x, y, a=2.0):
    for _ in range(3):
        torch.testing.assert_close(op((x, y), (a,))[0], a * x + y)


def test_a_replay_reads_the_new_tensors_and_writes_a_new_one(axpy, device):
    inputs = [torch.randn(2, 8, device=device).unbind() for _ in range(5)]
    results = [axpy(pair, (2.0,))[0] for pair in inputs]
    assert axpy.planned == 2
    torch.testing.assert_close(results, [2 * x + y for x, y in inputs])


def test_any_other_change_is_planned_and_checked_anew(axpy, device):
    x, y = torch.randn(2, 16, device=device)
    assert_right(axpy, x[:8], x[:8])
    assert_right(axpy, x[:8], y[::2])
    assert_right(axpy, x[:8], y[:8])
    assert_right(axpy, x[::2], y[:8])
    assert_right(axpy, x[1:9], y[:8])
    assert_right(axpy, x[:8], y[:8], a=3.0)
    assert_right(axpy, x[:4], y[:4])
    with pytest.raises(TypeError, match="float64"):
        axpy((x[:8], y[:8].double()), (2.0,))
    with pytest.raises(ValueError, match="resolve_neg"):
        axpy((x[:8], torch._neg_view(y[:8])), (2.0,))


def test_replays_are_differentiable_and_work_in_inference_mode(axpy, device):
    x, y = torch.randn(2, 8, device=device)
    with torch.inference_mode():
        assert_right(axpy, x, y)
    x.requires_grad_()
    for _ in range(4):
        axpy((x, y), (2.0,))[0].sum().backward()
    assert x.grad.tolist() == [8] * 8
    assert axpy.planned == 4


def test_traces_modes_and_edits_are_not_bypassed(axpy, device):
    x, y = torch.randn(2, 8, device=device)
    assert_right(axpy, x, y)
    with bridge.trace() as launches:
        axpy((x, y), (2.0,))
    assert len(launches) == 1
    bridge.check(lambda *pair: axpy(pair, (2.0,))[0], lambda x, y: 2 * x + y, x, y)
    assert axpy.planned == 5  # Both of the check's runs got poisoned outputs.
    try:
        override("<axpy>", SOURCE.replace("+ y", "- y"))
        refresh()
        torch.testing.assert_close(axpy((x, y), (2.0,))[0], 2 * x - y)
    finally:
        override("<axpy>", None)


def replayed(function, draw, calls=5):
    """Compare calls through `Replays` with plain ones, and count those that were replays."""
    replays, planned = Replays(), []

    def counted(*inputs):
        planned.append(None)
        return function(*inputs)

    for call in range(calls):
        inputs = draw(call)
        found = replays.run("key", inputs, counted, *inputs)
        torch.testing.assert_close(tuple(found), tuple(function(*inputs)), check_stride=True)
    return calls - len(planned)


def test_scratch_views_and_missing_results_are_replayed(kernel, device):
    def twice(x, y):
        scratch, both = x.new_empty(8), x.new_empty(2, 8)
        kernel_plan = Plan(kernel, 1, 8)
        run(kernel_plan, x[4:], y, 2.0, scratch)
        run(kernel_plan, scratch, y, 3.0, both[0])
        run(kernel_plan, both[0], scratch, 4.0, both[1])
        return both[1].view(2, 4).T, None, both

    def draw(call):
        return torch.randn(12, device=device), torch.randn(8, device=device)

    assert replayed(twice, draw) == 3


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("aside", ["torch op", "copy", "outside tensor", "input returned"])
def test_what_a_replay_would_miss_is_never_replayed(kernel, device, aside, inference):
    outside = torch.empty(8, device=device)

    def function(x, y):
        out = x.new_empty(8)
        first = {"copy": y.view(2, 4).T.reshape(-1), "outside tensor": outside}
        run(Plan(kernel, 1, 8), first[aside], y, 2.0, out)
        return (out,)

    def afterwards(x, y):
        out = x.new_empty(8)
        run(Plan(kernel, 1, 8), x, y, 2.0, out)
        return (out.neg_(),) if aside == "torch op" else (out, x)

    def draw(call):
        outside.normal_()
        return torch.randn(8, device=device), torch.randn(8, device=device)

    with torch.inference_mode(inference):
        chosen = function if aside in ("copy", "outside tensor") else afterwards
        assert replayed(chosen, draw) == 0


def test_the_number_of_inputs_may_change(kernel, device):
    def function(x, *others):
        out = x.new_empty(8)
        run(Plan(kernel, 1, 8), x, (x, *others)[-1], 2.0, out)
        return (out,)

    def draw(call):
        return [torch.randn(8, device=device) for _ in range(1 + call % 2)]

    assert replayed(function, draw) == 2


def test_a_write_to_an_input_is_never_replayed(kernel, device):
    x, y, out = (torch.randn(8, device=device) for _ in range(3))
    replays = Replays()
    for call in range(1, 5):
        replays.run("key", (x, y, out), lambda: run(Plan(kernel, 1, 8), x, y, 2.0, out) or [None])
        assert out._version == call


def test_inputs_that_overlapped_must_keep_their_distance(kernel, device):
    def function(x, y):
        out = x.new_empty(8)
        run(Plan(kernel, 1, 8), x, y, 2.0, out)
        return (out,)

    def draw(call):
        first, second = (torch.randn(16, device=device) for _ in range(2))
        return first[:8], [first[4:12], first[4:12], first[4:12], first[:8], second[:8]][call]

    assert replayed(function, draw) == 1


@pytest.mark.parametrize("kind", [models.PlanarFlow, models.RadialFlow, models.SylvesterFlow])
def test_a_flow_replays_its_training_step_bit_for_bit(kind, device, monkeypatch):
    flow = kind(8, 3).to(device)

    def step(z):
        y, log_det = flow(z.requires_grad_())
        leaves = [z, *flow.parameters()]
        return y, log_det, torch.autograd.grad((y, log_det), leaves, (z.cos(), z[:, 0].sin()))

    batches = [torch.randn(21, 8, device=device) for _ in range(3)]
    with bridge.trace():
        expected = step(batches[2])
    step(batches[0]), step(batches[1])
    monkeypatch.setattr("bridge.launch.check_grid", None)  # No checked launch can run now.
    torch.testing.assert_close(step(batches[2]), expected, rtol=0, atol=0)


def test_replayed_results_are_no_views_and_may_be_changed_in_place(device):
    flow = models.PlanarFlow(8, 3).to(device)
    for _ in range(4):
        y, log_det = flow(torch.randn(5, 8, device=device))
        assert y._base is None and log_det._base is None
        y.mul_(2).sum().backward()


@torch.no_grad()
def test_arguments_skip_their_checks_only_if_like_ones_passed_them(device):
    z, w, u, b = (torch.randn(shape, device=device) for shape in [(5, 8), (3, 8), (3, 8), (3,)])
    for _ in range(3):
        planar_flow(z, w, u, b)
    with pytest.raises(TypeError, match="u must be a tensor"):
        planar_flow(z, w, u.tolist(), b)
    with pytest.raises(ValueError, match="must have shape"):
        planar_flow(z, w, u, b[:2])
    for _ in range(3):
        planar_flow(z.bfloat16(), w, u, b)
    with torch.autocast(device, torch.bfloat16):
        assert planar_flow(z.bfloat16(), w, u, b)[0].dtype == torch.float32
    with torch.enable_grad():
        w.requires_grad_()
        for _ in range(3):
            with torch.no_grad():
                planar_flow(z, w, u, b)
        assert planar_flow(z, w, u, b)[0].requires_grad


@pytest.mark.gpu
def test_a_replay_is_captured_in_a_graph(axpy):
    x, y = torch.randn(2, 8, device="cuda")
    assert_right(axpy, x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (out,) = axpy((x, y), (2.0,))
    x.normal_()
    graph.replay()
    assert axpy.planned == 2
    torch.testing.assert_close(out, 2 * x + y)
