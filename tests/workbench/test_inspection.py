"""Looking inside a kernel, and debug mode."""

import pytest
import torch
from support import run_python

import bridge
from cupy_kernels.runtime import inspection
from cupy_kernels.runtime.kernel import Kernel

SOURCE = """
__global__ void __launch_bounds__(128) tile(const float* x, float* y) {
  __shared__ float staged[4096];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = staged[threadIdx.x ^ 1];
}
__global__ void __launch_bounds__(1024, 2) tile_hungry(double* x, int rounds) {
  double held[40];
  for (int i = 0; i < 40; ++i) held[i] = x[i];
  for (int round = 0; round < rounds; ++round)
    for (int i = 0; i < 40; ++i) held[i] *= held[(i + 7) % 40];
  for (int i = 0; i < 40; ++i) x[i] = held[i];
}
"""


@pytest.fixture(scope="module")
def tile():
    return bridge.kernel(SOURCE, "tile")


def test_each_kernel_of_a_source_has_its_own_report(tile):
    used, hungry = tile.resources, bridge.kernel(SOURCE, "tile_hungry")
    assert (used.shared, used.spill_stores, used.launch_bound) == (16384, 0, 128)
    assert 0 < used.registers <= 32
    assert hungry.resources.spill_stores > 0 == hungry.resources.shared
    assert f"{hungry.resources.spill_stores} B spilled" in repr(hungry)
    assert repr(tile) == (
        f"<kernel tile(const float* x, float* y)\n  sm_{used.arch}: {used.registers} registers, "
        f"no spills, 16384 B shared memory, {tile.occupancy(128):.0%} occupancy at 128 threads>"
    )


def test_a_second_compilation_reports_the_same(tile):
    first = tile.resources
    inspection._compile.cache_clear()
    assert tile.resources == first


@pytest.mark.parametrize(
    ("registers", "block", "shared", "blocks"),
    [(32, 256, 0, 8), (33, 256, 0, 6), (255, 256, 0, 1), (16, 32, 0, 32), (16, 128, 16384, 13)],
)
def test_resident_blocks(registers, block, shared, blocks):
    used = inspection.Resources(90, registers, 0, 0, 0, 0, None)
    assert inspection.resident_blocks(used, block, shared) == blocks


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "shared"), [(32, 0), (128, 0), (100, 30000), (128, 100000)])
def test_the_formula_agrees_with_the_driver(tile, block, shared):
    if tile.resources.arch != 90:
        pytest.skip("the formula is for sm_90")
    assert tile.resources.registers == tile.raw(0).num_regs
    warps = inspection.resident_blocks(tile.resources, block, shared) * -(-block // 32)
    assert tile.occupancy(block, shared) == warps / 64


def test_a_block_that_cannot_launch_has_no_occupancy(tile):
    assert tile.occupancy(256) == tile.occupancy(128, 1 << 20) == 0


def test_ptx_shows_as_plain_text(tile):
    assert "ld.shared" in tile.ptx
    assert repr(tile.ptx) == str(tile.ptx)


def test_sass_is_the_kernels_own(tile):
    if not inspection.find_disassembler():
        pytest.skip("needs nvdisasm")
    assert "LDS" in tile.sass
    assert "DMUL" not in tile.sass


def test_sass_says_what_to_install(tile, monkeypatch):
    monkeypatch.setattr(inspection, "find_disassembler", lambda: None)
    with pytest.raises(RuntimeError, match="pip install nvidia-cuda-nvdisasm"):
        _ = tile.sass


def test_repr_does_not_raise():
    assert "does not compile" in repr(Kernel("__global__ void f() { oops; }", "f"))


def test_debug_mode_lets_good_launches_through(tile, device):
    x, y = torch.randn(2, 128, device=device)
    with bridge.debug():
        tile(1, 128, (x, y))
    assert torch.equal(y, x.view(64, 2).flip(1).flatten())
    assert not bridge.modes.observers


@pytest.mark.gpu
def test_debug_mode_allows_capture_and_names_the_kernel_that_faults():
    printed = run_python(
        """
        import torch, bridge
        poke = bridge.kernel("__global__ void poke(float* x, long long i) { x[i] = 1; }", "poke")
        x = torch.zeros(4, device="cuda")
        with bridge.debug():
            poke(1, 1, (x, 0))
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                poke(1, 1, (x, 1))
            try:
                poke(2, 1, (x, 1 << 44))
            except RuntimeError as error:
                print(error, flush=True)
        __import__("os")._exit(0)
        """
    )
    assert "kernel poke(float* x, long long i)" in printed
    assert "faulted on cuda:0 with grid (2, 1, 1)" in printed
