"""The emulator reports what a GPU would let pass, or would die of, and carries on."""

import platform

import numpy as np
import pytest

from cupy_kernels.emulator import EmulatorError, build
from cupy_kernels.runtime.kernel import Kernel
from cupy_kernels.runtime.source import Program, Source


def kernel_of(body, preamble=""):
    """Return ``k(float* x, int n)``, with ``preamble`` on line 1 of demo.cu and ``body`` from 3."""
    text = f"{preamble}\n__global__ void k(float* x, int n) {{\n{body}\n}}"
    return Kernel(Source("demo.cu", text), "k")


def failure(kernel, n=0, block=64, grid=1, shared_mem=0, x=None):
    x = np.zeros(64, np.float32) if x is None else x
    with pytest.raises(EmulatorError) as caught:
        kernel(grid, block, (x, n), shared_mem)
    return str(caught.value)


def assert_mentions(message, *phrases):
    for phrase in phrases:
        assert phrase in message


def test_an_overrun_is_stopped_before_it_writes_and_the_kernel_runs_again():
    kernel = kernel_of("x[blockIdx.x * 32 + int(threadIdx.x) + 1ll * n] = 1;")
    whole = np.zeros(66, np.float32)
    assert_mentions(
        failure(kernel, n=1, grid=2, block=32, x=whole[1:-1]),
        "out-of-bounds write of 4 bytes",
        "byte 256 of parameter 'x', which has 256 bytes",
        "thread (31, 0, 0) of block (1, 0, 0)",
        "at demo.cu:3",
    )
    assert "byte -4 of parameter 'x'" in failure(kernel, n=-1, x=whole[1:-1])
    assert whole[0] == whole[-1] == 0
    kernel(2, 32, (whole[1:-1], 0))
    assert whole.sum() == 64


def test_a_fault_in_a_function_names_the_callers():
    kernel = kernel_of(
        "x[0] = get(x, n);", "__device__ float get(float* x, int i) { return x[i]; }"
    )
    assert "at demo.cu:1\n    called from demo.cu:3" in failure(kernel, n=64)


@pytest.mark.parametrize(
    ("n", "phrases"),
    [
        (0, ["read of 4 bytes", "byte 256 of __shared__ 'first', which has 256 bytes"]),
        (1, ["write of 4 bytes", "byte -4 of __shared__ 'second'"]),
        (2, ["byte 8 of dynamic shared memory (shared_mem), which has 8 bytes"]),
        (3, ["write of 16 bytes", "byte 240 of parameter 'x', which has 248 bytes"]),
        (4, ["atomic update of 4 bytes", "byte 248 of parameter 'x'"]),
        (5, ["read of 250 bytes"]),
        (6, ["null pointer"]),
        (7, ["write of 4 bytes"]),
        (8, ["index -1 into an array of type 'float [3]'"]),
        (9, ["index 9 into an array of type 'float [9]'"]),
    ],
)
def test_every_kind_of_access_is_bounded(n, phrases):
    kernel = kernel_of(
        """__shared__ float first[64], second[64]; extern __shared__ float dynamic[];
        if (n == 0) x[0] = *(first + n + 64);
        if (n == 1) *(second - n) = 1;
        if (n == 2) dynamic[n] = 1;
        if (n == 3) ((float4*)x)[15] = make_float4(1, 2, 3, 4);
        if (n == 4) atomicAdd(x + 62, 1.f);
        if (n == 5) memcpy(second, x, 250);
        if (n == 6) *(float*)(size_t)(n - 6) = 1;
        if (n == 7) x[1ll << 40] = 1;
        if (n == 8) { float local[3] = {}; x[0] = local[7 - n]; }
        if (n == 9) { __shared__ float rows[2][9]; rows[0][n] = 1; }"""
    )
    message = failure(kernel, n, block=1, shared_mem=8, x=np.zeros(62, np.float32))
    assert_mentions(message, "out-of-bounds", f"demo.cu:{n + 4}", *phrases)


@pytest.mark.parametrize(("n", "alignment"), list(enumerate([16, 16, 16, 16, 8, 4, 8])))
def test_misaligned_accesses(n, alignment):
    kernel = kernel_of(
        """if (n == 0) { Pack pack = *(Pack*)(x + 2); x[0] = pack.item[0]; }
        if (n == 1) *(Pack*)(x + 2) = Pack{};
        if (n == 2) *(float4*)(x + 1) = make_float4(1, 2, 3, 4);
        if (n == 3) x[0] = __ldg((const float4*)(x + 2)).x;
        if (n == 4) x[0] = ((float2*)(x + 1))->y;
        if (n == 5) x[0] = *(float*)((char*)x + 2);
        if (n == 6) atomicAdd((double*)(x + 1), 1.0);
        if (n == 7) *(Loose*)(x + 2) = Loose{1, 1};
        if (n == 7) *(Pair*)(x + 1) = *(Pair*)(x + 3);
        if (n == 7) { short local[3] = {1, 2, 3}; x[0] = *(int*)local + *(int*)(local + 1); }""",
        "struct alignas(16) Pack { float item[4]; }; struct Loose { double a, b; };"
        "struct Pair { float a, b; };",
    )
    assert_mentions(failure(kernel, n), f"needs {alignment}-byte alignment", f"demo.cu:{n + 3}")
    kernel(1, 1, (np.zeros(8, np.float32), 7))


def test_shared_memory_is_poisoned_for_each_block():
    kernel = kernel_of(
        """__shared__ float fixed[2], alone; extern __shared__ float dynamic[];
        x += 3 * blockIdx.x; x[0] = fixed[n]; x[1] = alone; x[2] = dynamic[n];
        fixed[n] = alone = dynamic[n] = 1;"""
    )
    x = np.zeros(6, np.float32)
    kernel(2, 1, (x, 1), 8)
    assert np.isnan(x).all()


def test_missing_barriers_are_named():
    kernel = kernel_of(
        """__shared__ float tile[64]; int t = threadIdx.x;
        tile[t] = t;
        if (n != 0) __syncthreads();
        float other = tile[63 - t];
        if (n != 1) __syncthreads();
        tile[t] = other;
        if (n != 2) __syncwarp();
        x[t] = tile[t ^ 1];"""
    )
    assert_mentions(failure(kernel, 0), "__syncthreads() is missing", "'tile'", "cu:4", "cu:6")
    assert_mentions(failure(kernel, 1), "__syncthreads() is missing", "cu:6", "cu:8")
    assert_mentions(failure(kernel, 2), "__syncwarp() is missing", "cu:8", "cu:10")
    x = np.zeros(64, np.float32)
    kernel(1, 64, (x, 3))
    np.testing.assert_array_equal(x, 63 - (np.arange(64) ^ 1))


def test_a_scalar_broadcast_without_a_barrier_gives_nan():
    kernel = kernel_of("__shared__ float one; if (threadIdx.x == 0) one = 1; x[threadIdx.x] = one;")
    x = np.zeros(64, np.float32)
    kernel(1, 64, (x, 0))
    assert np.isnan(x[32:]).all()


def test_a_shuffle_from_a_lane_that_has_exited_gives_nan():
    kernel = kernel_of("if (threadIdx.x < n) x[threadIdx.x] = __shfl_down_sync(~0u, 1.f, 1);")
    x = np.zeros(3, np.float32)
    kernel(1, 32, (x, 3))
    np.testing.assert_array_equal(x, [1, 1, np.nan])


@pytest.mark.parametrize(
    ("n", "phrases"),
    list(
        enumerate(
            [
                [
                    "deadlock",
                    "__shfl_xor_sync with mask 0xffffffff",
                    "(5, 0, 0) waits in __syncthr",
                ],
                ["deadlock", "thread (40, 0, 0) waits in __syncthreads", "demo.cu:15"],
                ["deadlock", "mask 0x00000003", "mask 0x00000007"],
                ["lane 1 calls __ballot_sync with mask 0x00000001"],
                ["power of two up to 32, not 12"],
                ["assertion failed: t != 9", "thread (9, 0, 0)"],
                ["__trap()"],
                ["does not support inline PTX", "mov.u32"],
                ["endless recursion"],
                ["without returning its value"],
                ["integer division by zero"],
                ["atomic update of a local variable"],
            ]
        )
    ),
)
def test_illegal_steps(n, phrases):
    kernel = kernel_of(
        """int t = threadIdx.x; if (n == 0 && t < 5) x[t] = __shfl_xor_sync(~0u, 1.f, 1);
        if (n == 1 && t < 40) __syncthreads();
        if (n == 2 && t < 2) __syncwarp(t == 0 ? 3 : 7);
        if (n == 3 && t < 2) x[t] = __ballot_sync(1, 1);
        if (n == 4) x[t] = __shfl_sync(~0u, t, 0, 3 * n);
        if (n == 5) assert(t != 9);
        if (n == 6) __trap();
        if (n == 7) asm volatile("mov.u32 %0, %%laneid;" : "=r"(t));
        if (n == 8) x[t] = deep(t);
        if (n == 9) x[t] = partial(t);
        if (n == 10) x[t] = (t + 7) / t;
        if (n == 11) atomicAdd(t < 0 ? (int*)x : &t, 1);
        __syncthreads();""",
        "__device__ int deep(int i) { return i < 0 ? 0 : 2 * deep(i + 1); } "
        "__device__ int partial(int i) { if (i) return 1; }",
    )
    if n == 10 and platform.machine() != "x86_64":
        pytest.skip("only x86 traps on a division by zero")
    line = "demo.cu:1" if n == 8 else f"demo.cu:{n + 3}"
    assert_mentions(failure(kernel, n), line, *phrases)


@pytest.mark.parametrize(
    ("text", "feature"),
    [
        ("#include <mma.h>\n__global__ void k() {}", "tensor cores"),
        ("#include <cooperative_groups/memcpy_async.h>\n__global__ void k() {}", "asynchronous"),
        ("__global__ void __cluster_dims__(2, 1, 1) k() {}", "thread block clusters"),
        ("__global__ void k() { __cluster_barrier_wait(); }", "thread block clusters"),
        ("__global__ void k(cudaTextureObject_t image) {}", "textures"),
        ("__global__ void k() { free(malloc(4)); }", "device-side allocation"),
    ],
)
def test_unsupported_features_are_named(text, feature):
    with pytest.raises(EmulatorError, match=f"k: the emulator does not support {feature}"):
        build(Program(text, "k", (), ()))


def test_an_unknown_function_is_reported_with_its_line():
    text = '#line 7 "demo.cu"\n__global__ void k() { __unheard_of(); }'
    with pytest.raises(EmulatorError, match=r"demo.cu:7:.*__unheard_of"):
        build(Program(text, "k", (), ()))


@pytest.mark.parametrize(
    ("grid", "block", "shared_mem", "cause"),
    [
        ((1, 65536, 1), (1, 1, 1), 0, "grid"),
        ((1, 1, 1), (0, 1, 1), 0, "block"),
        ((1, 1, 1), (64, 32, 1), 0, "more than 1024 threads"),
        ((1, 1, 1), (1, 1, 1), 2**20, "dynamic shared memory"),
    ],
)
def test_impossible_launches_are_refused(grid, block, shared_mem, cause):
    kernel = build(Program("#if 0\n#include <mma.h>\n#endif\n__global__ void k() {}", "k", (), ()))
    with pytest.raises(EmulatorError, match=cause):
        kernel.launch(grid, block, 0, shared_mem, [])
