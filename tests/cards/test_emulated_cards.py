"""``bridge.emulate(card=...)`` holds plans and launches to that card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bridge
import models
from bridge.ops.sylvester_formula import sylvester_formula
from cupy_kernels.emulator import EmulatorError
from cupy_kernels.runtime.nvrtc import CompileError
from models import functional
from tests.dry_run import dry_run
from tests.support import run_python

KIB = 1024

SOURCE = """
__global__ void both(int* out, int last) {
  __shared__ int fixed[STATIC / 4];
  extern __shared__ int dynamic[];
  fixed[last] = dynamic[last] = __CUDA_ARCH__;
  __syncthreads();
  *out = fixed[last] + dynamic[last];
}
"""


def arch_seen(static, dynamic):
    out = torch.zeros(1, dtype=torch.int32)
    bridge.kernel(SOURCE, "both", {"STATIC": static})(1, 1, (out, 0), shared_mem=dynamic)
    return out.item() // 2


@pytest.mark.parametrize(("card", "arch", "kib"), [("T4", 750, 64), ("RTX4090", 890, 99)])
def test_static_and_dynamic_shared_memory_count_together(card, arch, kib):
    with bridge.emulate(card=card):
        assert arch_seen(48 * KIB, (kib - 48) * KIB) == arch
        with pytest.raises(EmulatorError, match=f"49152 static bytes the emulator as {card}"):
            arch_seen(48 * KIB, (kib - 48) * KIB + 4)
        with pytest.raises(ValueError, match=f"allows 0 to {kib * KIB}"):
            arch_seen(48 * KIB, kib * KIB + 4)


def test_no_card_has_more_than_48_kib_of_static_shared_memory():
    refusals = EmulatorError, CompileError  # NVRTC's comes first where a card is named.
    with bridge.emulate(), pytest.raises(refusals, match=r"49156 bytes|too much shared"):
        arch_seen(48 * KIB + 4, 4)


def test_an_intrinsic_that_the_card_lacks_is_refused():
    source = "__global__ void total(int* x) { *x = __reduce_add_sync(~0u, 1); }"
    total, out = bridge.kernel(source, "total"), torch.zeros(1, dtype=torch.int32)
    with bridge.emulate(card="A100"):
        total(1, 32, (out,))
    with bridge.emulate(card="T4"), pytest.raises(CompileError, match="__reduce_add_sync"):
        total(1, 32, (out,))
    assert out == 32


def test_reports_are_for_the_card():
    kernel = bridge.kernel(SOURCE, "both", {"STATIC": 20 * KIB})
    with bridge.emulate(card="T4"):
        assert (kernel.resources.arch, kernel.occupancy(128)) == (75, 3 * 128 / 1024)


def test_a_card_holds_in_its_thread_and_block_and_must_exist():
    state = bridge.modes.state
    with bridge.emulate(card="T4"), bridge.emulate(), ThreadPoolExecutor(1) as other:
        assert state.card == "T4" and other.submit(lambda: state.card).result() is None
    with pytest.raises(ValueError, match=r"'V100'.*T4, RTX4090, A100"), bridge.emulate("V100"):
        pass
    assert state.card is None and not state.emulating


def sylvester_inputs(dim, dtype=torch.float32):
    shapes = (5, dim), (1, dim, dim), (1, dim, dim), (1, dim)
    return [(torch.randn(shape, dtype=dtype) / dim**0.5).requires_grad_() for shape in shapes]


def test_a_sylvester_flow_on_a_t4_has_its_gradients():
    def formula(*inputs):
        return sylvester_formula(*inputs, None, False)

    with bridge.emulate(card="T4"):
        bridge.check(functional.sylvester_flow, formula, *sylvester_inputs(64), grad=True)


def normed_conv():
    return nn.Sequential(nn.Conv2d(2, 64, 1), nn.InstanceNorm2d(64), nn.Tanh())


def test_a_norm_that_transposes_takes_a_narrower_tile():
    module, x = normed_conv(), torch.randn(2, 2, 32, 32)
    with bridge.emulate(card="T4"), torch.no_grad():
        torch.testing.assert_close(models.fuse(module)(x), module(x))


CALLS = {
    "chain": lambda: (models.fuse(normed_conv()), torch.randn(2, 2, 32, 32)),
    "planar": lambda: (models.PlanarFlow(640, 32), torch.randn(3, 640)),
    "sylvester": lambda: (models.SylvesterFlow(64, 1), torch.randn(3, 64)),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_card_gets_its_own_plans_and_backward_gets_forwards_card(name):
    module, x = CALLS[name]()
    most = {}
    for card in ("H100", "T4", "H100"):
        with dry_run() as planned, ThreadPoolExecutor(1) as other:
            with bridge.emulate(card=card):
                y = module(x)[0]
            count = len(planned)
            other.submit(y.sum().backward).result()
        assert len(planned) > count
        shared = max(launch.shared_mem for launch in planned)
        assert most.setdefault(card, shared) == shared
    assert most["T4"] <= 64 * KIB < most["H100"]


def test_a_replay_serves_only_its_card():
    inputs = [tensor.detach() for tensor in sylvester_inputs(64)]
    results = []
    for card in ("H100", "H100", "H100", "T4"):  # H100's launches would be refused on a T4.
        with bridge.emulate(card=card):
            results.append(functional.sylvester_flow(*inputs))
    torch.testing.assert_close(results[-1], results[0])


def test_the_environment_holds_a_whole_process_to_a_card():
    code = "from cupy_kernels.runtime.device import get_device; print(*get_device({})[2:5])"
    index = 0 if torch.cuda.is_available() else -1
    assert run_python(code.format(index), CUPY_KERNELS_CARD="T4") == "75 40 65536\n"
