"""`bridge.load_inline`. Building takes a second, so most tests share one extension."""

import inspect
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import run_python
from torch.utils import cpp_extension

import bridge
from bridge.inline import toolchain
from bridge.workbench import tweaking
from cupy_kernels import CompileError
from cupy_kernels.emulator import EmulatorError

CUDA = r"""
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublas_v2.h>
#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda() && x.is_contiguous(), #x " has sizes ", x.sizes())
#define LAUNCH(kernel, n, ...) \
  kernel<<<((n) + 63) / 64, 64, 0, at::cuda::getCurrentCUDAStream()>>>(__VA_ARGS__)

namespace ops { namespace {
enum class Sign { plus, minus };
__device__ __forceinline__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <typename scalar_t, Sign SIGN>
__global__ void __launch_bounds__(64)
scale_kernel(const scalar_t* __restrict__ x, scalar_t* y, scalar_t by, int64_t n) {
  if (thread() < n) y[thread()] = x[thread()] * (SIGN == Sign::plus ? by : scalar_t(-by));
}
} }

torch::Tensor scale(const torch::Tensor& x, double by, bool negate) {
  CHECK_INPUT(x);
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto y = torch::empty_like(x);
  AT_DISPATCH_ALL_TYPES_AND(at::kHalf, x.scalar_type(), "scale", [&] {
    const auto kernel = negate ? ops::scale_kernel<scalar_t, ops::Sign::minus>
                               : ops::scale_kernel<scalar_t, ops::Sign::plus>;
    const auto n = x.numel();
    if (n) LAUNCH(kernel, n, x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), by, n);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

struct Shape { int rows; long stride; };
__global__ void column_kernel(float* x, const float* bias, float* out, Shape shape, int) {
  if (int i = threadIdx.x; i < shape.rows) out[i] = x[i * shape.stride] + (bias ? *bias : 0);
}

std::tuple<torch::Tensor, int64_t> column(torch::Tensor x, int at,
                                          c10::optional<torch::Tensor> bias, int extra) {
  auto out = torch::zeros({x.size(0) + extra}, torch::dtype(torch::kFloat32).device(torch::kCUDA));
  column_kernel<<<dim3(1, 1), min(1024, int(out.numel()))>>>(
      x.data_ptr<float>() + at * x.stride(-1), bias ? bias->data_ptr<float>() : nullptr,
      out.data_ptr<float>(), {int(out.numel()), x.stride(0)}, 0);
  return {out, x.dim()};
}

__device__ float halved(float x) { return __fdividef(x, 2); }
template <float (*F)(float), class... Terms> __global__ void put(float* out, Terms... terms) {
  *out = F((terms + ...));
}
#define DEFINE_PUT(T, value)             \
  __global__ void put_one(T* out) {      \
    *out = value;                        \
  }
DEFINE_PUT(double, 1)
__global__ void put_two(float* out) { *out = 2; }
__global__ void put_two(float* out, at::Half a) { *out = a > at::Half(0) && a < 5 ? 2 * a : a; }

std::vector<torch::Tensor> ways(torch::Tensor like) {
  auto out = like.new_zeros(3), wide = out.to(torch::kDouble).to(torch::kCUDA);
  put<halved><<<1, 1>>>(out.data_ptr<float>(), 1, 2.0, 3L);
  put_one<<<1, 1>>>(wide.data_ptr<double>());
  put_two<<<1, 1>>>(out[1].data_ptr<float>());
  put_two < < < 1, 1 >>> (out.data_ptr<float>() + 2, 4);
  return {out, wide.to(like.dtype())};
}

using Matrix = torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits>;
__global__ void lookup_kernel(const Matrix table, const int* rows, Matrix out) {
  out[blockIdx.x][threadIdx.x] = table[rows[blockIdx.x]][threadIdx.x];
}

torch::Tensor lookup(torch::Tensor table, std::vector<int> rows, bool upload) {
  auto out = table.new_empty({int64_t(rows.size()), table.size(1)});
  int* uploaded;
  cudaMalloc(&uploaded, rows.size() * sizeof(int));
  cudaMemset(uploaded, 0, rows.size() * sizeof(int));
  cudaMemcpy(uploaded + 1, &rows[1], (rows.size() - 1) * sizeof(int), cudaMemcpyHostToDevice);
  lookup_kernel<<<rows.size(), table.size(1)>>>(
      table.packed_accessor32<float, 2, torch::RestrictPtrTraits>(),
      upload ? uploaded : rows.data(),
      out.packed_accessor32<float, 2, torch::RestrictPtrTraits>());
  C10_CUDA_CHECK(cudaFree(uploaded));
  return out;
}
"""
CPP = r"""
torch::Tensor scale(const torch::Tensor& x, double by, bool negate);
std::tuple<torch::Tensor, int64_t> column(torch::Tensor, int, c10::optional<torch::Tensor>, int);
torch::Tensor lookup(torch::Tensor table, std::vector<int> rows, bool upload);
std::vector<torch::Tensor> ways(torch::Tensor like);

std::vector<at::Tensor> operators(at::Tensor x, at::Tensor w, at::IntArrayRef padding) {
  using namespace torch::indexing;
  auto y = torch::conv2d(x, w, {}, 1, padding).relu_();
  auto [values, indices] = y.max(1, true);
  auto z = torch::zeros(y.sizes(), y.options());
  z[0] = 2 - y[1] / 4;
  z.index_put_({1, Slice(1, None)}, 7);
  at::add_out(z, z, torch::tensor({1.0, 2.0}, x.options()).view({2, 1, 1, 1}), /*alpha=*/2);
  std::vector<int64_t> shape(y.sizes().begin(), y.sizes().end());
  return {values, indices, z, torch::cat({y, y.slice(3, 0)}, -1).sum({0, 2}), y.var(1),
          y.to(torch::kInt64), torch::arange(shape.back(), x.device()) * y.min().item<float>(),
          at::Tensor()};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale, "Multiplies.", py::arg("x"), py::arg("by") = 2, py::arg("negate") = false);
  m.def("column", &column);
  m.def("ways", &ways);
  m.def("lookup", &lookup);
  m.def("operators", &operators);
  m.def("kind", [](int64_t) { return "whole"; });
  m.def("kind", [](const std::string& text) -> std::string { throw std::runtime_error(text); });
  m.def("rounded", [](float x) { return std::pair<float, float>(at::Half(x), at::BFloat16(x)); });
  m.def("processors", [] { return at::cuda::getCurrentDeviceProperties()->multiProcessorCount; });
  m.attr("answer") = ANSWER;
}
"""
TWICE = """
__global__ void twice_kernel(const float* x, float* y) {
  y[threadIdx.x] = 2 * x[threadIdx.x];
}
torch::Tensor twice(torch::Tensor x) {
  auto y = torch::empty_like(x);
  twice_kernel<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
"""


@pytest.fixture(scope="module")
def extension():
    flags = {"extra_cflags": ["", "-DANSWER=42"], "extra_ldflags": ["-lcublas"]}
    return bridge.load_inline("many", [CPP], CUDA, extra_cuda_cflags=["-arch=sm_70"], **flags)


def load_twice(cuda=TWICE):
    return bridge.load_inline(
        "twice", "torch::Tensor twice(torch::Tensor);", cuda, functions="twice"
    )


def test_the_signature_is_torchs():
    ours, theirs = map(inspect.signature, (bridge.load_inline, cpp_extension.load_inline))
    described = [[(p.name, p.default) for p in each.parameters.values()] for each in (ours, theirs)]
    assert described[0] == described[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_dispatch_reaches_each_instance(extension, device, dtype):
    x = (10 * torch.randn(100, device=device)).to(dtype)
    with bridge.trace() as launches, bridge.debug():
        assert torch.equal(extension.scale(x, 3, True), -3 * x)
    assert [(launch.grid, launch.nbytes) for launch in launches] == [((2, 1, 1), 2 * x.nbytes)]
    assert launches[0].name.startswith("ops::scale_kernel<")


def test_keywords_overloads_and_attributes(extension, device):
    x = torch.randn(5, device=device)
    assert torch.equal(extension.scale(negate=True, x=x), -2 * x)
    assert (extension.kind(1), extension.answer) == ("whole", 42)
    assert extension.processors() > 0
    with pytest.raises(RuntimeError, match=r"^thrown$"):
        extension.kind("thrown")


def test_half_precision_rounds_as_torch_does(extension):
    x = torch.tensor([0.0, -0.1, 3e-8, 6.1e-5, 2049, 65519, 65520, 1e-39, 3.4e38, -torch.inf])
    expected = zip(x.half().tolist(), x.bfloat16().tolist(), strict=True)
    assert list(map(extension.rounded, x.tolist())) == list(expected)


def test_pointers_into_any_layout_optionals_and_tuples(extension, device):
    x, bias = torch.randn(6, 9, device=device).T, torch.ones(1, device=device)
    out, rank = extension.column(x, 4, None, 0)
    assert torch.equal(out, x[:, 4]) and rank == 2
    assert torch.equal(extension.column(x, 0, bias, 0)[0], x[:, 0] + 1)


def test_kernels_from_macros_packs_and_overloads(extension, device):
    found = extension.ways(torch.empty(0, device=device))
    assert [tensor.tolist() for tensor in found] == [[3, 2, 8], [1, 0, 0]]


def test_a_pointer_that_is_not_const_does_not_upset_autograd(extension, device):
    leaf = torch.randn(4, 4, device=device, requires_grad=True)
    saved = leaf.exp()
    extension.column(saved, 0, None, 0)
    assert torch.equal(torch.autograd.grad(saved.sum(), leaf)[0], saved)


def test_accessors_and_memory_from_cuda_malloc(extension, device):
    table = torch.randn(7, 5, device=device).T
    assert torch.equal(extension.lookup(table, [3, 4, 1], True), table[[0, 4, 1]])
    with pytest.raises((ValueError, EmulatorError), match=r"'rows'.*host's memory|out-of-bounds"):
        extension.lookup(table, [3, 4, 1], False)


def test_operators_reach_torch_with_autograd(extension, device):
    x = torch.randn(2, 3, 5, 5, device=device)
    w = torch.randn(4, 3, 3, 3, device=device)
    y = torch.conv2d(x, w, None, 1, (1, 0)).relu()
    z = torch.stack([2 - y[1] / 4 + 2, torch.full_like(y[1], 11)])
    z[1, 0] = 4
    expected = [*y.max(1, True), z, torch.cat([y, y], -1).sum((0, 2)), y.var(1), y.long()]
    expected += [torch.arange(3, device=device) * y.min().item(), None]
    torch.testing.assert_close(extension.operators(x, w, (1, 0)), expected)
    with pytest.raises(RuntimeError, match="channels"):
        extension.operators(x, w[:, :2], (1, 0))


def test_bad_calls_raise_and_launch_nothing(extension, device):
    x = torch.randn(4, 6, device=device)
    with bridge.trace() as launches:
        for call, kind, message in [
            (lambda: extension.scale(x.T), RuntimeError, r"x has sizes \[6, 4\]"),
            (lambda: extension.scale(x.bool()), NotImplementedError, "\"scale\" .* for 'Bool'"),
            (
                lambda: extension.column(x.double(), 0, None, 0),
                RuntimeError,
                "Float but found Double",
            ),
            (
                lambda: extension.column(x, 0.5, None, 0),
                TypeError,
                r"argument 2 of column\(\) must",
            ),
            (lambda: extension.column(x, 2**31, None, 0), TypeError, "range, not 2147483648"),
            (lambda: extension.column(None, 0, None, 0), TypeError, "must be a tensor, not None"),
            (lambda: extension.column(x), TypeError, "must be 4, not 1"),
            (lambda: extension.column(x[0, 0], 0, None, 0), IndexError, "no dimensions"),
            (lambda: extension.lookup(x.new_ones(1, 2000), [0], True), ValueError, "block"),
        ]:
            with pytest.raises(kind, match=message):
                call()
    assert not launches


def test_cpu_tensors_count_as_cuda_only_in_the_emulator(extension):
    x = torch.randn(4, 6)
    with pytest.raises(RuntimeError, match="x has sizes"):
        extension.scale(x)
    with pytest.raises(ValueError, match=r"argument 'x' of twice_kernel.*is on the CPU"):
        load_twice().twice(x)
    with bridge.emulate(), pytest.raises(EmulatorError, match=r"(?s)parameter 'x'.*\.cu>:37"):
        extension.column(x, 0, None, 1)


def test_subnormals_stay_as_under_nvcc(device):
    x = torch.tensor([1e-40], device=device)
    assert load_twice().twice(x).item() == 2 * x.item() > 0


def test_no_tensor_is_kept(extension, device):
    x = torch.randn(4, 6, device=device)
    before = sys.getrefcount(x)
    out, _ = extension.column(x, 1, x, 0)
    with pytest.raises(TypeError):
        extension.column(x, 1, x, "")
    assert (sys.getrefcount(x), sys.getrefcount(out)) == (before, 2)


def test_an_edit_to_a_kernel_builds_no_host_code(device, monkeypatch):
    x, first = torch.randn(8, device=device), load_twice()
    assert load_twice() is first
    monkeypatch.setattr(toolchain.gcc, "build_once", lambda path, *_: path.stat())
    second = load_twice(TWICE.replace("  y[threadIdx.x] = 2", "  // More.\n  y[threadIdx.x] = 3"))
    monkeypatch.undo()
    assert torch.equal(second.twice(x), 3 * x) and torch.equal(first.twice(x), 2 * x)


def test_cuda_edit_replaces_kernels_and_refuses_host_code(device):
    x, twice = torch.randn(8, device=device), load_twice().twice
    with bridge.trace() as launches:
        twice(x)
    source = launches[0].kernel.source
    try:
        tweaking.replace(source, TWICE.replace("2 *", "5 *"))
        assert torch.equal(twice(x), 5 * x)
        tweaking.replace(source, TWICE.replace("<<<1,", "<<<2,"))
        with pytest.raises(RuntimeError, match="changes its host code"):
            twice(x)
    finally:
        tweaking.revert([source.name])
    assert torch.equal(twice(x), 2 * x)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("2 * x", "2 * z", r"\.cu>\(3\): error: identifier \"z\""),
        ("return y", "return z", r"\.cu>:8:10: error: 'z' was not declared"),
        ("Tensor twice", "Tensor thrice", r"undefined reference to `twice\(at::Tensor\)"),
    ],
)
def test_errors_name_the_line(old, new, message):
    with pytest.raises(CompileError, match=message):
        load_twice(TWICE.replace(old, new))


@pytest.mark.parametrize(
    "line, cause",
    [
        ("cublasSgemm(handle);", "calls cuBLAS"),
        ("thrust::sort(a, b);", "calls Thrust"),
        ("return y; } __device__ int count; __global__ void b() {", "shares a __device__"),
        ("cudaEvent_t event;", "uses what our headers lack .*cudaEvent_t"),
    ],
)
def test_what_needs_a_library_goes_to_torch(monkeypatch, tmp_path, line, cause):
    cuda = TWICE.replace("return y;", line)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    with pytest.raises(CompileError, match=f"twice {cause}.*no nvcc"):
        load_twice(cuda)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch()
    monkeypatch.setattr(
        "bridge.inline.loading._torchs_load_inline", lambda: lambda cuda_sources: cuda_sources
    )
    with pytest.warns(UserWarning, match=cause):
        assert load_twice(cuda) == cuda


def test_the_patch_lasts_for_the_block():
    original = cpp_extension.load_inline
    with pytest.raises(KeyError), bridge.patch_load_inline():
        from torch.utils.cpp_extension import load_inline

        raise KeyError
    assert (load_inline, cpp_extension.load_inline) == (bridge.load_inline, original)


def test_processes_build_at_once(tmp_path):
    cuda = TWICE.replace("return y;", f'return y + sizeof("{tmp_path}") * 0;')
    code = f"""
        import torch, bridge
        with bridge.emulate():
            declared = "at::Tensor twice(at::Tensor);"
            twice = bridge.load_inline("a", declared, {cuda!r}, functions=["twice"])
            print(twice.twice(torch.ones(2)).tolist())
    """
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_python, [code, code])) == ["[2.0, 2.0]\n"] * 2


def test_under_torch_compile(device):
    x, twice = torch.randn(8, device=device), load_twice().twice
    graphs = []
    compiled = torch.compile(
        lambda x: twice(x + 1) + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    frames = torch._dynamo.utils.counters["frames"]
    before = frames["total"]
    with warnings.catch_warnings(action="ignore"):  # Dynamo cannot see into C++, as with torch's.
        assert all(torch.equal(compiled(x), 2 * (x + 1) + 1) for _ in range(2))
    assert len(graphs) == 2 and frames["total"] - before < 10  # Ours would be hundreds.


@pytest.mark.gpu
def test_launches_follow_torchs_stream_into_a_graph():
    x, twice = torch.randn(8, device="cuda"), load_twice().twice
    twice(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = twice(x)
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [8] * 8
