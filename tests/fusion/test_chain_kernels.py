"""Each way in which a chain is tiled, forward and backward, against float64 torch."""

import copy
import functools
import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_compiles

import bridge
from bridge.ops.chain import Executor
from cupy_kernels.reductions.emit.plan import Layout, plan_chain
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.gradient import differentiate
from cupy_kernels.reductions.ir.nodes import Output
from cupy_kernels.reductions.ir.pointwise import POINTWISE
from cupy_kernels.runtime.device import EMULATED
from cupy_kernels.runtime.nvrtc import compile_cubin
from tests.chain_support import executor, random, strides, window
from tests.dry_run import dry_run

gpu = pytest.mark.gpu


def check(build, reference, *tensors, layout="nchw", grad=True):
    """Checks the chain, and returns the skeletons of its forward kernels."""
    run = executor(build, tensors, layout)
    bridge.check(lambda *t: run(*t)[0], reference, *tensors, grad=grad)
    return [kernel.name.split("_")[1] for _, kernel in run.kernels(*tensors)]


@pytest.mark.parametrize(
    ("shape", "source", "result", "dtype"),
    [
        ((2, 20, 9, 15), "nhwc", "nchw", torch.float32),
        ((2, 32, 27, 37), "nhwc", "nchw", torch.float32),
        ((2, 16, 43, 46), "nhwc", "nchw", torch.float16),
        ((2, 3, 37, 41), "nchw", "nhwc", torch.float32),
        ((3, 40, 6, 12), "nhwc", "nchw", torch.bfloat16),
        ((2, 5, 7, 9), "nchw", "nchw", torch.float64),
        pytest.param((5, 136, 33, 35), "nhwc", "nchw", torch.float16, marks=gpu),
        pytest.param((9, 64, 56, 56), "nhwc", "nhwc", torch.bfloat16, marks=gpu),
    ],
)
def test_map_in_every_layout(device, shape, source, result, dtype):
    x, bias = random(shape, device, source, dtype), random((shape[1], 1, 1), device, dtype=dtype)

    def build(b, x, bias):
        return b.pointwise("mish", b.add(x, bias))

    assert check(build, lambda x, bias: F.mish(x + bias), x, bias, layout=result) == ["map"]
    assert executor(build, [x, bias], result)(x, bias)[0].stride() == strides(shape, result)


def test_second_input_in_another_layout(device):
    x, y = random((2, 24, 9, 11), device, "nhwc"), random((2, 24, 9, 11), device)
    assert check(lambda b, x, y: b.mul(x, y), torch.mul, x, y) == ["map"]


@pytest.mark.parametrize(
    ("shape", "layout", "dims", "kernels"),
    [
        ((3, 20, 5, 7), "nhwc", (1,), ["resident"]),
        ((3, 70, 5, 7), "nchw", (1,), ["resident"]),
        ((2, 3, 1100), "nchw", (2,), ["resident"]),
        ((2, 8, 40, 41), "nhwc", (2, 3), ["partial", "sweep", "map"]),
        pytest.param((4, 32768), "nchw", (1,), ["resident"], marks=gpu),
        pytest.param((3, 1_000_003), "nchw", (1,), ["partial", "sweep", "map"], marks=gpu),
    ],
)
def test_softmax_takes_the_fewest_passes(device, shape, layout, dims, kernels):
    def reference(x):
        return x.flatten(dims[0], dims[-1]).softmax(dims[0]).view(shape)

    x = 3 * random(shape, device, layout)
    assert check(lambda b, x: b.softmax(x, dims), reference, x) == kernels


@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 5001), 2), ((2, 300, 9), 1)])
def test_one_block_sweeps_a_middling_reduction_and_finishes_it(device, shape, dim):
    kernels = check(
        lambda b, x: b.pointwise("sqrt", b.var(x, dim)),
        lambda x: x.std(dim, keepdim=True),
        random(shape, device),
    )
    assert kernels == ["sweep"]


@pytest.mark.parametrize(
    ("kind", "layout", "shape", "pool"),
    [
        ("max", "nhwc", (2, 8, 13, 12), window(3, 2, 1, ceil_mode=True)),
        ("max", "nchw", (2, 3, 13, 12), window(2, 3, 1, dilation=2)),
        ("avg", "nchw", (2, 3, 13, 12), window(3, 2, 1, ceil_mode=True, count_include_pad=False)),
        ("avg", "nhwc", (2, 4, 5, 6, 3), window(3, 2, 0, rank=3, ceil_mode=True)),
        pytest.param("max", "nchw", (2, 3, 40, 40), window(17, 5, 8), marks=gpu),
    ],
)
def test_pools(device, kind, layout, shape, pool):
    def reference(x):
        middle = [pool.dilation] if kind == "max" else []
        last = [] if kind == "max" else [pool.count_include_pad]
        function = getattr(F, f"{kind}_pool{len(pool.kernel)}d")
        return function(x.tanh(), *pool[:3], *middle, pool.ceil_mode, *last)

    def build(b, x):
        return getattr(b, f"{kind}_pool")(b.pointwise("tanh", x), pool)

    passes = 2 if pool.kernel == (17, 17) else 1  # A large window takes one for each dim.
    assert check(build, reference, random(shape, device, layout) / 2) == ["map"] * passes


def batch_norm_executor(shape):
    b = Builder()
    x, *vectors = b.input(shape, "float32"), *(b.input(shape[1:2], "float32") for _ in range(4))
    y, updates = b.batch_norm(x, vectors[:2], *vectors[2:], True, 0.1, 1e-5)
    output = Output(b.pointwise("relu", y), "float32")
    return Executor(b.finish([output], updates, [b.input((), "int64")]))


class BatchNormRelu(torch.nn.BatchNorm2d):
    run = None

    def forward(self, x):
        if self.run is None:
            return super().forward(x).relu()
        statistics = self.running_mean, self.running_var
        return self.run(x, *statistics, self.weight, self.bias, self.num_batches_tracked)[0]


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_batch_norm_takes_three_kernels_each_way_with_its_statistics(device, layout):
    x = random((3, 12, 17, 19), device, layout) + 2
    reference = BatchNormRelu(12).to(device)
    for tensor in (reference.weight, reference.bias, reference.running_mean):
        tensor.data.normal_()
    ours = copy.deepcopy(reference)
    ours.run = batch_norm_executor(x.shape)
    bridge.check(ours, reference, x, grad=True)
    with bridge.trace() as launches:
        ours(x.requires_grad_()).backward(torch.randn_like(x))
    assert len(launches) == 6
    assert ours.num_batches_tracked == 1


def test_the_source_names_its_values_and_the_kernels_say_what_they_do():
    x = random((3, 12, 17, 19), "cpu", "nhwc").requires_grad_()
    module = BatchNormRelu(12)
    module.run = pickle.loads(pickle.dumps(batch_norm_executor(x.shape)))
    with dry_run() as planned:
        module(x).backward(torch.randn_like(x))
    texts = {launch.kernel.name: launch.kernel.source.text for launch in planned}
    assert list(texts) == [
        "chain_partial_moments",
        "chain_sweep_moments",
        "chain_map_norm_bias_relu_transpose",
        "chain_partial_grad_relu_sum",
        "chain_sweep_sum",
        "chain_map_grad_norm_grad_relu",
    ]
    _, merge, forward, _, sums, backward = texts.values()
    assert "in_running_mean," in merge and "in_running_variance," in merge
    assert "centered = map<op::Sub>(x, mean);" in forward
    assert "biased = map<op::Add>(scaled, bias);" in forward
    assert "out_grad_weight," in sums and "out_grad_bias," in sums
    assert "grad_normalized = " in backward and "out_grad_x," in backward


def test_a_kernels_name_stays_short():
    def build(b, x):
        unary = [name for name, row in POINTWISE.items() if row.arity == 1]
        return functools.reduce(lambda y, name: b.pointwise(name, y), unary, x)

    x = random((5,), "meta")
    ((_, kernel),) = executor(build, [x]).kernels(x)
    assert kernel.name.startswith("chain_map_abs_exp_log") and len(kernel.name) <= 64


def test_batch_norm_refuses_one_value_per_channel():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        batch_norm_executor((1, 2, 1, 1))


def test_a_pool_between_norms_is_computed_once(device):
    def build(b, x):
        pooled = b.max_pool(b.layer_norm(x, 1, None, None, 1e-5), window(2, 2, 0))
        return b.group_norm(pooled, 2, None, None, 1e-5)

    def reference(x):
        return F.group_norm(F.max_pool2d(F.layer_norm(x, x.shape[-1:]), 2), 2)

    x = random((2, 8, 40, 42), device, "nhwc")
    check(build, reference, x)
    assert sum("max_pool" in line for line in executor(build, [x]).describe(x)) == 1


def test_a_large_reduced_output_in_another_layout_is_transposed_apart(device):
    x = random((2, 32, 4, 9, 10), device, "nhwc")
    kernels = check(lambda b, x: b.reduce("sum", x, 2), lambda x: x.sum(2, keepdim=True), x)
    assert kernels == ["resident", "map"]


def test_a_reshape_that_no_axes_fit_goes_through_memory(device):
    def build(b, x):
        return b.softmax(b.reshape(b.permute(b.pointwise("exp", x), (1, 0)), (6, 4)), 1)

    check(build, lambda x: x.exp().T.reshape(6, 4).softmax(1), random((6, 4), device))


def test_a_very_long_chain_is_split(device):
    def build(b, x):
        for _ in range(600):
            x = b.add(x, 1)
        return x

    x = torch.arange(5.0, device=device)
    run = executor(build, [x])
    assert torch.equal(run(x)[0], x + 600)
    assert 1 < len(run.kernels(x)) < 10


@pytest.mark.parametrize(
    "link", [lambda b, x: b.add(x, 1), lambda b, x: b.max_pool(x, window(1, 1, 0, rank=1))]
)
def test_planning_does_not_recurse_on_the_length_of_a_chain(link):
    b = Builder()
    x = y = b.input((2, 5), "float32")
    for _ in range(300):
        y = link(b, y)
    chain = b.finish([Output(b.mul(x, 2), "float32"), Output(y, "float32")])
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 450)
    try:
        assert plan_chain(chain, [Layout((5, 1))], EMULATED).steps
        assert differentiate(chain, {0: (5, 1)}).reached == [0]
    finally:
        sys.setrecursionlimit(limit)


def everything(b, x, bias):
    y = b.pointwise("gelu", b.group_norm(b.add(x, bias), 4, None, None, 1e-5))
    y = b.max_pool(y, window(3, 2, 1))
    return [b.softmax(y, 1), b.squeeze(b.mean(y, (1, 2, 3)), (1, 2, 3))]


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_the_batch_size_never_changes_the_source(layout):
    def kernels(batch):
        tensors = [random((batch, 24, 61, 63), "meta", layout), random((24, 1, 1), "meta")]
        return [kernel for _, kernel in executor(everything, tensors).kernels(*tensors)]

    assert kernels(2) == kernels(3) == kernels(64) == kernels(1001)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for this GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_forward_and_backward_kernels_compile_for_gpus(device, dtype):
    x = random((2, 8, 21, 23), device, "nhwc", dtype).requires_grad_()
    bias = random((8, 1, 1), device, dtype=dtype).requires_grad_()
    with bridge.trace() as launches:
        results = executor(everything, [x, bias])(x, bias)
        torch.autograd.backward(results, [torch.randn_like(y) for y in results])
    for kernel in {launch.kernel for launch in launches}:
        assert_compiles(kernel, [80])


def test_a_long_row_stays_resident_only_on_cards_with_clusters():
    chain = executor(lambda b, x: b.softmax(x, 1), [random((4, 100_000), "meta")]).chain
    ampere, hopper = (
        plan_chain(chain, [Layout((100_000, 1))], EMULATED._replace(index=0, arch=arch)).steps
        for arch in (80, 90)
    )
    assert (len(ampere), len(hopper)) == (3, 1)
    assert "barrier.cluster" in compile_cubin(hopper[0].plan.kernel.program, 90).ptx


def test_gradients_that_nobody_needs_are_skipped_and_linear_inputs_not_saved(device):
    x, bias = random((2, 8, 5, 5), device).requires_grad_(), random((8, 1, 1), device)
    y, constant = executor(lambda b, x, bias: [b.add(x, bias), b.detach(x)], [x, bias])(x, bias)
    assert not constant.requires_grad and y.grad_fn.saved_tensors == ()
    with bridge.trace() as launches:
        y.sum().backward()
    assert len(launches) == 1 and torch.equal(x.grad, torch.ones_like(x))


def test_a_prepared_call_plans_nothing_more(device, monkeypatch):
    x = random((3, 70, 5, 7), device).requires_grad_()
    run = executor(lambda b, x: b.softmax(x, 1), [x])
    run.prepare([torch.empty_like(x, device="meta").requires_grad_()], x.device)
    monkeypatch.delattr("bridge.ops.chain_launch.plan_chain")
    upstream = torch.randn_like(x)
    grads = [torch.autograd.grad(y, x, upstream) for y in (run(x)[0], x.softmax(1))]
    torch.testing.assert_close(*grads)


def test_executor_survives_pickling_and_refuses_other_shapes(device):
    x = random((3, 5), device)
    run = executor(lambda b, x: b.log_softmax(x, 1), [x])
    assert torch.equal(pickle.loads(pickle.dumps(run))(x)[0], run(x)[0])
    with pytest.raises(ValueError, match=r"must be float32 of shape \(3, 5\)"):
        run(x[:2])
