"""The plain functions of models.functional, and small inputs that broke other libraries."""

import pytest
import torch
import torch.nn.functional as F
from support import much_gpu_memory

import bridge
from models import functional as ours

gpu = pytest.mark.gpu
inf, nan = torch.inf, torch.nan

REDUCTIONS = ["softmax", "log_softmax", "logsumexp", "sum", "mean", "amax", "amin"]


def check(name, x, *arguments, **options):
    bridge.check(
        lambda x: getattr(ours, name)(x, *arguments, **options),
        lambda x: getattr(torch, name)(x, *arguments, **options),
        x,
        grad=True,
    )


def assert_is(actual, expected):
    expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_matches_torch(device, name):
    check(name, torch.randn(5, 37, 6, device=device), 1)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_cpu_tensors_go_to_torch(name):
    x = torch.randn(3, 4)
    with bridge.trace() as launches:
        assert torch.equal(getattr(ours, name)(x, 1), getattr(torch, name)(x, 1))
    assert not launches


@gpu
@pytest.mark.parametrize(
    ("name", "dim", "length"),
    [
        *(("softmax", 1, length) for length in (1, 1001, 40_001, 262_144)),
        *(("logsumexp", 0, length) for length in (3, 3_000_001)),
        *(("amax", 1, length) for length in (64, 20_000)),
    ],
)
def test_any_length(name, dim, length):
    check(name, 2 * torch.randn((length, 6) if dim == 0 else (6, length), device="cuda"), dim)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(device, dtype):
    check("log_softmax", torch.randn(9, 72, device=device).to(dtype), -1)


def test_options(device):
    x = torch.randn(4, 6, 10, device=device) + 1
    check("mean", x.transpose(0, 2)[::2], (0, -1), keepdim=True)
    check("sum", x)
    check("softmax", x[0, 0, 0], 0)
    assert ours.sum(x.half(), 2, dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "shape", "extent", "parameters"),
    [
        ("layer_norm", (7, 5, 12), (5, 12), [(5, 12), (5, 12)]),
        ("rms_norm", (70, 33), (33,), [(33,)]),
        ("group_norm", (3, 12, 9, 5), 4, [(12,), (12,)]),
        pytest.param("layer_norm", (3000, 1024), (1024,), [(1024,), (1024,)], marks=gpu),
        pytest.param("layer_norm", (5, 50_000), (50_000,), [(50_000,)], marks=gpu),
        pytest.param("group_norm", (4, 32, 70, 70), 8, [(32,), (32,)], marks=gpu),
    ],
)
def test_norms(device, name, shape, extent, parameters):
    bridge.check(
        lambda x, *affine: getattr(ours, name)(x, extent, *affine),
        lambda x, *affine: getattr(F, name)(x, extent, *affine),
        torch.randn(shape, device=device) + 3,
        *(torch.randn(size, device=device) for size in parameters),
        grad=True,
    )


def test_bad_arguments_are_named(device):
    x = torch.randn(2, 6, 3, device=device)
    with pytest.raises(IndexError, match="out of range"):
        ours.softmax(x, 3)
    with pytest.raises(RuntimeError, match="multiple times"):
        ours.sum(x, (1, -2))
    with pytest.raises(TypeError, match="int64"):
        ours.amax(x.long(), 1)
    with pytest.raises(RuntimeError, match="num_groups=4"):
        ours.group_norm(x, 4)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours.layer_norm(x, (6,))
    with pytest.raises(RuntimeError, match="weight of shape"):
        ours.rms_norm(x, (3,), x[0, :, 0])


def test_second_derivatives(device):
    x = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.randn(5, dtype=torch.float64, device=device, requires_grad=True)
    for check_derivative in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check_derivative(lambda x, w: ours.layer_norm(x, (5,), w), (x, weight))


def test_torch_func(device):
    x = torch.randn(4, 5, device=device)
    jacobian = torch.vmap(torch.func.jacrev(lambda row: ours.softmax(row, 0)))(x)
    torch.testing.assert_close(jacobian, torch.vmap(torch.func.jacrev(lambda r: r.softmax(0)))(x))


def test_torch_compile_runs_the_kernels(device):
    def function(x, weight):
        return ours.rms_norm(x, (33,), weight).sin()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    inputs = [torch.randn(n, device=device, requires_grad=True) for n in ((70, 33), (33,))]
    with bridge.trace() as launches:
        grads = torch.autograd.grad(compiled(*inputs).sum(), inputs)
    assert len(launches) >= 2
    torch.testing.assert_close(grads, torch.autograd.grad(function(*inputs).sum(), inputs))


@pytest.mark.parametrize("name", [*REDUCTIONS, "layer_norm", "rms_norm", "group_norm"])
def test_autocast_gives_torchs_dtype(device, name):
    x = torch.randn(4, 8, device=device, dtype=torch.bfloat16)
    argument = (8,) if name in ("layer_norm", "rms_norm") else 1
    with torch.autocast(device, torch.bfloat16):
        theirs = getattr(F if name.endswith("norm") else torch, name)(x, argument)
        assert getattr(ours, name)(x, argument).dtype == theirs.dtype


def test_repeated_calls_read_their_own_tensors(device):
    for _ in range(3):
        inputs = [torch.randn(n, device=device, requires_grad=True) for n in ((70, 33), (33,))]
        sides = [(module.rms_norm(inputs[0], (33,), inputs[1])) for module in (ours, F)]
        upstream = torch.randn_like(sides[0])
        torch.testing.assert_close(*((y, *torch.autograd.grad(y, inputs, upstream)) for y in sides))


@gpu
def test_cuda_graph_replays_on_new_input():
    x = torch.randn(4, 100_000, device="cuda")
    ours.softmax(x, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours.softmax(x, 1)
    x.normal_()
    graph.replay()
    assert torch.equal(y, ours.softmax(x, 1))


@gpu
def test_offsets_past_two_to_the_31():
    with much_gpu_memory():
        x = torch.zeros(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda")
        x[-1] = 1
        sums = ours.sum(x, 1)
        assert sums[-1] == 256 and sums.count_nonzero() == 1
        assert ours.sum(x) == 256
        assert torch.equal(ours.amax(x, 0), x[-1])
        # A transposing map after a partial reduction: each row of x.T has one 1 among zeros.
        y = ours.rms_norm(x.T, x.shape[:1])
        assert y[:, -1].min() > 1000 and not y[:, :-1].any()


def test_offsets_past_two_to_the_31_in_a_sparse_view(device):
    memory = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=device)  # Only 16 get touched.
    x = memory.as_strided((2, 8), (2**31, 1))
    x[0], x[1] = 1, 2
    assert_is(ours.sum(x, 1), [8, 16])


@pytest.mark.parametrize("length", [300, 70_000])
def test_a_thread_sees_only_minus_infinity(device, length):
    x = torch.full((1, length), -inf, device=device)
    x[0, -2:] = 0
    assert_is(ours.softmax(x, 1), [[0] * (length - 2) + [0.5, 0.5]])


def test_masked_infinite_and_nan_rows(device):
    x = torch.tensor([[-inf, -inf], [inf, 0], [nan, 0]], device=device)
    assert ours.softmax(x, 1).isnan().all()
    assert_is(ours.logsumexp(x, 1), [-inf, inf, nan])


def test_nan_is_not_dropped(device):
    x = torch.tensor([1, nan, 3], device=device)
    assert ours.amax(x).isnan() and ours.amin(x).isnan()


def test_long_sum(device):
    assert ours.sum(torch.ones(2**24 + 8, device=device)).item() == 16777224


def test_misaligned_view(device):
    assert_is(ours.sum(torch.arange(9.0, device=device)[1:].view(2, 4), 1), [10, 26])


def test_channels_last_is_not_taken_for_contiguous(device):
    x = torch.arange(8.0, device=device).view(1, 2, 2, 2).to(memory_format=torch.channels_last)
    assert_is(ours.amax(x, (2, 3)), [[3, 7]])


def test_empty(device):
    x = torch.empty(3, 0, 5, device=device)
    assert ours.softmax(x, 1).shape == (3, 0, 5) and ours.sum(x, 2).shape == (3, 0)
    assert_is(ours.sum(x, 1), [[0] * 5] * 3)
    assert_is(ours.mean(x, 1), [[nan] * 5] * 3)
    with pytest.raises(IndexError, match="non-zero size"):
        ours.amax(x, 1)


def test_more_rows_than_a_grid_dimension_holds(device):
    assert (ours.sum(torch.ones(65536, 2, device=device), 1) == 2).all()


def test_amax_shares_the_gradient_between_ties(device):
    x = torch.tensor([2.0, 2, 1], device=device, requires_grad=True)
    ours.amax(x).backward()
    assert_is(x.grad, [0.5, 0.5, 0])
