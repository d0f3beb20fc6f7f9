"""Every pose of a conv computes that conv. Here each is imposed, and nothing is measured."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from conv_support import assert_exact, in_float64, names, random_conv, spoil, with_exact_numbers
from fuse_support import PLACE, channels_last, check_fused, net, randn, steps
from support import assert_compiles
from torch import nn

import bridge
import models
from benchmarks.blocks_measure import randomize
from benchmarks.networks import UNet, resnet
from bridge.fuser.convs import tuning
from bridge.fuser.convs.choices import FINISHES, Choice
from bridge.fuser.convs.taps import TAP_FORMS
from bridge.fuser.convs.variants import FOLDS, FORMS, Variant, promising_variants
from cupy_kernels.convs.bands import Bands
from cupy_kernels.convs.dims import Dim
from cupy_kernels.convs.pose import Merge, Pose, Problem, Summed
from cupy_kernels.convs.taps import Taps
from cupy_kernels.runtime.device import EMULATED

gpu = pytest.mark.gpu


@pytest.fixture
def impose(monkeypatch):
    def impose(*variant, finish="whole"):
        monkeypatch.setattr(tuning, "choose", lambda region, _: Choice(Variant(*variant), finish))

    return impose


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("form", [*FORMS, "merged"])
def test_any_conv_in_any_pose_keeps_infinities_and_nans_in_place(
    form, device, planning_only, impose
):
    rng, is_merged = random.Random(form), form == "merged"
    for count in range(20):
        layer, x = random_conv(rng, groups=6 if is_merged else 1)
        expected = in_float64(layer)(spoil(rng, x).double())
        variant = (form, rng.choice(FOLDS), rng.random() < 0.5)
        variant = Variant(merge=rng.choice([2, 3, 6])) if is_merged else variant
        impose(*variant)
        x = x.to(device) if count % 3 else channels_last(x.to(device))
        with torch.no_grad(), bridge.trace() as launches:
            found = models.fuse(layer.to(device))(x)
        assert ("merge_weight" if is_merged else "pose_weight") in names(launches)
        assert_exact(found, expected, f"{layer}, {variant}")


@pytest.mark.parametrize("form", TAP_FORMS)
def test_taps_move_into_the_output_channels(form, device, planning_only, impose):
    """Some taps meet only padding, which torch multiplies too."""
    rng = random.Random(form)
    impose(form)
    for count in range(12):
        rank = 2 if form == "rows" else count % 3 + 1
        kernel, dilation = rng.choices([1, 2, 3], k=rank), rng.choices([1, 2, 6], k=rank)
        padding = [
            (k - 1) * d // 2 + rng.randrange(2) for k, d in zip(kernel, dilation, strict=True)
        ]
        make = getattr(nn, f"Conv{rank}d")
        layer = with_exact_numbers(make(3, rng.choice([4, 12]), kernel, 1, padding, dilation))
        x = torch.empty(2, 3, *rng.choices([2, 5, 8], k=rank)).random_(-3, 4)
        # Whether torch's own float32 conv multiplies its padding depends on the algorithm.
        spoil(rng, layer.weight.data if count % 2 and (form == "rows" or rank == 1) else x)
        expected = in_float64(layer)(x.double())
        with torch.no_grad(), bridge.trace() as launches:
            found = models.fuse(layer.to(device))(x.to(device))
        assert "sum_taps" in names(launches)
        assert_exact(found, expected, f"{layer}, {x.shape}")


def test_a_depthwise_conv_as_banded_matrices(device, planning_only, impose):
    rng = random.Random(0)
    impose("bands")
    for count, width in enumerate([3, 8, 14, 28, 60, 64, 65, 130] * 2):
        rank, is_transposed = rng.choice([1, 2, 2]), count >= 8
        kernel, dilation = rng.choices([2, 3, 7], k=rank), rng.choices([1, 1, 2], k=rank)
        padding = [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
        make = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
        layer = with_exact_numbers(make(16, 16, kernel, 1, padding, groups=16, dilation=dilation))
        x = torch.empty(2, 16, *[4] * (rank - 1), width).random_(-3, 4)
        spoil(rng, layer.weight.data if rank == 1 and not is_transposed else x)
        expected = in_float64(layer)(x.double())
        with torch.no_grad(), bridge.trace() as launches:
            found = models.fuse(layer.to(device))(x.to(device))
        assert "read_bands" in names(launches)
        assert_exact(found, expected, f"{layer}, {x.shape}")


def test_a_window_wider_than_a_cell_is_not_banded(device, planning_only, impose):
    layer = with_exact_numbers(nn.Conv1d(8, 8, 70, groups=8))
    x = torch.empty(1, 8, 70).random_(-3, 4)
    expected = in_float64(layer)(x.double())
    impose("bands")
    with torch.no_grad():
        assert_exact(models.fuse(layer.to(device))(x.to(device)), expected, str(layer))


def test_a_taps_part_may_overflow_where_the_sum_does_not(device, planning_only, impose):
    layer = nn.Conv1d(1, 8, 2, bias=False).to(device, torch.float16)
    layer.weight.data[:] = torch.tensor([3, -2])
    impose("columns")
    with torch.no_grad():
        found = models.fuse(layer)(layer.weight.new_full((1, 1, 4), 2**15))
    assert found.unique().tolist() == [2**15]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_nearest_upsampling_folds_into_its_conv(device, planning_only, impose):
    """Weights of both signs meet at one pixel, so its infinity must still give their NaN."""
    rng, count = random.Random(0), 0
    impose("upsampling")
    while count < 12:
        layer, x = random_conv(rng)
        if layer.transposed or min(x.shape[2:]) == 1:
            continue
        layer.stride, count = (1,) * (x.ndim - 2), count + 1
        factors = (*rng.choices([1, 2, 3], k=x.ndim - 3), rng.choice([2, 3, 4]))
        upsample = nn.Upsample(scale_factor=factors, mode=rng.choice(["nearest", "nearest-exact"]))
        module = nn.Sequential(*[nn.Hardtanh(-2, torch.inf)] * (count % 2), upsample, layer)
        expected = in_float64(module)(spoil(rng, x).double())
        x = x.to(device) if count % 3 else channels_last(x.to(device))
        with torch.no_grad():
            assert_exact(models.fuse(module.to(device))(x), expected, f"{module}, {x.shape}")
            assert "with the upsampling" in steps(module, x)[1][0]


@pytest.mark.parametrize(
    "options", [{"scale_factor": 2.1}, {"size": 6}, {"size": 8, "mode": "bilinear"}]
)
def test_other_resizes_do_not(options, planning_only, monkeypatch):
    module = nn.Sequential(nn.Upsample(**options), nn.Conv2d(3, 4, 3)).to(PLACE)
    assert Variant("upsampling") not in ways_of(module, randn(2, 3, 4, 4), monkeypatch)


CONVS = {
    "few channels in 3-d": (lambda: nn.Conv3d(3, 16, 3), (2, 3, 5, 6, 16)),
    "strided stem": (lambda: nn.Conv2d(3, 32, 7, 2, 3), (2, 3, 12, 16)),
    "padded": (lambda: nn.Conv2d(8, 32, 3, padding=1), (2, 8, 7, 16)),
    "transposed in 3-d": (lambda: nn.ConvTranspose3d(8, 8, 5, 2, 2), (2, 8, 3, 4, 4)),
    "transposed in 1-d": (lambda: nn.ConvTranspose1d(24, 16, 4, 2, 1), (2, 24, 21)),
    "groups": (lambda: nn.Conv2d(8, 8, 3, groups=4), (2, 8, 7, 8)),
    "pointwise": (lambda: nn.Conv3d(8, 288, 1, (1, 2, 3)), (2, 8, 2, 3, 7)),
    "pointwise transposed": (lambda: nn.ConvTranspose1d(8, 288, 1), (2, 8, 7)),
}


def ways_of(module, x, monkeypatch):
    found = []
    monkeypatch.setattr(
        tuning, "choose", lambda region, _: found.extend(promising_variants(region))
    )
    with torch.no_grad():
        models.fuse(module)(x)
    return found


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(each, marks=gpu) for each in (torch.bfloat16, torch.float16))],
)
@pytest.mark.parametrize("name", CONVS)
def test_each_way_that_would_be_measured_is_accurate(
    name, dtype, device, planning_only, impose, monkeypatch
):
    make, shape = CONVS[name]
    module = nn.Sequential(make(), nn.Tanh()).to(device, dtype)
    x = randn(*shape, device=device, dtype=dtype)
    variants = ways_of(module, x, monkeypatch)
    assert variants[:2] == [Variant(), Variant("contiguous")] and len(variants) <= 18
    assert any(variant.merge > 1 for variant in variants) == (name == "groups")
    assert (Variant("matmul") in variants) == name.startswith("pointwise")
    assert (Variant("blocks") in variants) == (name == "strided stem")
    for variant in variants:
        impose(*variant)
        with bridge.trace() as launches:
            check_fused(module, x)
        assert ("pose_weight" in names(launches)) == (variant.form in FORMS)


OFFERED = {
    "columns": (lambda: nn.Conv2d(32, 8, 3, padding=1), (2, 32, 5, 7)),
    "rows": (lambda: nn.Conv2d(32, 8, 3, padding=4, dilation=4), (2, 32, 7, 6)),
    "bands": (lambda: nn.Conv2d(16, 16, 7, padding=3, groups=16), (2, 16, 5, 14)),
}


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(each, marks=gpu) for each in (torch.float32, torch.float16))],
)
@pytest.mark.parametrize("form", OFFERED)
def test_moved_taps_and_bands_are_offered_and_accurate(
    form, dtype, device, planning_only, impose, monkeypatch
):
    make, shape = OFFERED[form]
    module = nn.Sequential(make(), nn.Tanh()).to(device, dtype)
    x = channels_last(randn(*shape, device=device, dtype=dtype))
    assert Variant(form) in ways_of(module, x, monkeypatch)
    impose(form)
    check_fused(module, x)
    check_fused(module, x, grad=True)


CHAINS = {
    "transposed back": lambda m, y: y.tanh(),
    "pool": lambda m, y: F.max_pool2d(y, 3, 2, 1),
    "norm": lambda m, y: m.norm(y),
    "split dims": lambda m, y: F.adaptive_avg_pool2d(y, (3, 5)),
    "flattened": lambda m, y: y.flatten(2).softmax(2),
}


@pytest.mark.parametrize("channels", [8, pytest.param(1, marks=gpu), pytest.param(64, marks=gpu)])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_interleaves_the_phases_as_it_reads(name, channels, device, impose):
    parts = {"conv": nn.ConvTranspose2d(4, channels, 3, 2, 1), "norm": nn.BatchNorm2d(channels)}
    module = net(lambda m, x: CHAINS[name](m, m.conv(x)), device, **parts)
    x = channels_last(randn(2, 4, 5, 8, device=device))
    impose("cells", 2)
    check_fused(module, x)
    with torch.no_grad():
        chains, in_torch = steps(module, x)
    assert len(chains) == 1 and f"2x2 conv from 8 to {8 * channels} channels" in in_torch[0]


NEIGHBOURS = {
    "returned as it is": lambda m, x: m.a(x),
    "read twice": lambda m, x: ((y := m.a(x)).relu(), m.c(y)),
    "conv after conv": lambda m, x: m.c(m.a(x.tanh())).tanh(),
    "two convs and one chain": lambda m, x: (m.a(x) + m.b(x * 2)).relu(),
    "weight computed": lambda m, x: F.conv_transpose2d(x, m.a.weight.mT.tanh(), stride=2),
    "input with gaps": lambda m, x: m.a(x[:, :, 1::2, 1:]),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_pose_fits_whatever_is_around_the_conv(name, device, planning_only, impose):
    layers = {key: nn.ConvTranspose2d(3, 3, 3, 2, bias=False) for key in "abc"}
    module, x = net(NEIGHBOURS[name], device, **layers), randn(2, 3, 4, 5, device=device)
    for variant in [("contiguous",), ("eager",), ("pixels",), ("windows", 2)]:
        impose(*variant)
        check_fused(module, x)
        check_fused(module, channels_last(x))


@pytest.mark.parametrize("seed", range(2))
def test_a_network_with_a_random_choice_for_each_conv(seed, device, planning_only, monkeypatch):
    rng = random.Random(seed)

    def choose(region, _):
        return Choice(rng.choice(promising_variants(region)), rng.choice(FINISHES))

    monkeypatch.setattr(tuning, "choose", choose)
    module = randomize(resnet((1, 1), 8, 10).eval() if seed else UNet((8, 16))).to(device)
    with bridge.trace() as launches:
        check_fused(module, randn(2, 3, 16, 16, device=device), strict=False)
    assert "pose_weight" in names(launches)


def test_autocast_with_new_weights_and_inputs_at_each_call(device, planning_only, impose):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh()).to(device)
    fused, x = models.fuse(module), randn(2, 3, 6, 9, device=device)
    impose("windows", 4)
    for call in range(5):  # The later ones are replayed.
        x[0, 1, 2, call] = torch.inf if call % 2 else 0
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            ours, eager = fused(x), module(x)
        bridge.check_tensors(ours, copy.deepcopy(module).double()(x.double()), eager)
        module[0].weight.data.normal_(std=0.2)
        x = torch.randn_like(x)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16), bridge.trace() as launches:
        fused(x)
    assert {"pose_input", "pose_mend"} <= names(launches)


@pytest.mark.parametrize("rank", [1, pytest.param(2, marks=gpu)])
def test_one_launch_moves_a_networks_weights_to_channels_last(rank, device, planning_only):
    make = getattr(nn, f"Conv{rank}d")
    layers = [each for _ in range(6) for each in (make(3, 3, 2, padding=1), nn.Tanh())]
    module, x = nn.Sequential(*layers).to(device), randn(2, 3, *[3] * rank, device=device)
    with torch.no_grad(), bridge.trace() as launches:
        models.fuse(module)(x)
    assert [launch.name for launch in launches].count("cast_many") == 1
    check_fused(module, x, grad=True)


@pytest.mark.parametrize("variant", [("eager",), ("windows", 2)])
def test_a_chain_gives_a_computed_weight_the_convs_form(variant, device, planning_only, impose):
    conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    module, x = nn.Sequential(conv, nn.Tanh()).to(device), randn(2, 3, 6, 8, device=device)
    impose(*variant)
    check_fused(module, x, grad=True)
    exact = copy.deepcopy(module).double()(x.double())
    with torch.autocast(device, torch.bfloat16):
        assert any("bfloat16 (4, 3, 3, 3) channels_last" in line for line in steps(module, x)[0])
        bridge.check_tensors(models.fuse(module)(x), exact, module(x))


def test_a_pool_reads_what_is_stored_for_a_conv():
    def forward(m, x):
        y = F.silu(x + m.first(x))
        return m.shortcut(F.avg_pool2d(y, 2)) + m.second(y)

    convs = {"first": (3, 1, 1), "shortcut": (1,), "second": (2, 2)}
    module = net(forward, **{name: nn.Conv2d(4, 4, *each) for name, each in convs.items()})
    x = channels_last(randn(2, 4, 6, 6))
    check_fused(module, x)
    with torch.no_grad():
        assert any(line.startswith("avg_pool2d ->") for line in steps(module, x)[0])


@pytest.mark.parametrize("variant", [("channels_last",), ("cells", 2)])
def test_in_place_the_result_takes_the_convs_memory(variant, device, impose):
    module = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Tanh()).to(device)
    x = channels_last(randn(2, 4, 6, 10, device=device))
    impose(*variant, finish="in place")
    with bridge.trace() as launches:
        check_fused(module, x)
    conv_output, _bias, _numbers = launches[-1].kernel.signature.parameters
    assert not conv_output.const


@pytest.mark.parametrize("variant", [("channels_last",), ("pixels",)])
def test_slices_that_fit_the_cache(variant, device, planning_only, impose, monkeypatch):
    module = nn.Sequential(nn.ConvTranspose2d(3, 4, 2, 2), nn.GroupNorm(2, 4)).to(device)
    x = randn(7, 3, 4, 4, device=device)
    small = EMULATED._replace(l2_bytes=2 * 3 * module(x)[0].nbytes)
    monkeypatch.setattr("bridge.fuser.convs.choices.get_device", lambda index: small)
    impose(*variant, finish="L2 slices")
    check_fused(module, x)
    with torch.no_grad():
        assert sum("L2" in line for line in steps(module, x)[1]) == 3


def test_the_kernels_compile():
    pose = Pose(Problem(1, 8, 8, (Dim(),) * 3, False, "float16"), "windows")
    plans = [pose.weight_plan("float32"), pose.input_plan("float32", packed=True)[0]]
    plans += [pose.weight_backward_plan(), Merge(pose.problem, 1).weight_plan("float32")]
    plans += [Summed(pose.problem, (1, 1, 1)).inspect_weight_plan()]
    taps = Taps(pose.problem, by_rows=True)
    plans += [taps.weight_plan("float32"), taps.sum_plan("float32")]
    plans += [Bands(pose.problem).make_plan("float32")[0], Bands(pose.problem).read_plan("float32")]
    for plan in (*plans, pose.inspect_plan(), pose.mend_plan("float32", "float32", EMULATED)):
        assert_compiles(plan.kernel)
