"""Memory and work grow no faster than the batch, and a new batch size compiles nothing."""

import gc
import math
from unittest import mock

import pytest
import torch

from cupy_kernels.runtime.build import Build
from tests.dry_run import dry_run
from tests.stress.families import FAMILIES, step
from tests.support import held_gpu_bytes


def rows_for(family, elements):
    return max(elements // max(map(math.prod, family.shapes)), 2)


def planned_step(family, module, rows):
    with dry_run() as planned:
        step(module, family.inputs(rows, "cpu"))
    return planned


def threads(planned):
    return sum(math.prod((*launch.grid, *launch.block)) for launch in planned)


@pytest.mark.parametrize("name", FAMILIES)
def test_ten_times_the_batch_plans_the_same_kernels(name):
    family = FAMILIES[name]
    module, rows = family.module("cpu"), rows_for(family, 2**16)
    usual, large = (planned_step(family, module, n) for n in (rows, 10 * rows))
    assert usual and [launch.kernel for launch in large] == [launch.kernel for launch in usual]
    assert threads(large) <= 10 * threads(usual)


def peak_bytes(module, inputs):
    gc.collect()
    before = held_gpu_bytes()
    torch.cuda.reset_peak_memory_stats()
    step(module, inputs)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_other_batch_sizes_compile_nothing_and_take_memory_in_proportion(name, device):
    family = FAMILIES[name]
    module, rows = family.module(device), rows_for(family, 2**22)
    step(module, family.inputs(rows, device))
    with mock.patch.object(Build, "_load", side_effect=AssertionError("a kernel was compiled")):
        for other in (2, 3, 17, rows - 1, 2 * rows + 1):
            step(module, family.inputs(other, device))
        usual, large = (peak_bytes(module, family.inputs(n, device)) for n in (rows, 10 * rows))
    assert usual < large <= 10.1 * usual
