"""Files that were written for nvcc."""

import math

import pytest
import torch
from support import assert_compiles

import bridge
from cupy_kernels import CompileError
from cupy_kernels.runtime.flags import for_nvrtc
from cupy_kernels.runtime.source import Source, assemble

PROGRAM = r"""#include <cuda_runtime.h>
#include <stdio.h>
#include <cfloat>
#include <cmath>
#include <iostream>
#include <sys/time.h>
#include <vector>
#include <cublas_v2.h>
using namespace std;
using namespace std::chrono;

#define CHECK(call) do { cudaError_t e = call; \
    if (e != cudaSuccess) { fprintf(stderr, "{ %s\n", cudaGetErrorString(e)); exit(1); } } while (0)
#define BOTH __host__ __device__ inline
const int WIDTH = 4, HEIGHT = 1 << 3;
enum { FIRST = 0 };
static cublasHandle_t handle;
float* best;

struct Timer { timeval start; Timer() : start{} { gettimeofday(&start, 0); } };
struct Range {
  float low, high;
  BOTH float clamp(float x) const { return std::min(std::max(x, low), high); }
  void print() const { cout << low << '}' << endl; }
};
typedef struct { int64_t index; } Place;
template <class T> void __report__(T status) { cerr << status; } __device__ void unused(Timer);

float largest(const vector<float>& row) { return *max_element(row.begin(), row.end()); }

__global__ void row_max(const float* x, float* out, int64_t rows) {
  const Place place{threadIdx.x};
  if (place.index >= rows) return;
  float largest = -FLT_MAX, best = -INFINITY;
#pragma unroll
  for (register uint32_t i = FIRST; i < WIDTH; ++i)
    largest = fmaxf(largest, x[place.index * WIDTH + i]);
  const Range range{std::numeric_limits<float>::lowest(), float(M_PI)};
  out[place.index] = range.clamp(max(largest, best));
}

#ifdef ARGUMENTS
int main(int argc, char** argv) {
#else
int main() {
#endif
#define LATE 2
#pragma omp parallel for
  for (int i = 0; i < 1; ++i) row_max<<<1, HEIGHT>>>(nullptr, best, HEIGHT);
  CHECK(cudaDeviceSynchronize());
}

__global__ void late(int* out) { *out = LATE; }
"""


@pytest.mark.parametrize(
    "saved", [PROGRAM, "\ufeff" + PROGRAM.replace("\n", "\r\n")], ids=["lf", "crlf"]
)
def test_a_whole_program_gives_its_kernels(device, tmp_path, saved):
    path = tmp_path / "program.cu"
    path.write_bytes(saved.encode())
    flags = ["-O3", "-arch=sm_60", "-Xcompiler", "-Wall", "--expt-relaxed-constexpr", "-lcublas"]
    x, out = 3 * torch.randn(8, 4, device=device), torch.empty(8, device=device)
    bridge.kernel(path, "row_max", options=flags)(1, 32, (x, out, 8))
    assert torch.equal(out, x.amax(1).clamp(max=math.pi))
    number = torch.zeros(1, dtype=torch.int32, device=device)
    bridge.kernel(path, "late")(1, 1, (number,))
    assert number.item() == 2


def test_errors_keep_their_lines():
    with pytest.raises(CompileError, match=r"\(33\): error: identifier \"columns\""):
        bridge.kernel(PROGRAM.replace(">= rows", ">= columns"), "row_max")
    with pytest.raises(CompileError, match="Its kernels: row_max, late"):
        bridge.kernel(PROGRAM, "missing")
    with pytest.raises(CompileError, match=r"cannot open source file \"settings.h\""):
        bridge.kernel("#include <settings.h>\n" + PROGRAM, "late")


@pytest.mark.parametrize(
    "text",
    [
        "#include <cuda_runtime.h>\nfloat twice(float x) { return 2 * x; }",
        "typedef unsigned int uint32_t;\n#define INFINITY 1e30f\nuint32_t n = INFINITY;",
        "#include <cuda/std/limits>\nuint32_t n = cuda::std::numeric_limits<int>::max();",
        '// int main() { k<<<1, 1>>>(); }\nconst char* s = "torch::empty";',
    ],
)
def test_a_source_that_nvrtc_takes_is_left_alone(text):
    assert assemble(Source("a.cu", text), "k", {}).text == f'#line 1 "a.cu"\n{text}\n'


def test_what_nvcc_declares_needs_no_include(device):
    source = """
    float helper(float x) { return std::exp(x); }
    __global__ void k(uint8_t* bytes, float* out) { *out = helper(*bytes) + isinf(INFINITY); }
    """
    out = torch.empty(1, device=device)
    bridge.kernel(source, "k")(1, 1, (torch.zeros(1, dtype=torch.uint8, device=device), out))
    assert out.item() == 2


def test_a_constant_that_only_host_code_fills_is_pointed_out():
    source = """__constant__ float mask[1];
    __global__ void k(float* out) { *out = mask[0]; }
    void set(float* values) { cudaMemcpyToSymbol(mask, values, 4); }"""
    with pytest.warns(UserWarning, match="k reads mask, which the file's host code fills"):
        bridge.kernel(source, "k")


def test_nvccs_flags():
    given = ["-O2", "-I", "a b", "-gencode", "arch=compute_70,code=sm_70", "-Xptxas -v", ""]
    given += ["-lineinfo", "-D", "N=1", "--use_fast_math", "--unheard-of"]
    expected = ("-Ia b", "--ptxas-options=-v", "-lineinfo", "-DN=1", *given[-2:])
    assert for_nvrtc(given) == expected


def test_an_architecture_with_features_of_its_own_counts_on_that_card_alone():
    source = """__global__ void k() {
    #ifdef __CUDA_ARCH_FEAT_SM90_ALL
      asm volatile("wgmma.fence.sync.aligned;");
    #endif
    }"""
    kernel = bridge.kernel(source, "k", options=["-gencode=arch=compute_90a,code=sm_90a"])
    assert ["wgmma" in report.ptx for report in assert_compiles(kernel)] == [False, True]


def test_tiles_and_their_reductions(device):
    source = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <cooperative_groups/scan.h>
    namespace cg = cooperative_groups;
    __device__ int through_shared(cg::thread_group group, int* shared, int value) {
      shared[group.thread_rank()] = value;
      group.sync();
      return shared[group.size() - 1 - group.thread_rank()];
    }
    __global__ void k(const int* x, int (*out)[7]) {
      __shared__ int shared[64];
      cg::thread_block block = cg::this_thread_block();
      cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
      const int i = block.thread_rank();
      out[i][0] = cg::reduce(tile, x[i], cg::plus<int>());
      out[i][1] = cg::reduce(cg::tiled_partition<32>(block), x[i], cg::greater<int>());
      out[i][2] = cg::exclusive_scan(tile, x[i]);
      out[i][3] = tile.shfl_xor(x[i], 7);
      out[i][4] = tile.meta_group_rank() * 8 + tile.thread_rank();
      out[i][5] = __popc(tile.ballot(x[i] > 0));
      out[i][6] = through_shared(block, shared, x[i]);
    }
    """
    x = torch.randint(-99, 99, (64,), dtype=torch.int32, device=device)
    out = x.new_empty(64, 7)
    bridge.kernel(source, "k")(1, (16, 4), (x, out))
    tiles = x.view(8, 8)
    expected = [
        tiles.sum(1).repeat_interleave(8),
        x.view(2, 32).amax(1).repeat_interleave(32),
        tiles.cumsum(1) - tiles,
        tiles.flip(1),
        torch.arange(64),
        (tiles > 0).sum(1).repeat_interleave(8),
        x.flip(0),
    ]
    assert out.T.tolist() == [column.flatten().tolist() for column in expected]


LIBRARIES = """
#include <array>
#include <cub/cub.cuh>
#include <mma.h>
using namespace nvcuda;
__global__ void k(const half* a, float* product, float* largest) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
  wmma::fill_fragment(sum, 0.f);
  wmma::load_matrix_sync(left, a, 16);
  wmma::load_matrix_sync(right, a, 16);
  wmma::mma_sync(sum, left, right, sum);
  wmma::store_matrix_sync(product, sum, 16, wmma::mem_row_major);

  using Reduce = cub::BlockReduce<float, 32>;
  __shared__ Reduce::TempStorage scratch;
  const std::array<float, 2> own{__half2float(a[threadIdx.x]), -INFINITY};
  const float result = Reduce(scratch).Reduce(own[0], cub::Max());
  if (threadIdx.x == 0) *largest = result;
}
"""


def test_cub_libcudacxx_and_tensor_cores(device):
    kernel = bridge.kernel(LIBRARIES, "k")
    if device == "cpu":
        assert "wmma.mma" in kernel.ptx
        return
    a = torch.randint(-4, 5, (16, 16), device=device).half()
    product, largest = torch.empty(16, 16, device=device), torch.empty(1, device=device)
    kernel(1, 32, (a, product, largest))
    assert torch.equal(product, a.float() @ a.float())
    assert largest.item() == a[:2].max().item()


def test_the_torch_types_of_a_kernel(device):
    source = """
    #include <torch/extension.h>
    __global__ void k(const at::Half* x, at::BFloat16* out) {
      at::acc_type<at::Half, true> sum = x[0] * x[1] + 1;
      gpuAtomicAdd(out, sum);
    }
    torch::Tensor f(torch::Tensor x) { return x; }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", &f); }
    """
    kernel = bridge.kernel(source, "k")
    assert_compiles(kernel)
    out = torch.zeros(1, dtype=torch.bfloat16, device=device)
    kernel(1, 2, (torch.tensor([1.5, 3], dtype=torch.float16, device=device), out))
    assert out.item() == 11
