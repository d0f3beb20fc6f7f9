import pytest
import torch

import bridge
from bridge.autograd import FusedOp
from bridge.launch import run
from bridge.replay import Call
from cupy_kernels import Kernel
from cupy_kernels.runtime.kernel import Plan, refresh
from cupy_kernels.runtime.source import Source, override

SOURCE = """#include "view.cuh"
__global__ void axpy(ck::View<const float, 1> x, const float* y, float a, float* out) {
  out[threadIdx.x] = a * x(threadIdx.x) + y[threadIdx.x];
}"""


@pytest.fixture
def axpy():
    """An op that has been recorded by its second call, and counts those that were not replays."""
    kernel = Kernel(Source("<axpy>", SOURCE), "axpy")

    def forward(tensors, options, outputs):
        op.planned += 1
        x, y = tensors
        call = Call(Plan(kernel, 1, len(x)), (x, y.contiguous(), *options, *outputs))
        run(call.plan, *call.args)
        return call

    op = FusedOp(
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
