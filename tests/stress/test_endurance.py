"""Memory stays flat over 100,000 calls."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from cupy_kernels.runtime.installation import load_cupy
from cupy_kernels.runtime.kernel import live_kernels
from tests.stress.families import FAMILIES, results_of, step
from tests.support import held_gpu_bytes

CALLS = 100_000
TRAINS_EVERY = 20


def call_many_times(module, batches, calls):
    for round_ in range(calls // TRAINS_EVERY):
        inputs = batches[round_ % len(batches)]
        step(module, inputs)
        with torch.no_grad():
            for _ in range(TRAINS_EVERY - 1):
                results_of(module, inputs)


def usage():
    """What must not grow at all; Python's objects; and the bytes of the whole process."""
    gc.collect()
    torch.cuda.synchronize()
    exact = {
        "torch's tensors": held_gpu_bytes(),
        "torch's pool": torch.cuda.memory_reserved(),
        "CuPy's pool": load_cupy().get_default_memory_pool().total_bytes(),
        "kernels": len(live_kernels()),
    }
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return exact, sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["planar", "spline", "affine coupling", "layer norm", "pool"])
def test_memory_is_flat(name, device):
    family = FAMILIES[name]
    module, batches = family.module(device), [family.inputs(rows, device) for rows in (5, 8, 33)]
    first = [tensor.cpu() for tensor in step(module, batches[0])]
    call_many_times(module, batches, CALLS // 20)
    exact, objects, resident = usage()
    call_many_times(module, batches, CALLS)
    exact_after, objects_after, resident_after = usage()

    assert exact_after == exact
    # One object kept by each training step, or malloc's least block by each call, would show.
    assert objects_after - objects < CALLS / TRAINS_EVERY / 5
    assert resident_after - resident < 16 * CALLS
    last = [tensor.cpu() for tensor in step(module, batches[0])]
    torch.testing.assert_close(last, first, rtol=0, atol=0)
