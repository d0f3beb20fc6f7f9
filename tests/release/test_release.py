"""What users wrote and stored with release 0.1.0 still works.

The files in `0.1.0/` were saved by that release (commit 7e49bcf, torch 2.11), each beside an input
and the output that it gave. They must never be made again by later code.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from cases import CASES, EXPORTED, IMAGES, block, public_surface, tune_twice

import bridge
import models
from bridge import winners
from bridge.fuser.convs import tuning
from cupy_kernels.runtime.device import EMULATED
from tests.support import unless_held

STORED = Path(__file__).with_name("0.1.0")


def load(name, device):
    return torch.load(STORED / name, map_location=device, weights_only=False)


def needs_its_library(name):
    if name in ("zuko", "nflows"):
        pytest.importorskip(name)


@pytest.mark.parametrize("name", CASES)
def test_pickles_open_with_the_same_results(name, device):
    needs_its_library(name)
    module, stored = load(f"{name}.pickle.pt", device), load(f"{name}.pt", device)
    with bridge.trace() as launches:
        torch.testing.assert_close(CASES[name][2](module, stored["input"]), stored["output"])
    assert launches or name == "Permutation"


@pytest.mark.parametrize("name", [name for name in CASES if name != "SplineTransform"])
def test_state_dicts_load_with_the_same_results(name, device):
    needs_its_library(name)
    (make, _, call), stored = CASES[name], load(f"{name}.pt", device)
    module = make().to(device)
    module.load_state_dict(stored["state"])
    assert list(module.state_dict()) == list(stored["state"])
    torch.testing.assert_close(call(module, stored["input"]), stored["output"])


def test_a_pickled_fused_module_is_still_strict():
    fused = load("fused.pickle.pt", "cpu")
    fused.add_module("last", torch.nn.RReLU())
    with pytest.raises(models.FusionError, match="rrelu"):
        fused(torch.randn(IMAGES))


def test_a_pickled_kernel_launches(device):
    x = torch.randn(16, device=device)
    load("kernel.pickle.pt", device)(1, 8, (x, y := torch.empty_like(x), 16))
    assert y.equal(2 * x)


@pytest.mark.parametrize("name", EXPORTED)
def test_exported_programs_run_and_train(name):
    program, stored = torch.export.load(STORED / f"{name}.pt2").module(), load(f"{name}.pt", "cpu")
    today = EXPORTED[name][0]()
    today.load_state_dict(program.state_dict())
    x, gradients = stored["input"].requires_grad_(), []
    for side in (program, today):
        with bridge.trace() as launches:
            output = side(x)
        assert launches or side is today
        torch.testing.assert_close(output, stored["output"])
        torch.testing.assert_close(dict(side.state_dict()), stored["state"])
        first = output if torch.is_tensor(output) else output[0]
        gradients += torch.autograd.grad(first.sin().sum(), x)
    torch.testing.assert_close(*gradients)


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    shutil.copy(STORED / "tuning-v1.json", tmp_path)
    monkeypatch.setattr(winners, "cache_dir", lambda: tmp_path)


@unless_held("the stored entry is for the emulator's own card")
def test_a_tuned_kernel_is_remembered(tuning_file):
    with bridge.emulate():
        best = tune_twice()
    assert (best.remembered, best.config, best.microseconds) == (True, {"ITEMS": 2}, 4.0)


def test_a_measured_conv_is_remembered(tuning_file, monkeypatch):
    """The file's entry is for the emulator's card, with these versions and without TF32."""
    fused = models.fuse(block().eval())
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(tuning, "get_device", lambda index: EMULATED)

    def choose(conv, conditions):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "__version__", "2.11.0")
            key = tuning._key(conv, conditions._replace(precision="none"))
        return tuning._restore(winners.recall(key))

    monkeypatch.setattr(tuning, "choose", choose)
    with torch.no_grad():
        assert "in the contiguous layout" in models.explain(fused, torch.randn(IMAGES))


def test_released_names_and_signatures_stay():
    """A later release may add parameters that have defaults, after the released ones."""
    today = public_surface()
    for name, released in json.loads((STORED / "names.json").read_text()).items():
        kept = [parameter for parameter in today[name] if parameter in released]
        added = [parameter for parameter in today[name] if parameter not in released]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert kept == released, name
        assert today[name][: len(positional)] == positional, name
        assert all("=" in parameter or "VAR_" in parameter for parameter in added), name
