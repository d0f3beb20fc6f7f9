"""The benchmark's 47 blocks, at small sizes."""

import pytest
import torch
from fuse_support import PLACE, check_fused, randn, steps

import bridge
import models
from benchmarks import blocks
from benchmarks.blocks_measure import check, randomize
from benchmarks.blocks_table import TASKS

# One or two of each pattern. On a GPU, the test of all blocks runs their kernels.
EMULATED = (2, 3, 6, 8, 11, 13, 20, 36, 38, 42, 43, 65, 79)


def small(number, device):
    """The block, in eval mode if it has dropout, and an input with odd sizes."""
    _, channels, *space = TASKS[number].shape
    sizes = [7, 6, 9][-len(space) :]
    if number == 3:  # Its layer norm runs over the width.
        sizes = [1, 2, space[-1]]
    module = randomize(TASKS[number].make()).to(device).train(number != 83)
    return module, randn(2, channels, *sizes, device=device)


@pytest.mark.parametrize("number", TASKS)
def test_block_is_strict_and_right(number):
    module, x = small(number, PLACE)
    check_fused(module, x)
    check(module, [x], grad=True)
    chains, in_torch = steps(module, x)
    assert len(chains) == 2, "one chain before the conv and one after it"
    assert sum("a conv" in line for line in in_torch) == 1


@pytest.mark.parametrize("number", EMULATED)
def test_block_runs_in_kernels(number, device):
    module, x = small(number, device)
    with bridge.trace() as launches:
        bridge.check(models.fuse(module, strict=True), module, x, repeatable=False)
    assert len(launches) >= 2


def test_other_inputs_do_not_excuse_a_fault(monkeypatch):
    x = torch.randn(2, 8)

    def faulty(given):
        return given.tanh() * (torch.nan if given.equal(x) else 1.0)

    monkeypatch.setattr(models, "fuse", lambda module: faulty)
    with pytest.raises(AssertionError, match="NaN"):
        check(torch.nn.Tanh(), [x], grad=False)


def test_a_folder_of_kernelbench_files_is_a_workload(tmp_path, monkeypatch):
    (tmp_path / "7_Conv2d_Tanh.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Conv2d):\n"
        "    def forward(self, x): return super().forward(x).tanh()\n"
        "def get_inputs(): return [torch.rand(4, 3, 8, 8)]\n"
        "def get_init_inputs(): return [3, 5, 3]\n"
    )
    monkeypatch.setenv("BENCH_KERNELBENCH", str(tmp_path))
    ((name, workload),) = blocks.workloads().items()
    with torch.device(PLACE):
        module, inputs = workload()
    check(module, inputs, grad=False)
    assert name == "7_Conv2d_Tanh" and module(*inputs).shape == (4, 5, 6, 6)
