"""When convs are measured, what is remembered, and what measuring leaves alone."""

import copy
import itertools
import json
import logging
import pickle
from types import SimpleNamespace

import pytest
import torch
from conv_support import names
from fuse_support import PLACE, channels_last, check_fused, net, randn, steps
from torch import nn

import bridge
import models
from benchmarks.networks import UNet, resnet
from bridge import internals, winners
from bridge.fuser.convs import autotune, conditions, race, tuning
from bridge.fuser.convs.autotune import Outcome
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.conv import Conv, EagerConv, MatmulConv
from bridge.fuser.convs.fused import FusedConv
from bridge.fuser.convs.posed import Cells, MergedConv, PosedConv
from bridge.fuser.convs.upsampled import Upsampled
from bridge.fuser.convs.variants import EAGER, Variant
from bridge.fuser.convs.weight_gradients import PosedGradient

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
    monkeypatch.setattr(tuning, "choose", lambda region, offer: offers.append(offer))
    return offers


@pytest.fixture
def clock(monkeypatch, device, planning_only):
    """An entrant takes `clock.cost(steps)` microseconds, and timing it takes a second."""
    clock = SimpleNamespace(cost=lambda steps: 100.0 + len(steps), seconds=0.0)

    def time(self, steps):
        clock.seconds += 1
        return float(clock.cost(steps))

    monkeypatch.setattr(race.Race, "_time", time)
    monkeypatch.setattr(tuning, "has_a_clock", lambda device: True)
    monkeypatch.setattr(conditions, "_clock", lambda: clock.seconds)
    return clock


@pytest.fixture
def tunings(monkeypatch, tmp_path, request):
    """The outcome of each measuring. Every conv counts as large, and nothing is remembered yet."""
    outcomes, run = [], autotune.ConvTuner.run
    if PLACE == "cpu":
        request.getfixturevalue("clock")
    monkeypatch.setattr(winners, "winners_path", lambda: tmp_path / "tuning-v1.json")
    monkeypatch.setattr(tuning, "LARGE_BYTES", 0)
    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 1000.0)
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
    assert [offer.benchmark for offer in asked] == [False, True]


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
    module, x = UNet((8, 16)).cuda(), randn(2, 3, 16, 16)
    with torch.no_grad():
        models.fuse(module)(x)
    # Of its eight convs, the two from 8 to 8 channels are equal, and so are their chains.
    assert len(tunings) == 7 and all(outcome.is_complete for outcome in tunings)
    check_fused(module, x, strict=False)


@gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("trains", [False, True])
def test_no_entrant_gives_other_values(trains, dtype, tunings, caplog):
    stem = nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU()
    grouped = nn.Conv2d(64, 64, 3, 2, 1, groups=8), nn.BatchNorm2d(64), nn.ReLU()
    module = nn.Sequential(*stem, nn.Conv2d(32, 64, 1), nn.ReLU(), *grouped)
    module, x = module.to("cuda", dtype), channels_last(randn(8, 3, 32, 32, dtype=dtype))
    with torch.set_grad_enabled(trains), caplog.at_level(logging.DEBUG, "cupy_kernels"):
        models.fuse(module.train(trains))(x)
    assert tunings and all(outcome.is_complete for outcome in tunings)
    assert "other values" not in caplog.text and "cannot run" not in caplog.text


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


@pytest.mark.parametrize("failing", [1, 2])
def test_a_way_that_runs_out_of_memory_is_left_out_and_nothing_is_remembered(
    failing, tunings, monkeypatch
):
    timed, time = [], race.Race._time

    def short_of_memory(self, steps):
        timed.append(steps)
        if len(timed) == failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return time(self, steps)

    monkeypatch.setattr(race.Race, "_time", short_of_memory)
    module, x = block(), randn(6, 4, 8, 8)
    with torch.no_grad():
        bridge.check_tensors(models.fuse(module)(x), copy.deepcopy(module).double()(x.double()))
    assert len(tunings) == 1 and (tunings[0] is None) == (failing == 1)
    assert not winners.winners_path().exists()


def favouring(*kinds):
    """The cost of steps, where a function of these kinds is fast."""
    return lambda steps: 10 if any(isinstance(step.function, kinds) for step in steps) else 100


def test_the_fastest_wins_and_every_time_is_logged(clock, tunings, caplog, capsys):
    module = nn.Sequential(nn.Conv2d(32, 32, 1, groups=4), nn.BatchNorm2d(32), nn.ReLU())
    module, x = module.to(PLACE).eval(), channels_last(randn(2, 32, 3, 3))
    clock.cost = favouring(FusedConv)
    with torch.no_grad(), caplog.at_level(logging.DEBUG, "cupy_kernels"):
        assert not steps(module, x)[0]
    assert tunings[0].choice.variant == Variant(merge=2, fused=True)
    assert "merging 4 takes 100.0 us" in caplog.text and "other values" not in caplog.text
    assert "measuring convs" in capsys.readouterr().err
    with torch.no_grad():
        assert not steps(module, x)[0] and len(tunings) == 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize("change", [{"form": "new"}, {"merge": 0}, {"fused": 1}, {"data": []}])
def test_a_record_that_makes_no_sense_is_measured_again(change, clock, tunings):
    module = nn.Conv2d(4, 300, 1).to(PLACE)
    call(models.fuse(module))
    rewrite_configs(**change)
    call(models.fuse(module))
    assert len(tunings) == 2


def test_an_entrant_with_other_values_is_left_out(clock, tunings, caplog, monkeypatch):
    multiply = MatmulConv.__call__
    monkeypatch.setattr(MatmulConv, "__call__", lambda *args: multiply(*args) * 1.01)
    clock.cost = favouring(MatmulConv)
    check_fused(nn.Conv2d(4, 300, 1).to(PLACE), randn(2, 4, 3, 3))
    assert "matmul gives other values" in caplog.text
    assert all(outcome.choice.variant.form != "matmul" for outcome in tunings)


def test_a_matmul_never_brings_tf32_to_a_conv(clock, tunings, monkeypatch):
    clock.cost = favouring(MatmulConv)
    module, x = nn.Conv2d(4, 300, 1).to(PLACE), randn(2, 4, 3, 3)
    with torch.no_grad():
        assert "matmul" in models.explain(module, x)
        monkeypatch.setattr(internals, "matmul_precision", lambda: "tf32")
        assert "matmul" not in models.explain(module, x)


def test_a_pose_must_be_clearly_faster_than_eagers_own_conv(clock, tunings):
    clock.cost = lambda steps: 101 if isinstance(steps[0].function, EagerConv) else 100
    call(models.fuse(nn.Conv2d(4, 300, 1).to(PLACE)))
    assert tunings[0].choice.variant == EAGER


def test_each_pass_of_training_has_its_own_winner(clock, tunings, caplog):
    stem, grouped = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, groups=4)
    module, x = nn.Sequential(stem, nn.Tanh(), grouped).to(PLACE), channels_last(randn(2, 3, 8, 8))
    clock.cost = favouring(PosedGradient, MergedConv)
    for _ in range(2):  # The second finds them stored.
        with bridge.trace() as launches:
            models.fuse(module)(x).sum().backward()
        assert {"pose_weight_backward", "merge_weight"} <= names(launches)
    second, first = sorted((outcome.choice for outcome in tunings), key=lambda c: -c.data.merge)
    assert (first.variant, first.data) == (Variant(), Variant()) and first.weight != Variant()
    assert second.variant.merge > 1 and second.data.merge > 1 and second.weight == Variant()
    assert "other values" not in caplog.text


def test_gradients_that_share_a_copy_pay_for_it_once(clock, tunings):
    """Apart, each is slower in any pose than as usual."""

    def cost(steps):
        function = steps[0].function
        is_posed = isinstance(function, PosedConv | PosedGradient)
        if isinstance(function, Conv) and function.contiguous:
            return 1000
        return 60 if isinstance(function, Cells) else 120 if is_posed else 100

    clock.cost = cost
    layer, x = nn.ConvTranspose1d(200, 3, 3, 2).to(PLACE), randn(1, 200, 4, requires_grad=True)
    y = models.fuse(layer)(x)
    with bridge.trace() as launches:
        y.sum().backward()
    assert tunings[0].choice.data == tunings[0].choice.weight != Variant()
    assert sum("pose_input" in launch.name for launch in launches) == 1


@pytest.mark.parametrize("trains", [False, True])
def test_an_upsampling_is_raced(trains, clock, tunings, caplog):
    module = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 300, 3, padding=1)).to(PLACE)
    clock.cost = favouring(Upsampled if trains else PosedConv)
    with torch.set_grad_enabled(trains):
        models.fuse(module)(channels_last(randn(1, 4, 3, 3)).requires_grad_())
    assert tunings[0].choice.variant.form == "upsampling" and "other values" not in caplog.text


def test_every_entrant_of_a_residual_network_is_right(clock, tunings, caplog):
    clock.cost = favouring(FusedConv)
    module, x = resnet((2,), 16, 10).to(PLACE).eval(), channels_last(randn(1, 3, 8, 8))
    with torch.no_grad():
        assert sum("which also does" in line for line in steps(module, x)[1]) == 6
    assert "other values" not in caplog.text


def test_a_budget_goes_to_the_most_promising_convs_and_equal_ones_count_once(
    clock, tunings, monkeypatch
):
    widths = [290, 290, 290, 290, 290, 300, 300, 292, 296]
    convs = [nn.Conv2d(a, b, 1, bias=False) for a, b in itertools.pairwise(widths)]
    module = nn.Sequential(*(each for conv in convs for each in (conv, nn.Tanh()))).to(PLACE)
    x = channels_last(randn(1, 290, 2, 2))
    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 2.5)
    monkeypatch.setattr(autotune, "promising_variants", lambda *_: [Variant(), Variant("matmul")])
    clock.cost = favouring(MatmulConv)
    with torch.no_grad():
        posed = ["matmul" in line for line in steps(module, x)[1]]
    assert posed == [False, True, True, True, False, False, False, False]
    assert clock.seconds == 3 and [outcome.is_complete for outcome in tunings] == [True, False]

    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 100.0)
    with torch.no_grad():
        assert all("matmul" in line for line in steps(module, x)[1])
    assert len(tunings) == 2 + 5


def test_slow_compiling_leaves_time_for_the_most_promising_convs(clock, tunings, monkeypatch):
    def compile_slowly(steps, given):
        clock.seconds += 0.5

    convs = [nn.Conv2d(width, width + 1, 1, bias=False) for width in range(290, 310)]
    module = nn.Sequential(*(each for conv in convs for each in (conv, nn.Tanh()))).to(PLACE)
    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 15.0)
    monkeypatch.setattr(autotune, "promising_variants", lambda *_: [Variant(), Variant("matmul")])
    monkeypatch.setattr(autotune, "compile_ahead", compile_slowly)
    monkeypatch.setattr(autotune.ConvTuner, "decide", lambda _: Outcome(Choice(), 1.0, 1.0, True))
    with torch.no_grad():
        models.explain(module, channels_last(randn(1, 290, 2, 2)))
    assert 5 <= len(tunings) < len(convs)


def test_one_budget_serves_all_plans_of_a_call(clock, tunings, monkeypatch):
    def forward(m, x):
        return m.second(m.first(x).sort(1).values)

    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 0.5)
    fused = models.fuse(net(forward, first=nn.Conv2d(4, 8, 3), second=nn.Conv2d(8, 8, 3)))
    call(fused)
    assert len(tunings) == 1
    call(fused, batch=20)
    assert len(tunings) == 2


@pytest.mark.parametrize("trains", [False, True])
def test_a_stretch_keeps_eagers_layout_as_far_as_that_pays(trains, clock, tunings):
    """The middle conv alone would lose a little by it, but less than two changes of layout cost."""
    gains = {5: 50, 6: -4, 7: 50, 8: -90}

    def cost(steps):
        for function in (step.function for step in steps):
            if isinstance(function, Conv) and function.contiguous:
                return (100 - gains[function.weight_shape[0]]) * (3 if trains else 1)
        return 40 if steps[0].function is torch.neg else 100

    clock.cost = cost
    convs = [nn.Conv2d(width - 1, width, 3, 1, 1) for width in gains]
    module = nn.Sequential(*(each for conv in convs for each in (conv, nn.Tanh()))).to(PLACE)
    x = randn(2, 4, 3, 3, requires_grad=True)
    with torch.set_grad_enabled(trains):
        in_eagers = ["eager" in line for line in steps(module, x)[1]]
    assert in_eagers == [True, True, True, False]
    if trains:
        check_fused(module, x, grad=True)
