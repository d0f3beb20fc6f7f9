"""Fusing methods, functions and modules where they stand, and undoing it."""

import copy
import inspect
import pickle

import pytest
import torch
from fuse_support import assert_same, randn
from torch import nn

import bridge
import models

pytestmark = pytest.mark.filterwarnings("error:fuse")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))

    def encode(self, x):
        return (x * self.gain).tanh()

    def decode(self, z, shift: float = 1.0):
        return z.exp() + shift

    def forward(self, x):
        return self.decode(self.encode(x))


@pytest.fixture
def vae(device):
    return Autoencoder().to(device)


@pytest.fixture
def x(device):
    return randn(4, 8, device=device)


def launches_of(call, *args, **kwargs):
    with bridge.trace() as launches, torch.no_grad():
        call(*args, **kwargs)
    return len(launches)


def test_methods_are_fused_in_place(vae, x):
    eager, signature = copy.deepcopy(vae), inspect.signature(vae.decode)
    assert models.fuse(vae, methods=("encode", "decode"), inplace=True) is vae
    assert type(vae) is Autoencoder and inspect.signature(vae.decode) == signature
    assert vae.decode.__name__ == "decode" and list(vae.state_dict()) == ["gain"]
    assert_same([vae(x), vae.decode(x, shift=3.0)], [eager(x), eager.decode(x, shift=3.0)])
    assert [launches_of(call, x) for call in (vae.encode, vae.decode, vae)] == [1, 1, 2]
    assert "fused  exp > add" in models.explain(vae.decode, x)
    models.fuse(vae, inplace=True)
    assert launches_of(vae, x) == 1


def test_a_wrapper_fuses_the_methods_that_it_is_given(vae, x):
    fused = models.fuse(vae, methods=["decode"])
    assert [launches_of(call, x) for call in (fused.decode, fused.encode, fused)] == [1, 0, 0]
    assert launches_of(vae.decode, x) == 0
    assert launches_of(pickle.loads(pickle.dumps(fused)).decode, x) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_module_that_is_fused_in_place_has_its_own_weights(duplicate, vae, x):
    expected = vae(x)
    twin = duplicate(models.fuse(vae, inplace=True))
    vae.gain.data.zero_()
    assert_same(twin(x), expected)
    assert launches_of(twin, x) == 1


def test_hooks_of_a_module_that_is_fused_in_place_run_around_it(vae, x):
    models.fuse(vae, inplace=True).register_forward_hook(lambda module, args, y: -y)
    assert_same(vae(x), -Autoencoder.forward(vae, x))
    assert launches_of(vae, x) == 1


def test_functions_and_bound_methods(vae, x):
    def loss(x, target, *, power=2):
        return ((vae.encode(x) - target) ** power).mean(1)

    class Decorated(nn.Module):
        @models.fuse
        def forward(self, x):
            return x.sigmoid()

    fused = models.fuse(loss, strict=True)
    bridge.check(fused, loss, x, -x, grad=True)
    assert inspect.signature(fused) == inspect.signature(loss)
    assert_same(models.fuse(vae.encode)(x), vae.encode(x))
    assert launches_of(models.fuse(vae.encode), x) == launches_of(Decorated(), x) == 1
    assert models.explain(loss, x, x).startswith("loss:\n  fused  mul > tanh > sub")


def test_the_fused_forward_may_be_put_back_on_the_module(vae, x):
    expected = vae(x)
    vae.forward = models.fuse(vae).forward
    assert_same(vae(x), expected)
    assert launches_of(vae, x) == 1


def test_a_forward_that_the_instance_had_is_fused_and_restored(vae, x):
    vae.forward = own = lambda x: x.relu() * 2
    assert_same(models.fuse(vae, inplace=True)(x), own(x))
    assert launches_of(vae, x) == 1 and models.unfuse(vae).forward is own


def test_a_module_that_is_fused_in_place_compiles_and_exports(vae, x):
    expected = vae(x)
    models.fuse(vae, inplace=True)
    for side in (
        torch.compile(vae, fullgraph=True, backend="aot_eager"),
        torch.export.export(vae, (x,)).module(),
    ):
        assert_same(side(x), expected)
        assert launches_of(side, x) == 1


def test_unfuse_reaches_everything_within(vae, x):
    inner = models.fuse(copy.deepcopy(vae), methods=["decode"], inplace=True)
    outer = nn.Sequential(models.fuse(vae), inner)
    assert models.unfuse(models.fuse(outer)) is outer
    assert outer[0] is vae and "decode" not in vars(inner) and launches_of(outer, x) == 0
    assert models.unfuse(models.fuse(vae.encode)) == vae.encode


@pytest.mark.parametrize("kind", ["NSF", "NCSF", "nflows"])
def test_unfuse_gives_a_library_its_splines_back(kind, device):
    if kind == "nflows":
        transforms = pytest.importorskip("nflows.transforms")
        flow = transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
            4, 8, tails="linear"
        )
    else:
        flow = getattr(pytest.importorskip("zuko.flows"), kind)(4, transforms=1)
    flow.to(device)
    call = flow if kind == "nflows" else lambda x: flow().log_prob(x)
    expected = call(x := randn(3, 4, device=device))
    assert launches_of(lambda: models.fuse_splines(flow) and call(x))
    models.unfuse(flow)
    assert not launches_of(call, x)
    torch.testing.assert_close(call(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"methods": "decode"}, TypeError, "sequence of names"),
        ({"methods": ["decode", "gain"]}, ValueError, "no method 'gain'"),
        ({"methods": ["decode", "sample"]}, ValueError, "no method 'sample'"),
        ({"methods": ["decode", "forward"], "strict": True}, models.FusionError, "hook"),
    ],
)
def test_a_bad_request_changes_nothing(options, error, message):
    vae = Autoencoder()
    vae.child = nn.Tanh()
    vae.child.register_forward_hook(print)
    with pytest.raises(error, match=message):
        models.fuse(vae, inplace=True, **options)
    assert "decode" not in vars(vae)
    with pytest.raises(TypeError, match="apply to modules"):
        models.fuse(vae.decode, inplace=True)
