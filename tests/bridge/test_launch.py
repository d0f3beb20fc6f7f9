import itertools
import pickle
import threading

import numpy as np
import pytest
import torch
from support import run_python

import bridge
from bridge import tensors
from bridge.shortcut import make_shortcut
from cupy_kernels.runtime.arguments import bind
from cupy_kernels.runtime.signature import SCALAR

SOURCE = """
#include "shared.cuh"
#include "view.cuh"

extern "C" __global__ void scale(const float* __restrict__ x, float* out, float factor, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = factor * x[i];
}

template <class T> __global__ void echo(T value, T* out) { *out = value; }

__global__ void gather(ck::View<const float, 2> x, ck::View<float, 2> out) {
  for (ck::i64 i = threadIdx.x; i < x.size(); i += blockDim.x) {
    out(i / x.shape[1], i % x.shape[1]) = x[i];
  }
}

struct Affine { float scale; int shift; };
__global__ void apply(Affine map, const float4* x, const int* optional, float* out) {
  *out = optional ? -1.0f : map.scale * x->w + map.shift;
}

__global__ void last_word(int words, int* out) {
  ck::dynamic_shared<int>()[words - 1] = words;
  *out = ck::dynamic_shared<int>()[words - 1];
}
"""


@pytest.fixture(scope="module")
def scale():
    return bridge.kernel(SOURCE, "scale")


@pytest.fixture
def x(device):
    return torch.randn(4, 6, device=device)


@pytest.mark.parametrize("grid, block", [(1, 32), ((3,), (8,)), ([2, 1, 1], (np.int64(12), 1))])
@pytest.mark.parametrize("factor", [2.0, 2, np.float64(2)])
def test_python_numbers_arrive_as_the_declared_types(scale, x, grid, block, factor):
    out = torch.empty_like(x)
    scale(grid, block, (x, out, factor, x.numel()))
    assert torch.equal(out, 2 * x)


@pytest.mark.parametrize(
    "c_type, dtype, value, too_large",
    [
        ("signed char", torch.int8, -128, 128),
        ("unsigned", torch.uint32, 2**32 - 1, -1),
        ("long long", torch.int64, -(2**63), 2**63),
        ("bool", torch.bool, True, 2),
        ("double", torch.float64, 0.1, 10**400),
        ("float", torch.float32, -float("inf"), 1e39),
        ("__half", torch.float16, 0.1, 1e5),
        ("__nv_bfloat16", torch.bfloat16, 0.1, 1e39),
    ],
)
def test_each_scalar_type_takes_its_range_and_no_more(device, c_type, dtype, value, too_large):
    echo = bridge.kernel(SOURCE, f"echo<{c_type}>")
    out = torch.empty(1, dtype=dtype, device=device)
    echo(1, 1, (value, out))
    assert out.item() == torch.tensor(value, dtype=dtype).item()
    with pytest.raises(OverflowError, match="'value'"):
        echo(1, 1, (too_large, out))


@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (lambda x, out: (x, out, 2.0), TypeError, "takes 4 arguments, got 3"),
        (lambda x, out: (x.double(), out, 2.0, 24), TypeError, "'x'.*float32.*float64"),
        (lambda x, out: (x, out, 2.0, 2**31), OverflowError, "'n'.*2147483648"),
        (lambda x, out: (x, out, 2.0, 24.0), TypeError, "'n'.*integer"),
        (lambda x, out: (x, out, x[0, 0], 24), TypeError, "'factor'.*Tensor"),
        (lambda x, out: (x.data_ptr(), out, 2.0, 24), TypeError, "'x'.*int"),
        (lambda x, out: (x.T, out, 2.0, 24), ValueError, "'x'.*contiguous.*strided"),
        (lambda x, out: (x[:1].expand(4, 6), out, 2.0, 24), ValueError, "'x'.*contiguous"),
        (lambda x, out: (x, out.T, 2.0, 24), ValueError, "'out'.*contiguous"),
        (lambda x, out: (bridge.strided(x), out, 2.0, 24), TypeError, "'x'.*ck::View"),
        (lambda x, out: (torch._neg_view(x), out, 2.0, 24), ValueError, "'x'.*resolve_neg"),
        (lambda x, out: (x.to_sparse(), out, 2.0, 24), TypeError, "'x'.*sparse"),
        (lambda x, out: (x, out.to("meta"), 2.0, 24), ValueError, "'out'.*meta"),
        (lambda x, out: x, TypeError, "tuple"),
    ],
)
def test_bad_arguments_are_refused_by_name(scale, x, spoil, error, message):
    out = torch.zeros_like(x)
    with pytest.raises(error, match=message) as caught:
        scale(1, 32, spoil(x, out))
    assert "scale(const float* x, float* out, float factor, int n)" in str(caught.value)
    assert not out.any()
    assert out._version == 0


@pytest.mark.parametrize(
    "grid, block, shared_mem, error, message",
    [
        (-1, 32, 0, ValueError, "grid"),
        ((1, 65536), 32, 0, ValueError, "grid"),
        (24 / 8, 8, 0, TypeError, "grid"),
        (1, 0, 0, ValueError, "block"),
        (1, (64, 32), 0, ValueError, "2048 threads"),
        (1, 32, 2**20, ValueError, "shared_mem"),
        (1, 32, 1.5, TypeError, "shared_mem"),
    ],
)
def test_bad_launch_shapes(scale, x, grid, block, shared_mem, error, message):
    with pytest.raises(error, match=message):
        scale(grid, block, (x, x, 2.0, 24), shared_mem=shared_mem)


@pytest.mark.parametrize("name", ["scale", "gather", "echo<bool>", "echo<double>"])
def test_the_shortcut_accepts_only_what_the_full_checks_do(x, name):
    signature = bridge.kernel(SOURCE, name).signature
    shortcut, accepted = make_shortcut(signature), 0
    arrays = [x, x.T, x[0], x[:0], x[:1].expand(3, 6), x.double(), x > 0, torch._neg_view(x)]
    arrays += [
        x.cpu(),
        x.to("meta"),
        x.to_sparse(),
        torch.nn.Parameter(x),
        bridge.strided(x.T),
        None,
    ]
    numbers = [1, True, 2**31, 0.5, 1e39, float("nan"), None]
    choices = [numbers if p.kind == SCALAR else arrays for p in signature.parameters]
    for args in itertools.product(*choices):
        if quick := shortcut(args):
            values, where, written = bind(signature, args, tensors)
            assert (*quick[:2], [*map(id, quick[2])]) == (values, where, [*map(id, written)])
            accepted += 1
    assert accepted


def test_an_empty_grid_launches_nothing(scale, x):
    out = torch.zeros_like(x)
    scale(0, 32, (x, out, 2.0, 24))
    assert not out.any()


def test_cpu_tensors_need_the_emulator(scale):
    with pytest.raises(ValueError, match=r"'x'.*CPU.*bridge\.emulate"):
        scale(1, 32, (torch.ones(4), torch.ones(4), 2.0, 4))


def test_strided_passes_any_layout(x):
    gather = bridge.kernel(SOURCE, "gather")
    for view in (x.T, x[:1].expand(5, 6), x[1:, ::2]):
        out = x.new_zeros(view.shape[::-1]).T
        gather(1, 32, (bridge.strided(view), bridge.strided(out)))
        assert torch.equal(out, view)
    with pytest.raises(ValueError, match=r"'out'.*overlap"):
        gather(1, 32, (bridge.strided(x), bridge.strided(x[:1].expand(4, 6))))
    with pytest.raises(ValueError, match=r"'x'.*2 axes"):
        gather(1, 32, (bridge.strided(x[0]), bridge.strided(x)))


def test_structs_vectors_and_null(x):
    apply, out = bridge.kernel(SOURCE, "apply"), x.new_zeros(())
    affine = np.array((2.0, 3), dtype=[("scale", "f4"), ("shift", "i4")])
    for value in (affine, affine[()]):
        apply(1, 1, (value, x, None, out.zero_()))
        assert out == 2 * x[0, 3] + 3
    with pytest.raises(ValueError, match=r"'x'.*aligned to 16"):
        apply(1, 1, (affine, x.view(-1)[1:], None, out))
    with pytest.raises(TypeError, match=r"'map'.*8 bytes"):
        apply(1, 1, (np.zeros((), "f4, f4, f4")[()], x, None, out))


def test_shared_memory_beyond_48_kib(device):
    out = torch.zeros(1, dtype=torch.int32, device=device)
    bridge.kernel(SOURCE, "last_word")(1, 1, (15000, out), shared_mem=60000)
    assert out.item() == 15000


def test_a_write_to_a_saved_tensor_gives_torchs_error(scale, x):
    weight = torch.ones_like(x, requires_grad=True)
    loss = (weight * x).sum()
    scale(1, 32, (x, torch.empty_like(x), 2.0, 24))
    loss.backward(retain_graph=True)  # Reading through a const pointer is no write.
    scale(1, 32, (weight, x, 2.0, 24))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(scale, x):
    with torch.inference_mode():
        out = torch.empty_like(x)
        scale(1, 32, (x, out, 2.0, 24))
    assert torch.equal(out, 2 * x)


def test_traces_nest_and_end(scale, x):
    with bridge.trace() as outer:
        with bridge.trace() as inner:
            scale(2, 32, (x, x, 1.0, 24))
        scale(1, 32, (x, x, 1.0, 24))
    scale(1, 32, (x, x, 1.0, 24))
    assert [(record.name, record.grid, record.device) for record in inner] == [
        ("scale", (2, 1, 1), x.device)
    ]
    assert len(outer) == 2


def test_a_kernel_survives_pickling(scale, x):
    out = torch.empty_like(x)
    pickle.loads(pickle.dumps(scale))(1, 32, (x, out, 3.0, 24))
    assert torch.equal(out, 3 * x)


def test_threads_do_not_mix_their_arguments(scale, device):
    x, outs = torch.ones(32, device=device), torch.zeros(4, 50, 32, device=device)

    def work(thread):
        with bridge.emulate():
            for i in range(50):
                scale(1, 32, (x, outs[thread, i], float(50 * thread + i), 32))

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outs[..., 0].flatten().tolist() == list(range(200))


@pytest.mark.gpu
def test_launches_on_torchs_current_stream(scale):
    x, out = torch.zeros(2, 32, device="cuda")
    scale(1, 32, (x, out, 2.0, 32))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(3)
        scale(1, 32, (x, out, 2.0, 32))
        assert out.tolist() == [6] * 32


@pytest.mark.gpu
def test_a_graph_replays_on_new_input(scale):
    x, out = torch.zeros(2, 32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(1, 32, (x, out, 2.0, 32))
    x.normal_()
    graph.replay()
    assert torch.equal(out, 2 * x)


@pytest.mark.gpu
def test_mixed_devices_are_refused(scale):
    with pytest.raises(ValueError, match=r"'out'.*CPU.*cuda:0"):
        scale(1, 32, (torch.ones(4, device="cuda"), torch.ones(4), 2.0, 4))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_runs_on_the_tensors_gpu(scale):
    x, out = torch.randn(2, 32, device="cuda:1")
    scale(1, 32, (x, out, 2.0, 32))
    assert torch.equal(out, 2 * x)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match=r"'out'.*cuda:0.*cuda:1"):
        scale(1, 32, (x, out.to("cuda:0"), 2.0, 32))


@pytest.mark.gpu
def test_switches_to_the_tensors_gpu_when_another_is_current(scale, monkeypatch):
    x, out = torch.randn(2, 32, device="cuda")
    entered, switch = [], torch.cuda.device
    with monkeypatch.context() as patch:
        patch.setattr("bridge.internals.current_device", lambda: 1)
        patch.setattr(torch.cuda, "device", lambda index: entered.append(index) or switch(index))
        scale(1, 32, (x, out, 2.0, 32))
    assert entered == [0]
    assert torch.equal(out, 2 * x)


@pytest.mark.gpu
def test_a_forked_worker_may_start_cuda_but_not_inherit_it():
    printed = run_python(f"""
        import torch, bridge, models
        scale = bridge.kernel({SOURCE!r}, "scale")
        inherited = []

        def collate(_):
            x = inherited[0] if inherited else torch.ones(4, device="cuda")
            scale(1, 4, (x, x, 2.0, 4))
            return x.tolist()

        def load():
            options = dict(num_workers=1, collate_fn=collate, multiprocessing_context="fork")
            return next(iter(torch.utils.data.DataLoader([0], **options)))

        print(load())
        inherited.append(torch.ones(4, device="cuda"))
        collate(None)
        try:
            load()
        except RuntimeError as error:
            print(error)
    """)
    assert printed.startswith("[2.0, 2.0, 2.0, 2.0]")
    assert "'spawn'" in printed
