"""The fused module shares its state with the original, and is never out of date."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref

import pytest
import torch
from fuse_support import PLACE, Net, assert_same, check_fused, conv, net, randn, steps
from torch import nn

import bridge
import models

SCALE = 2.0


def block():
    layers = [conv(), nn.BatchNorm2d(4), nn.LeakyReLU(0.1), nn.MaxPool2d(2)]
    return nn.Sequential(*layers).to(PLACE)


@pytest.fixture
def x():
    return randn(2, 3, 6, 6)


def test_structure_and_state_are_shared(x):
    module = block()
    before = repr(module), [set(vars(layer)) for layer in module.modules()]
    fused = models.fuse(module)
    fused(x)
    assert before == (repr(module), [set(vars(layer)) for layer in module.modules()])
    assert fused[0] is module[0]
    ours, theirs = (side.state_dict(keep_vars=True) for side in (fused, module))
    assert list(ours) == list(theirs) and all(ours[key] is theirs[key] for key in ours)
    assert list(dict(fused.named_parameters())) == list(dict(module.named_parameters()))
    assert list(nn.Sequential(fused).state_dict()) == [f"0.{key}" for key in theirs]


def test_modes_dtypes_weights_and_shapes_keep_working(x):
    module = block()
    fused, eager = models.fuse(module, strict=True), copy.deepcopy(module)
    weights = block().state_dict()
    changes = [
        lambda m: m,
        lambda m: m.eval(),
        lambda m: m.load_state_dict(weights),
        lambda m: m.train(),
        lambda m: m[0].weight.data.mul_(2),
        lambda m: m.load_state_dict(copy.deepcopy(weights), assign=True),
        lambda m: m[1].eval(),
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: m.double(),
    ]
    for change in changes:
        change(fused), change(eager)
        for given in (x, randn(3, 3, 7, 9)):
            given = given.to(eager[0].weight.dtype)
            assert_same(fused(given), eager(given))
        assert_same(dict(fused.state_dict()), dict(eager.state_dict()))
    assert not module.eval().training and not fused.training


@dataclasses.dataclass
class Settings:
    shift: float = 1.0


class Configured(nn.Module):
    gain = 3.0

    def __init__(self, offsets):
        super().__init__()
        self.conv, self.act = conv(), nn.LeakyReLU(0.1)
        self.settings, self.options, self.loose = Settings(), {"use": [True]}, randn(4, 1, 1)
        self.offset = lambda: offsets[0]

    def forward(self, x):
        x = self.act(self.conv(x)) * self.gain * SCALE + self.settings.shift + self.offset()
        return self.finish(x) if self.options["use"][0] else x

    def finish(self, x):
        return x + 2 * self.loose[: x.shape[1]]


CHANGES = {
    "layer's attribute": lambda m, offsets, patch: setattr(m.act, "negative_slope", 0.7),
    "conv's padding": lambda m, offsets, patch: setattr(m.conv, "padding", (1, 1)),
    "layer": lambda m, offsets, patch: setattr(m, "act", nn.Tanh()),
    "bias": lambda m, offsets, patch: setattr(m.conv, "bias", None),
    "parameter": lambda m, offsets, patch: setattr(m.conv, "bias", nn.Parameter(randn(4))),
    "shadowed class attribute": lambda m, offsets, patch: setattr(m, "gain", 5.0),
    "class attribute": lambda m, offsets, patch: patch.setattr(Configured, "gain", 5.0),
    "method": lambda m, offsets, patch: patch.setattr(Configured, "finish", lambda s, x: -x),
    "forward": lambda m, offsets, patch: patch.setattr(Configured, "forward", lambda s, x: -x),
    "code of a method": lambda m, offsets, patch: patch.setattr(
        Configured.finish, "__code__", (lambda self, x: -x).__code__
    ),
    "class": lambda m, offsets, patch: setattr(m.act, "__class__", nn.Tanh),
    "data of another shape": lambda m, offsets, patch: setattr(m.loose, "data", randn(1)),
    "global": lambda m, offsets, patch: patch.setitem(globals(), "SCALE", 7.0),
    "settings": lambda m, offsets, patch: setattr(m.settings, "shift", 4.0),
    "nested list": lambda m, offsets, patch: m.options["use"].insert(0, False),
    "closure": lambda m, offsets, patch: offsets.reverse(),
    "tensor in place": lambda m, offsets, patch: m.loose.add_(1),
    "tensor": lambda m, offsets, patch: setattr(m, "loose", randn(1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_fuse_takes_effect(name, x, monkeypatch):
    offsets = [1.0, 9.0]
    module = Configured(offsets).to(PLACE)
    fused = models.fuse(module, strict=True)
    before = fused(x)
    CHANGES[name](fused, offsets, monkeypatch)
    assert not module(x).equal(before)
    assert_same(fused(x), module(x))


def test_a_deleted_layer_is_gone(x):
    module = block().eval()
    fused = models.fuse(module)
    fused(x)
    del module[1]
    assert_same(fused(x), module(x))
    assert len(list(fused.parameters())) == 2


def test_an_annealed_number_stops_compiling(device):
    module, x = Net(lambda m, x: x * m.rate, rate=1.5), randn(4, 8, device=device)
    fused = models.fuse(module)
    with bridge.trace() as launches:
        for module.rate in (1.5, 2.5, 3.5, 4.5):
            assert_same(fused(x), x * module.rate)
    assert len({launch.kernel.program.text for launch in launches[1:]}) == 1


def test_a_hook_added_later_runs_and_the_other_layers_stay_fused(x):
    module, seen = block().eval(), []
    fused = models.fuse(module)
    fused(x)
    handle = module[2].register_forward_hook(lambda m, args, y: seen.append(y) or y[:, :2] * 2)
    assert_same(fused(x), module(x))
    assert_same(*seen)
    chains, in_torch = steps(module, x)
    assert any(line.startswith("the forward of LeakyReLU: it has a hook") for line in in_torch)
    assert any("max_pool2d" in line for line in chains)
    with pytest.raises(models.FusionError, match="submodule 2 has a hook"):
        models.fuse(module, strict=True)
    handle.remove()
    assert_same(fused(x), module(x))
    assert len(steps(module, x)[0]) == 2


HOOKS = {
    "before": lambda m, note: m[0].register_forward_pre_hook(lambda *_: note()),
    "backward": lambda m, note: m[2].register_full_backward_hook(lambda *_: note()),
    "on the root": lambda m, note: m.register_forward_hook(lambda *_: note()),
    "global": lambda m, note: nn.modules.module.register_module_forward_hook(
        lambda layer, *_: note() if layer is m[2] else None
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_every_kind_of_hook_fires_once_for_each_call(name, x):
    module, calls = block(), []
    fused = models.fuse(module)
    fused(x)
    with HOOKS[name](module, lambda: calls.append(1)):
        for _ in range(2):
            fused(x).sum().backward()
    assert len(calls) == 2


def test_a_forward_that_reads_what_a_hook_stored():
    module = net(lambda m, x: m.conv(x).relu() + m.features["conv"], conv=conv(), features={})
    module.conv.register_forward_hook(lambda m, args, y: module.features.update(conv=y))
    module(randn(2, 3, 6, 6))
    fused = models.fuse(module)
    for x in randn(3, 2, 3, 6, 6):
        assert_same(fused(x), module(x))


def test_a_hook_that_changes_a_number_mid_call_is_seen(x):
    module = net(lambda m, x: m.conv(x) * m.gain, conv=conv(), gain=1.0)
    module.conv.register_forward_hook(lambda m, args, y: setattr(module, "gain", float(len(y))))
    fused = models.fuse(module)
    for given in (x, x[:1], x):
        assert_same(fused(given), module(given))


@pytest.mark.filterwarnings("error:fuse", "ignore::FutureWarning")
@pytest.mark.parametrize("home", [nn.utils, nn.utils.parametrizations])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_reparametrized_convs_are_captured_whole(home, norm, x):
    wrap = getattr(home, norm)
    sides = []
    for _ in range(2):
        torch.manual_seed(0)
        sides.append(nn.Sequential(wrap(conv()), nn.SiLU(), wrap(nn.Conv2d(4, 2, 1))).to(PLACE))
    fused = models.fuse(sides[0])
    for _ in range(5):
        found = []
        for side in (fused, sides[1]):
            y = side(x)
            found.append([y, *torch.autograd.grad(y.sin().sum(), list(side.parameters()))])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(*(side.state_dict() for side in sides))


def test_a_lazy_module_fuses_once_it_has_its_weights(device):
    x = randn(2, 3, 6, 6, device=device)
    module = nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU()).to(device)
    fused = models.fuse(module)
    for _ in range(2):
        assert_same(fused(x), module(x))
    with bridge.trace() as launches:
        fused(x)
    assert len(launches) == 2


def saved(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved]
)
def test_a_copy_is_fused_and_has_state_of_its_own(duplicate, x):
    fused = models.fuse(block().eval(), strict=True)
    expected = fused(x)
    twin = duplicate(fused)
    fused[0].weight.data.zero_()
    assert twin(x).equal(expected) and type(twin) is type(fused)
    twin[0].weight.data.zero_()
    assert twin(x).equal(fused(x))


def test_replaced_weights_and_dropped_modules_are_freed(x):
    fused = models.fuse(block())
    with torch.no_grad():
        fused(x)
        old = weakref.ref(fused[0].weight)
        fused[0].weight = nn.Parameter(randn(4, 3, 3, 3))
        fused(x)
    new = weakref.ref(fused[0].weight)
    gc.collect()
    assert old() is None
    del fused
    gc.collect()
    assert new() is None


def test_strict_names_what_stays_in_torch(x):
    with pytest.raises(models.FusionError, match="cummax: it has no kernel"):
        models.fuse(net(lambda m, x: x.relu().cummax(1)), strict=True)
    with pytest.raises(models.FusionError, match="linear in 1"):
        models.fuse(nn.Sequential(conv(), nn.Linear(4, 4)), strict=True)
    bicubic = models.fuse(nn.Upsample(4, mode="bicubic"), strict=True)
    for _ in range(2):
        with pytest.raises(models.FusionError, match="lack this form"):
            bicubic(x)
    models.fuse(nn.Sequential(conv(), nn.Dropout(), nn.Flatten()).to(PLACE), strict=True)(x)


def test_only_modules_and_python_functions_are_taken():
    for function in (models.fuse, models.explain):
        with pytest.raises(TypeError, match="not a builtin_function_or_method"):
            function(torch.relu)


def test_explain_shows_the_plan_and_changes_nothing(x):
    module = nn.Sequential(*block(), nn.Dropout(), nn.RReLU()).to(PLACE)
    state, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    text = models.explain(module, x)
    assert "bias > batch_norm > leaky_relu > max_pool2d" in text
    assert "conv2d in 0: a conv, in channels_last" in text
    assert "rrelu in 5: it has no kernel" in text
    assert "__global__" not in text
    assert "__global__" in models.explain(models.fuse(module), x, source=True)
    assert all(value.equal(state[key]) for key, value in module.state_dict().items())
    assert torch.get_rng_state().equal(seed)


def test_torchs_flags_are_left_alone(x):
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic, nn.Module.__call__, isinstance
    check_fused(block(), x)
    assert before == (
        cudnn.allow_tf32,
        cudnn.benchmark,
        cudnn.deterministic,
        nn.Module.__call__,
        isinstance,
    )
