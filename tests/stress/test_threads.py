"""Python threads that share a module, each on its own stream, from the very first call."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import bridge
from cupy_kernels.runtime import kernel as kernels
from tests.stress.families import FAMILIES, step

THREADS, ROUNDS = 4, 6
DELAY_CYCLES = 2_000_000


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_threads_on_their_own_streams(name, device):
    family = FAMILIES[name]
    module = family.module(device)
    # Pairs of threads have one batch size, and so share plans and replays.
    work = [[family.inputs(7 + n // 2, device) for _ in range(ROUNDS)] for n in range(THREADS)]
    for kernel in kernels.live_kernels():
        kernel._build = None  # As in a new process, whichever tests ran before.
    torch.cuda.synchronize()
    together = threading.Barrier(THREADS)

    def run(batches):
        together.wait()
        found = []
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for batch in batches:
                # A kernel on any other stream would read the NaNs.
                inputs = [torch.full_like(tensor, torch.nan) for tensor in batch]
                torch.cuda._sleep(DELAY_CYCLES)
                for late, tensor in zip(inputs, batch, strict=True):
                    late.copy_(tensor.detach()).requires_grad_()
                found.append([tensor.clone() for tensor in step(module, inputs)])
        stream.synchronize()
        return found

    with ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(run, work))
    expected = [[step(module, batch) for batch in batches] for batches in work]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_threads_that_build_at_once_get_one_build():
    kernel = bridge.kernel("__global__ void nothing() {}", "nothing")
    kernel._build = None
    together, build = threading.Barrier(2), kernels.Build

    def slow_build(program):
        together.wait()
        return build(program)

    with mock.patch.object(kernels, "Build", slow_build), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: kernel.build, range(2))
    assert first is second is kernel.build
