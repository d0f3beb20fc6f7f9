"""Dynamo's limits are not ours, its state is the user's, and no fall back is silent."""

import warnings
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, Net, assert_same, conv, net, randn, steps
from torch import nn

import bridge
import models
from bridge.fuser.dynamo import Tracer
from bridge.fuser.planner import Planner

pytestmark = pytest.mark.filterwarnings("error:fuse")


@pytest.fixture
def captures():
    with mock.patch.object(Tracer, "capture", autospec=True, side_effect=Tracer.capture) as spy:
        yield spy


def test_fifty_instances_of_one_class_stay_fused(device):
    x = randn(4, 8, device=device)
    for gain in range(50):
        module = Net(lambda m, x: x.tanh() * m.gain, gain=torch.tensor(gain + 0.5, device=device))
        with bridge.trace() as launches:
            assert_same(models.fuse(module)(x), module(x))
        assert launches


def test_a_hundred_batch_sizes_take_one_capture_and_the_same_kernels(device, captures):
    module = Net(lambda m, x: x.view(len(x), -1).tanh() / len(x) ** 0.5)
    fused = models.fuse(module)
    with bridge.trace() as launches:
        for x in map(lambda rows: randn(rows, 2, 4, device=device), range(2, 102)):
            assert_same(fused(x), module(x))
    assert len(launches) == 100 and len({launch.kernel for launch in launches}) == 1
    assert captures.call_count == 1


ANNEALED = {
    "factor": (lambda m, x: (x / m.rate).softmax(1) * (1 - m.rate), True),
    "count": (lambda m, x: x.tanh() * min(1, m.step / 100), True),
    "slope": (lambda m, x: F.leaky_relu(x, m.rate), False),
    "bound": (lambda m, x: x.clamp(-m.rate, m.rate), False),
    "dropout": (lambda m, x: F.dropout(x.tanh(), m.rate), True),
    "momentum": (lambda m, x: F.batch_norm(x, m.mean, m.var, None, None, True, m.rate), True),
}


@pytest.mark.parametrize("name", ANNEALED)
def test_a_number_that_is_annealed_at_each_step_stays_fused(name, device, captures):
    function, keeps_its_plan = ANNEALED[name]
    ours, eager = (
        net(function, device, mean=nn.Buffer(torch.zeros(8)), var=nn.Buffer(torch.ones(8)))
        for _ in range(2)
    )
    fused, x = models.fuse(ours), randn(4, 8, device=device)

    def anneal(step):
        results = []
        for side in (fused, eager):
            side.step, side.rate = step, 0.9 / step
            torch.manual_seed(step)
            results.append([side(x), side.mean])
        assert_same(*results)

    anneal(2), anneal(3)
    plan = mock.patch.object(Planner, "plan", autospec=True, side_effect=Planner.plan)
    with plan as plans, bridge.trace() as launches:
        for step in range(4, 24):
            anneal(step)
    assert captures.call_count == 2 and bool(plans.call_count) != keeps_its_plan
    assert len(launches) == 20 * len({launch.kernel for launch in launches}) > 0


def test_a_cumulative_average_needs_no_number_from_the_gpu():
    ours, eager = (nn.BatchNorm1d(3, momentum=None).to(PLACE) for _ in range(2))
    fused = models.fuse(ours, strict=True)
    for x in randn(5, 4, 3):
        assert_same([fused(x), *ours.buffers()], [eager(x), *eager.buffers()])


def test_state_that_no_guard_can_follow_falls_back_aloud(captures):
    module = net(lambda m, x: m.conv(x) * len(m.tag), conv=nn.Sequential(conv(), nn.ReLU()), tag="")
    fused, x = models.fuse(module), randn(2, 3, 6, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for module.tag in map(str, range(5, 25)):
            assert_same(fused(x), module(x))
    (warning,) = [str(each.message) for each in caught if "fuse:" in str(each.message)]
    assert "changes in every call" in warning and "tag" in warning
    module.tag = "new"
    chains, in_torch = steps(fused, x)
    assert chains and "changes in every call" in in_torch[0] and captures.call_count < 12


def test_one_cause_deep_in_a_network_warns_once():
    inner = net(lambda m, x: x if x.sum() > 0 else -x)
    fused = models.fuse(nn.Sequential(nn.Sequential(inner, nn.Tanh()), nn.Tanh()))
    with pytest.warns(UserWarning, match="test_fuse_limits.py") as caught:
        fused(randn(3)), fused(randn(3))
    assert sum("fuse:" in str(warning.message) for warning in caught) == 1


def test_the_users_compiler_keeps_its_settings_and_its_caches():
    config, compiled_graphs = torch._dynamo.config, []
    module, x = net(lambda m, x: x.tanh() * 2), randn(3, 4)

    def backend(graph, inputs):
        compiled_graphs.append([type(value) for value in inputs])
        return graph

    with config.patch(recompile_limit=1, assume_static_by_default=True, specialize_float=True):
        before = config.get_config_copy()
        for rows in (2, 3, 4):
            models.fuse(module)(randn(rows, 4, 2))
        assert config.get_config_copy() == before
        torch.compile(module, backend=backend, fullgraph=True)(x)
    assert compiled_graphs == [[torch.Tensor]]
    assert nn.Module._compiled_call_impl is None


def test_a_reset_or_a_stance_of_the_compiler_changes_nothing(device, captures):
    fused, x = models.fuse(nn.Tanh()), randn(4, 8, device=device)
    fused(x)
    torch.compiler.reset()
    with torch.compiler.set_stance("force_eager"), bridge.trace() as launches:
        fused(x)
    assert launches and captures.call_count == 1


class Gain(nn.Module):
    factor = 2.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(OrderedDict(a=nn.Linear(4, 4), b=nn.LeakyReLU(), c=nn.Tanh()))
        self.settings, self.order = {"power": 2, "terms": [1]}, OrderedDict(a=1.0, b=3.0)
        self.register_buffer("last", torch.ones(3, 4))
        self.register_buffer("like", torch.ones(2))

    def forward(self, x):
        y = self.layers(x) * self.factor + (x is self.last) + self.last + self.like.shape[0]
        return (
            y ** self.settings["power"]
            + sum(self.settings["terms"])
            + next(iter(self.order.values()))
        )


LATE_CHANGES = {
    "attribute": lambda m: setattr(m.layers.b, "negative_slope", 0.5),
    "child": lambda m: setattr(m.layers, "c", nn.Sigmoid()),
    "class": lambda m: setattr(m.layers.c, "__class__", nn.Sigmoid),
    "class attribute": lambda m: setattr(type(m), "factor", 3.0),
    "forward": lambda m: setattr(m.layers.c, "forward", torch.sin),
    "entry": lambda m: m.settings.update(power=3),
    "list": lambda m: m.settings["terms"].append(5),
    "order": lambda m: m.order.move_to_end("a"),
    "shape alone": lambda m: setattr(m.like, "data", m.like.new_ones(5)),
    "parameter": lambda m: setattr(m.layers.a, "bias", None),
    "hook": lambda m: m.layers.a.register_forward_hook(lambda *args: -args[2]),
    "state as the argument": None,
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_change_after_many_like_calls_takes_effect_at_once(name, device, monkeypatch):
    monkeypatch.setattr(Gain, "factor", 2.0)
    module, x = Gain().to(device), randn(3, 4)
    fused = models.fuse(module)
    before = [fused(x) for _ in range(4)][-1]
    guards = fused.forward.runner._captures[0].guards
    with mock.patch.object(guards.guard_manager, "check", side_effect=AssertionError):
        fused(x)  # The guards on the modules have been left out.
    if name == "state as the argument":
        x = module.last
    else:
        LATE_CHANGES[name](module)
    assert not torch.allclose(module(x), before)
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(fused(x), module(x))
