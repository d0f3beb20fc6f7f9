"""The emulator computes what CUDA specifies. With a GPU, the same expectations are put to it."""

import math

import numpy as np
import pytest
import torch

from cupy_kernels.runtime.installation import load_cupy
from cupy_kernels.runtime.kernel import Kernel
from tests.support import unless_held

LANES = np.arange(32)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """Launch a source's kernel on NumPy arrays, which hold the results afterwards."""

    def launch(source, grid, block, *arrays, name="k", shared_mem=0, options=()):
        kernel = Kernel(source, name, options=options)
        if request.param == "emulator":
            kernel(grid, block, arrays, shared_mem)
            return
        copies = [load_cupy().asarray(array) for array in arrays]
        kernel(grid, block, copies, shared_mem)
        for array, copy in zip(arrays, copies, strict=True):
            array[...] = copy.get()

    return launch


def evaluate(run, expressions, dtype="double", options=()):
    """Return the value of each C expression. ``at(x)`` hides a constant from the compiler."""
    stores = "\n".join(f"out[{i}] = {expression};" for i, expression in enumerate(expressions))
    source = f"""
    template <class T> __device__ T at(T x) {{ volatile T held = x; return held; }}
    __global__ void k({dtype}* out) {{ {stores} }}"""
    out = np.zeros(len(expressions), {"double": np.float64, "long long": np.int64}[dtype])
    run(source, 1, 1, out, options=options)
    return dict(zip(expressions, out.tolist(), strict=True))


def test_every_thread_of_a_three_dimensional_grid_runs_once(run):
    source = """
    extern "C" __global__ void __launch_bounds__(64, 2) k(int* out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      out[block * 60 + thread] += __shfl_sync(__activemask(), thread, 0) + block;
    }"""
    out = np.zeros((24, 60), np.int32)
    run(source, (2, 3, 4), (5, 4, 3), out)
    np.testing.assert_array_equal(out, np.arange(24)[:, None] + np.arange(60) // 32 * 32)


def test_a_warp_stays_whole_however_long_the_grid_runs(run):
    source = """
    __global__ void k(volatile unsigned* out) {
      out += blockIdx.x * 32 + threadIdx.x;
      for (int i = 0; i < 101; ++i) *out = i;
      const unsigned lanes = __activemask();
      *out = lanes;
    }"""
    out = np.zeros(2**12, np.uint32)
    run(source, 2**7, 32, out)
    assert (out == 2**32 - 1).all()


def test_shuffles_of_every_width_and_distance(run):
    source = """
    __global__ void k(long long* out) {
      int width = 1 << blockIdx.y, by = blockIdx.x, lane = threadIdx.x;
      out += (blockIdx.y * 32 + by) * 128 + lane;
      out[0] = __shfl_sync(~0u, lane, by + lane, width);
      out[32] = __shfl_up_sync(~0u, float(lane), by, width);
      out[64] = __shfl_down_sync(~0u, (long long)lane << 40, by, width) >> 40;
      out[96] = __shfl_xor_sync(~0u, double(lane), by, width);
    }"""
    out = np.zeros((6, 32, 4, 32), np.int64)
    run(source, (32, 6), 32, out)
    for power, by in np.ndindex(6, 32):
        width = 1 << power
        first = LANES // width * width
        expected = [
            first + (by + LANES) % width,
            np.where(LANES - by >= first, LANES - by, LANES),
            np.where(LANES + by < first + width, LANES + by, LANES),
            np.where(LANES ^ by < first + width, LANES ^ by, LANES),
        ]
        np.testing.assert_array_equal(out[power, by], expected)


def test_groups_of_a_warp_shuffle_independently(run):
    source = """
    __global__ void k(int* out) {
      int group = threadIdx.x / 8, value = threadIdx.x;
      if (group == 3) return;
      for (int round = 0; round <= group; ++round)
        value += __shfl_xor_sync(0xffu << 8 * group, value, 1 << round);
      __syncwarp(0xffffff);
      out[threadIdx.x] = value;
    }"""
    out = np.zeros(24, np.int32)
    run(source, 1, 32, out)
    parts = [(LANES[8 * g : 8 * g + 8].reshape(-1, 2 << g).sum(1), 2 << g) for g in range(3)]
    np.testing.assert_array_equal(out, np.concatenate([sums.repeat(n) for sums, n in parts]))


@unless_held("a T4 has no warp reductions")
def test_votes_matches_and_reductions(run):
    cases = {
        "__ballot_sync(~0u, lane % 4 == 1)": 0x22222222,
        "__all_sync(~0u, lane < 32) + 2 * __all_sync(~0u, lane < 31)": 1,
        "__any_sync(~0u, lane == 31) + 2 * __any_sync(~0u, lane == 32)": 1,
        "__uni_sync(~0u, lane > 40) + 2 * __uni_sync(~0u, lane > 4)": 1,
        "__match_any_sync(~0u, lane / 8)": 0xFF << (LANES // 8 * 8),
        "__match_all_sync(~0u, 1.5f, &same) && same": 1,
        "__match_all_sync(~0u, lane, &same) || same": 0,
        "__reduce_add_sync(~0u, lane - 20)": 496 - 640,
        "__reduce_min_sync(~0u, lane - 20)": -20,
        "__reduce_max_sync(~0u, lane - 20)": 11,
        "__reduce_min_sync(~0u, lane - 20u)": 0,
        "__reduce_max_sync(~0u, lane - 20u)": 2**32 - 1,
        "__reduce_and_sync(~0u, lane | 64u)": 64,
        "__reduce_or_sync(~0u, lane + 0u)": 31,
        "__reduce_xor_sync(~0u, lane + 1u)": 32,
        "lane < 16 ? __reduce_add_sync(0xffffu, 1) : __ballot_sync(0xffff0000u, 1)": np.where(
            LANES < 16, 16, 0xFFFF0000
        ),
        "__syncthreads_count(threadIdx.x % 3 == 0)": 22,
        "__syncthreads_and(threadIdx.x < 64) && !__syncthreads_and(threadIdx.x < 63)": 1,
        "__syncthreads_or(threadIdx.x == 63) && !__syncthreads_or(threadIdx.x == 64)": 1,
    }
    stores = "\n".join(f"out[{i} * 64 + threadIdx.x] = {text};" for i, text in enumerate(cases))
    source = f"__global__ void k(long long* out) {{ int lane = threadIdx.x % 32, same; {stores} }}"
    out = np.zeros((len(cases), 2, 32), np.int64)
    run(source, 1, 64, out)
    for (text, expected), found in zip(cases.items(), out, strict=True):
        assert (found == expected).all(), text


def test_groups_are_partitioned_by_the_ranks_of_their_members(run):
    source = """
    #include <cooperative_groups.h>
    namespace cg = cooperative_groups;
    __global__ void k(int (*out)[44]) {
      const int i = threadIdx.x;
      const auto block = cg::this_thread_block();
      out[0][i] = cg::tiled_partition(block, 8).size();
      if (i >= 32) return;
      const auto warp = cg::tiled_partition<32>(block);
      const auto third = cg::labeled_partition(warp, 2 - i % 3);
      const auto four = cg::tiled_partition(third, 4);
      const auto side = cg::binary_partition(warp, i < 5), all = cg::binary_partition(warp, i < 32);
      out[1][i] = third.meta_group_rank() + 10 * third.meta_group_size();
      out[2][i] = four.shfl(i, 0);
      out[3][i] = four.size();
      out[4][i] = side.meta_group_rank() + 10 * side.meta_group_size();
      out[5][i] = all.meta_group_rank() + 10 * all.meta_group_size();
    }"""
    out = np.zeros((6, 44), np.int32)
    run(source, 1, 44, out)
    assert out[0].tolist() == [8] * 40 + [4] * 4
    firsts = LANES // 12 * 12 + LANES % 3
    sizes = np.bincount(firsts)[firsts]
    expected = [30 + LANES % 3, firsts, sizes, 20 + (LANES < 5), np.full(32, 10)]
    np.testing.assert_array_equal(out[1:, :32], expected)


def test_shared_constant_and_device_memory_in_templates(run):
    source = """
    __constant__ int scale[2] = {3, 5};
    __device__ int offset = 7;
    extern __shared__ int outer[];
    namespace tools {
    template <class T> __device__ T* dynamic() {
      extern __shared__ __align__(16) unsigned char bytes[];  // extern __shared__ int not_code[];
      return reinterpret_cast<T*>(bytes);
    }
    template <class T> __device__ T mirror(T value) {
      static __shared__ T tile[32][32], first;
      tile[threadIdx.x / 32][threadIdx.x % 32] = value;
      if (threadIdx.x == 0) first = value;
      __syncthreads();
      return tile[31 - threadIdx.x / 32][31 - threadIdx.x % 32] + first;
    }
    }
    template <class T, int N> __global__ void k(T* out) {
      extern __shared__ int rows[][2];
      tools::dynamic<int>()[threadIdx.x] = threadIdx.x * N;
      T mirrored = tools::mirror<T>(threadIdx.x + 1);
      out[threadIdx.x] = mirrored * scale[1] + [] { return outer[2] + rows[3][1]; }() + offset;
    }"""
    out = np.zeros(1024)
    run(source, 1, 1024, out, name="k<double, 2>", shared_mem=4096)
    np.testing.assert_array_equal(out, (1025 - np.arange(1024)) * 5 + 4 + 14 + 7)


def test_the_ways_to_declare_shared_memory(run):
    source = """
    #define DYNAMIC(name) extern __shared__ float name[];
    __global__ void k(float* out) {
      __shared__ alignas(16) float a[4];
      alignas(16) __shared__ float b[4];
      volatile __shared__ __half c[1];
      extern __shared__ float d[] __attribute__((aligned(16)));
      extern volatile __shared__ float e[], f[];
      DYNAMIC(g)
      a[0] = 1; b[0] = 2; c[0] = __half(4); d[0] = 8; g[1] = 16;
      __syncthreads();
      out[0] = a[0] + b[0] + __half2float(c[0]) + e[0] + f[1];
    }"""
    out = np.zeros(1, np.float32)
    run(source, 1, 1, out, shared_mem=8)
    assert out.item() == 31


def test_atomics(run):
    source = """
    __global__ void k(int* i, unsigned* u, float* f, double* d, __half* h) {
      __shared__ int count;
      int t = blockIdx.x * 64 + threadIdx.x;
      if (threadIdx.x == 0) count = 0;
      __syncthreads();
      atomicAdd_block(&count, 1);
      __syncthreads();
      atomicAdd(i, count); atomicSub(i + 1, 2); atomicMin(i + 2, -t); atomicMax(i + 3, t);
      atomicOr(i + 4, t); atomicXor(i + 5, t + 1); atomicAnd(i + 6, t); atomicExch(i + 7, 9);
      for (int seen = 0, old; (old = atomicCAS(i + 8, seen, seen + 3)) != seen;) seen = old;
      atomicInc(u, 9); atomicDec(u + 1, 9);
      atomicAdd(f, 0.5f); atomicAdd(d, 0.25); atomicAdd(h, __float2half(2));
    }"""
    i, u = np.zeros(9, np.int32), np.zeros(2, np.uint32)
    reals = [np.zeros(1, dtype) for dtype in (np.float32, np.float64, np.float16)]
    run(source, 2, 64, i, u, *reals)
    assert i.tolist() == [128 * 64, -256, -127, 127, 127, 128, 0, 9, 384]
    assert u.tolist() == [8, 2]
    assert [real.item() for real in reals] == [64, 32, 256]


def test_a_thread_that_spins_lets_the_others_run(run):
    source = """
    __global__ void k(int* data) {
      volatile int* turn = data;
      if (threadIdx.x % 32) return;
      while (*turn != threadIdx.x / 32) {}
      __threadfence();
      *turn = threadIdx.x / 32 + 1;
    }"""
    turn = np.zeros(1, np.int32)
    run(source, 1, 96, turn)
    assert turn.item() == 3


def test_vector_types_and_cache_hints(run):
    source = """
    static_assert(alignof(float4) == 16 && alignof(float2) == 8 && alignof(float3) == 4, "");
    static_assert(alignof(double2) == 16 && alignof(uchar4) == 4 && alignof(short4) == 8, "");
    static_assert(sizeof(__half2) == 4 && alignof(__nv_bfloat162) == 4, "");
    __global__ void k(const float* x, float* y) {
      float4 a = __ldg((const float4*)x);
      float2 b = __ldcs((const float2*)x + 2);
      __stcs((float4*)y, make_float4(a.w, a.z, b.y, __ldcg(x + 1)));
      memcpy(y + 4, &a, 8);
    }"""
    y = np.zeros(6, np.float32)
    run(source, 1, 1, np.arange(6, dtype=np.float32), y)
    assert y.tolist() == [3, 2, 5, 1, 0, 1]


@pytest.mark.parametrize(
    ("c_type", "name", "dtype"),
    [("__half", "half", torch.float16), ("__nv_bfloat16", "bfloat16", torch.bfloat16)],
)
def test_narrow_floats_convert_and_round_as_torch_does(run, c_type, name, dtype):
    source = f"""
    __global__ void k(const float* x, float* out) {{
      int i = blockIdx.x * 256 + threadIdx.x;
      {c_type} a = x[i], b = __float2{name}(x[i ^ 777]);
      {c_type}2 pair = __hmul2(__floats2{name}2_rn(x[i], 3), __halves2{name}2(b, b));
      out += 6 * i;
      out[0] = a; out[1] = a + b; out[2] = __low2float(pair); out[3] = __{name}22float2(pair).y;
      out[4] = __float2{name}_rd(x[i]); out[5] = __float2{name}_ru(x[i]);
    }}"""
    # Every value of the type, then the points halfway between them, then their neighbours.
    exact = torch.arange(2**16).to(torch.int16).view(dtype).float()
    halfway = exact / 2 + exact.roll(1) / 2
    x = torch.cat([exact, halfway, halfway.nextafter(exact), torch.randn(2**16) * 1e5])
    x[x.abs() < 1e-18] = 0  # keeps products clear of float32's subnormals, which are flushed
    out = torch.zeros(len(x), 6)
    run(source, len(x) // 256, 256, x.numpy(), out.numpy())

    a = x.to(dtype)
    b = a[torch.arange(len(x)) ^ 777]
    infinity = torch.full_like(a, math.inf)
    down = torch.where(a > x, a.nextafter(-infinity), a)
    up = torch.where(a < x, a.nextafter(infinity), a)
    expected = torch.stack([a, a + b, a * b, 3 * b, down, up], 1).float()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_math_functions(run):
    cases = {
        "sizeof(exp(1.f)) + sizeof(pow(2.f, 2.f)) + sizeof(max(1.f, 2.f)) + sizeof(abs(1.f))": 16,
        "sizeof(rsqrt(1.f)) + sizeof(fma(1.f, 1.f, 1.f)) + sizeof(max(1.f, 2.0))": 16,
        "tanh(at(0.3f))": math.tanh(0.3),
        "log1p(at(1e-9))": math.log1p(1e-9),
        "rsqrt(at(6.25))": 0.4,
        "erfinv(erf(at(0.2))) + erfinv(erf(at(-1.5)))": -1.3,
        "erfcinv(erfc(at(12.0)))": 12,
        "erfcx(at(11.0))": math.exp(121) * math.erfc(11),
        "normcdfinv(normcdf(at(-2.0)))": -2,
        "sinpi(at(3.0)) + cospi(at(2.5))": 0,
        "sinpif(at(1.25f)) + 2 * cospif(at(-3.25f))": -3 * math.sqrt(0.5),
        'max(at(nanf("")), 2.f) + fminf(3.f, at(nanf("")))': 5,
        "__expf(at(1.5f)) + __logf(at(9.f)) + __powf(at(2.f), 3.f)": math.e**1.5 + math.log(9) + 8,
        "__fdividef(at(3.f), 4.f)": 0.75,
        "__fdividef(at(1e38f), at(2e38f))": 0,
        "at(1e-30f) * at(1e-10f)": 0,
        "__saturatef(at(7.f)) + __saturatef(at(-7.f))": 1,
        "(__fadd_ru(at(1.f), 1e-10f) - __fadd_rd(at(1.f), 1e-10f)) * 8388608": 1,
        "(__dmul_ru(at(0.1), 0.1) > __dmul_rz(at(0.1), 0.1)) + (at(1.f) + at(1e-10f) == 1)": 2,
        "__sinf(at(2.f)) + __cosf(at(1.f)) + __tanf(at(1.f))": 3.00700746,
        "fabsf(__sinf(at(1e9f)) - sinf(at(1e9f))) > 0.01f": 1,
        "fabsf(__cosf(at(1e9f)) - cosf(at(1e9f))) > 0.01f": 1,
        "__half2float(hexp(__float2half(at(0.f)))) + __hisinf(__float2half(at(-1e6f)))": 0,
    }
    assert evaluate(run, list(cases)) == pytest.approx(cases, rel=1e-6, abs=0)


def test_fast_division_has_the_same_range_where_subnormals_are_kept(run):
    cases = {"__fdividef(at(1e38f), at(2e38f))": 0, "__fdividef(at(0x1p-140f), at(0x1p-141f))": 2}
    assert evaluate(run, list(cases), options=("--ftz=false",)) == pytest.approx(cases)


def test_integer_intrinsics(run):
    cases = {
        "__popc(at(0xf0f1u)) + 100 * __popcll(at(~0ull))": 6409,
        "__clz(at(0)) + 100 * __clzll(at(5ll)) + 10000 * __ffs(at(8))": 46132,
        "__brev(at(6u))": 0x60000000,
        "__umulhi(at(0xffffffffu), 0x80000000u)": 0x7FFFFFFF,
        "__mulhi(at(-5), 1 << 30)": -2,
        "__umul64hi(at(1ull << 63), 10)": 5,
        "__mul24(at(0x1ffffff), 3)": -3,
        "__byte_perm(at(0x33221100u), 0x77665544u, 0x7150)": 0x77115500,
        "__funnelshift_l(at(0x80000000u), 1u, 33)": 3,
        "__funnelshift_rc(at(2u), 9u, 40)": 9,
        "__dp4a(at(0x01ff0203), 0x02020202, 1)": 11,
        "min(at(-1), 1u) + max(at(-1ll), -2ll)": 0,
        "__float_as_int(at(-2.f))": -(2**30),
        "__double2hiint(at(1.0))": 0x3FF00000,
        "__float2int_rn(at(2.5f)) + 10 * __float2int_rd(at(-0.5f))": -8,
        "__float2int_rz(at(1e20f))": 2**31 - 1,
        "__float2uint_rn(at(-3.f))": 0,
        '__float2int_rn(at(nanf("")))': 0,
        '__float2ll_rn(at(nanf("")))': -(2**63),
        '__double2int_rn(at(nan("")))': -(2**31),
        '__double2uint_rd(at(nan("")))': 2**31,
        "__float_as_int(fmaxf(at(-0.f), at(0.f))) | __float_as_int(max(at(0.f), at(-0.f)))": 0,
        "__float_as_uint(fminf(at(-0.f), at(0.f))) & __float_as_uint(min(at(0.f), at(-0.f)))": 2
        ** 31,
        "__half_as_ushort(__hmax(__half(at(0.f)), __half(at(-0.f))))": 0,
        "__half_as_ushort(__hmin(__half(at(-0.f)), __half(at(0.f))))": 2**15,
    }
    assert evaluate(run, list(cases), "long long") == cases


def test_a_kernel_may_define_what_libc_would(run):
    source = """
    typedef unsigned uint32_t;
    typedef long long int64_t;
    #define INFINITY __int_as_float(0x7f800000)
    constexpr float M_PI = 3, FLT_MAX = 4;
    __device__ float index = 1, time = 2;
    __global__ void k(float* out) {
      assert(out == nullptr);
      int64_t half = uint32_t(SEVEN);
      out[0] = fminf(INFINITY, M_PI + FLT_MAX + index + time + half);
    #if defined(CK_EMULATOR) && !defined(__CUDA_ARCH__)
      asm volatile("trap;");
    #endif
      asm volatile("" ::: "memory");
    }"""
    out = np.zeros(1, np.float32)
    run(source, 1, 1, out, options=("-DSEVEN=7", "--define-macro=NDEBUG"))
    assert out.item() == 17
