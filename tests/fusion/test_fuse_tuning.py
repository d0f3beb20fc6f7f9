"""When convs are measured, what is remembered, and what measuring leaves alone."""

import copy
import json
import pickle

import pytest
import torch
from fuse_support import PLACE, check_fused, randn
from torch import nn

import bridge
import models
from benchmarks.networks import UNet
from bridge import winners
from bridge.fuser.convs import autotune, tuning

gpu = pytest.mark.gpu


def block():
    layers = nn.ConvTranspose2d(4, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.Tanh()
    return nn.Sequential(*layers).to(PLACE)


def call(module, batch=6):
    with torch.no_grad():
        return module(randn(batch, 4, 8, 8))


@pytest.fixture
def asked(monkeypatch, planning_only):
    """The conditions of each conv that was offered to the tuner."""
    offers = []
    monkeypatch.setattr(tuning, "choose", lambda region, conditions: offers.append(conditions))
    return offers


@pytest.fixture
def tunings(monkeypatch, tmp_path):
    """The outcome of each measuring. Every conv counts as large, and nothing is remembered yet."""
    outcomes, run = [], autotune.ConvTuner.run
    monkeypatch.setattr(winners, "winners_path", lambda: tmp_path / "tuning-v1.json")
    monkeypatch.setattr(tuning, "LARGE_BYTES", 0)
    monkeypatch.setattr(
        autotune.ConvTuner, "run", lambda self: outcomes.append(run(self)) or outcomes[-1]
    )
    return outcomes


def rewrite_configs(**changes):
    contents = json.loads(winners.winners_path().read_text())
    for winner in contents["winners"].values():
        winner["config"] |= changes
    winners.winners_path().write_text(json.dumps(contents))


def test_each_switch_turns_it_off(asked, monkeypatch):
    untuned, fused = models.fuse(block(), tune=False), models.fuse(block())
    for module in (untuned, copy.deepcopy(untuned), pickle.loads(pickle.dumps(untuned))):
        call(module)
    with torch.no_grad():
        models.explain(untuned, randn(6, 4, 8, 8))
    with monkeypatch.context() as patch:
        patch.setenv("CUPY_KERNELS_TUNE", "0")
        call(fused)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        call(fused)
    torch.use_deterministic_algorithms(True)
    try:
        call(fused)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not asked
    call(fused), call(fused)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        call(fused)
    assert [conditions.benchmark for conditions in asked] == [False, True]


def test_a_module_that_was_pickled_without_the_switch_is_tuned(asked):
    fused = models.fuse(block(), strict=True, tune=False)
    loaded = object.__new__(type(fused))
    loaded.__setstate__(fused.__getstate__() | {"_runner": (1, True)})
    call(loaded)
    assert len(asked) == 1


def test_small_convs_and_the_cpu_are_not_measured(monkeypatch, planning_only):
    monkeypatch.setattr(tuning, "ConvTuner", None)
    assert call(models.fuse(block())).shape == (6, 16, 15, 15)


@gpu
def test_a_size_class_is_measured_once_and_remembered_on_disk(tunings):
    module = block()
    for batch in (6, 5, 8):
        check_fused(module, randn(batch, 4, 8, 8))
    assert len(tunings) == 1 and tunings[0].is_complete
    call(models.fuse(module), batch=9)
    assert len(tunings) == 2

    rewrite_configs(form="pixels", fold=1, flat=False, finish="whole")
    with bridge.trace() as launches:
        check_fused(module, randn(7, 4, 8, 8))
    assert len(tunings) == 2 and any("pose_weight" in launch.name for launch in launches)
    with bridge.trace() as launches, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        call(models.fuse(module))
    assert not any("pose_weight" in launch.name for launch in launches)

    rewrite_configs(form="from a later release")
    call(models.fuse(module))
    assert len(tunings) == 3


@gpu
def test_each_conv_of_a_network_is_measured(tunings):
    check_fused(UNet((8, 16)).cuda(), randn(2, 3, 16, 16), strict=False)
    assert len(tunings) == 8 and all(outcome.is_complete for outcome in tunings)


@gpu
def test_measuring_changes_no_buffer_and_draws_no_random_number(tunings):
    module, x = block(), randn(6, 4, 8, 8)
    twin, state, given = copy.deepcopy(module), torch.cuda.get_rng_state(), x.clone()
    with torch.no_grad():
        models.fuse(module)(x), twin(x)
    assert len(tunings) == 1 and torch.cuda.get_rng_state().equal(state) and x.equal(given)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@gpu
def test_capture_measures_nothing_but_follows_what_is_remembered(tunings):
    module, x = block(), randn(6, 4, 8, 8)

    def captured(fused):
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), bridge.trace() as launches, torch.cuda.graph(graph):
            y = fused(x)
        x.normal_()
        graph.replay()
        bridge.check_tensors(y, copy.deepcopy(module).double()(x.double()))
        return any("pose_weight" in launch.name for launch in launches)

    call(models.fuse(module, tune=False))
    fused = models.fuse(module)
    assert not captured(fused) and not tunings
    call(fused)
    assert len(tunings) == 1
    rewrite_configs(form="windows", fold=2, finish="whole")
    call(models.fuse(module))  # cuDNN must have met the conv before a capture.
    assert captured(models.fuse(module)) and len(tunings) == 1


@gpu
@pytest.mark.parametrize("failing", [1, 2])
def test_a_way_that_runs_out_of_memory_is_left_out_and_nothing_is_remembered(
    failing, tunings, monkeypatch
):
    timed, time = [], autotune.ConvTuner._time

    def short_of_memory(self, steps):
        timed.append(steps)
        if len(timed) == failing:
            torch.empty(2**50, device="cuda")
        return time(self, steps)

    monkeypatch.setattr(autotune.ConvTuner, "_time", short_of_memory)
    module, x = block(), randn(6, 4, 8, 8)
    with torch.no_grad():
        bridge.check_tensors(models.fuse(module)(x), copy.deepcopy(module).double()(x.double()))
    assert len(tunings) == 1 and (tunings[0] is None) == (failing == 1)
    assert not winners.winners_path().exists()
