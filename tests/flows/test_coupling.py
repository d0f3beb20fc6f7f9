import copy

import pytest
import torch
from support import assert_compiles
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zuko.transforms import MonotonicAffineTransform, MonotonicRQSTransform

import bridge
from bridge.ops import coupling_run, flow_steps
from cupy_kernels.flows import coupling
from cupy_kernels.flows.spline import Settings
from cupy_kernels.runtime.device import EMULATED
from models import AffineCoupling, Flow, Permutation, SplineCoupling

IRREGULAR = [True, True, False, True, False, False, False]


def spline_layer(mask, conditioner=None, **options):
    return SplineCoupling(mask, conditioner, **{"bins": 4, "hidden": (8,)} | options)


def affine_layer(mask, conditioner=None, **options):
    return AffineCoupling(mask, conditioner, **{"hidden": (8,)} | options)


def by_definition(layer, x, context, inverse):
    """A layer by splitting and merging, around zuko's maps."""
    dims = layer.mask.dim()
    x = x.movedim(-dims, -1)
    by_pixel = layer.mask.numel() > len(layer.mask)
    mask = layer.mask.movedim(0, -1) if by_pixel else layer.mask.flatten()
    kept, mapped = (x * mask, x) if by_pixel else (x[..., mask], x[..., ~mask])
    if context is not None:
        context = context.reshape(*context.shape[:-1], *[1] * (dims - 1), -1)
        kept = torch.cat([kept, context.expand(*kept.shape[:-1], -1)], -1)
    parameters = layer.conditioner(kept.movedim(-1, -dims)).movedim(-dims, -1)
    parameters = parameters.unflatten(-1, (mapped.shape[-1], -1))
    if isinstance(layer, AffineCoupling):
        transform = MonotonicAffineTransform(*parameters.unbind(-1))
    else:
        transform = MonotonicRQSTransform(*parameters.split([4, 4, 3], -1))
    values, log_det = (transform.inv if inverse else transform).call_and_ladj(mapped)
    if by_pixel:
        y, log_det = torch.where(mask, x, values), log_det * ~mask
    else:
        y = x.index_copy(-1, (~mask).nonzero()[:, 0], values)
    return y.movedim(-1, -dims), log_det.flatten(-dims).sum(-1)


class ByDefinition(nn.Module):
    def __init__(self, flow, inverse):
        super().__init__()
        self.transforms, self.inverse = flow.transforms, inverse

    def forward(self, x, context=None):
        total = 0
        for layer in self.transforms[::-1] if self.inverse else self.transforms:
            if isinstance(layer, Permutation):
                order = layer.order.argsort() if self.inverse else layer.order
                x = x.index_select(-layer.event_dim, order)
            else:
                x, log_det = by_definition(layer, x, context, self.inverse)
                total = total + log_det
        return x, total


def check(make_layers, inverse, *inputs):
    """The accuracy rule for a flow, over fresh weights for each seed."""
    x = inputs[0]

    def make_case(seed):
        layers = make_layers()
        flow = Flow(x.shape[-layers[0].event_dim :], layers).to(x.device, x.dtype)
        return flow.inverse if inverse else flow, ByDefinition(flow, inverse), *inputs

    if x.dtype == torch.float64:
        # cuDNN's weight gradients vary from run to run.
        bridge.check(*make_case(0), grad=True, repeatable=x.dim() < 4)
    else:
        bridge.check_median(make_case, grad=True)


def doubles(*shape, device="cpu"):
    return torch.randn(shape, device=device, dtype=torch.float64)


def mixed_layers(**options):
    return [
        spline_layer(IRREGULAR, **options),
        Permutation(torch.randperm(7)),
        affine_layer([False, True, True, False, True, True, True], **options),
        spline_layer([True, False] * 3 + [True], **options),
        Permutation(torch.randperm(7)),
    ]


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("make", [spline_layer, affine_layer])
def test_a_layer_matches_its_definition(device, undescribed, make, inverse):
    check(lambda: [make(IRREGULAR)], inverse, 3 * torch.randn(70, 7, device=device))


@pytest.fixture
def undescribed(monkeypatch):
    """The conditioners stay in torch, as those do that are too wide for the kernel."""
    monkeypatch.setattr(flow_steps, "obstacle", lambda *_: "too wide")


@pytest.fixture(params=["as one op", "one by one"])
def either_way(request, monkeypatch, undescribed):
    """Layers with plain MLPs run as one op, up to a size."""
    if request.param == "one by one":
        monkeypatch.setattr(coupling_run, "MOST_GRADIENT_BYTES", 0)


@pytest.mark.parametrize("hidden", [(), (8, 8, 8)])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_chain_with_permutations_and_a_context(device, either_way, inverse, hidden):
    x, context = doubles(7, 70, device=device).T, doubles(70, 2, device=device)
    check(lambda: mixed_layers(context=2, hidden=hidden), inverse, x, context)


@pytest.mark.parametrize("hidden", [(), (8, 8, 8)])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_chain_in_one_kernel(device, inverse, hidden):
    x, context = doubles(7, 3, 9, device=device).permute(1, 2, 0), doubles(3, 9, 2, device=device)
    check(lambda: mixed_layers(context=2, hidden=hidden), inverse, x, context)


def test_a_chain_in_float32(device, undescribed):
    check(mixed_layers, False, torch.randn(70, 7, device=device))


def test_a_chain_with_several_batch_axes_and_unbatched_weight_gradients(
    device, monkeypatch, undescribed
):
    monkeypatch.setattr(coupling_run, "MOST_BATCHED_ROWS", 10)
    x, context = doubles(3, 9, 7, device=device), doubles(3, 9, 2, device=device)
    check(lambda: mixed_layers(context=2), False, x, context)


def test_a_long_chain_gives_the_same_without_gradients(device, undescribed):
    layers = [layer for _ in range(3) for layer in mixed_layers(context=2, hidden=(8, 8))]
    flow = Flow(7, layers).to(device)
    z, context = torch.randn(64, 7, device=device), torch.randn(64, 2, device=device)
    expected = flow(z, context)
    assert expected[0].grad_fn is expected[1].grad_fn
    with torch.inference_mode():
        torch.testing.assert_close(flow(z, context), expected, rtol=0, atol=0)


def hook_that_doubles(net):
    net[0].register_forward_hook(lambda module, inputs, output: 2 * output)


CHANGES = {
    "a hook": hook_that_doubles,
    "another activation": lambda net: net.__setitem__(1, nn.Tanh()),
    "a replaced forward": lambda net: setattr(net[1], "forward", torch.sin),
    "no bias": lambda net: setattr(net[2], "bias", None),
    "weight norm": lambda net: nn.utils.parametrizations.weight_norm(net[0]),
    "a frozen weight": lambda net: net[0].weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_conditioner_is_honoured(device, change):
    layers = mixed_layers()
    CHANGES[change](layers[2].conditioner)
    check(lambda: layers, False, doubles(70, 7, device=device))


@pytest.mark.parametrize("fixture", ["device", "undescribed"])
def test_layers_may_share_a_conditioner(request, device, fixture):
    request.getfixturevalue(fixture)
    net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 4))
    layers = [affine_layer(mask, net) for mask in ([1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1])]
    check(lambda: layers, False, doubles(70, 4, device=device))


@pytest.mark.parametrize("inverse", [False, True])
def test_the_cpu_formula(inverse):
    check(lambda: mixed_layers(context=2), inverse, doubles(3, 9, 7), doubles(3, 9, 2))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("emulated", [True, False])
def test_images_with_masks_over_channels_and_pixels(request, emulated, layout):
    device = request.getfixturevalue("device") if emulated else "cpu"
    checkerboard = ((torch.arange(5)[:, None] + torch.arange(6)) % 2).expand(3, 5, 6)
    channels = torch.tensor([True, False, True]).view(3, 1, 1)
    layers = [
        spline_layer(checkerboard, context=2),
        spline_layer(channels, context=2),
        Permutation([2, 0, 1], event_dim=3),
        spline_layer(~channels, context=2),
        spline_layer(1 - checkerboard, context=2),
    ]
    x = torch.randn(4, 3, 5, 6, device=device, dtype=torch.float64).contiguous(memory_format=layout)
    check(lambda: layers, False, x, torch.randn(4, 2, device=device, dtype=torch.float64))


def test_few_long_rows(device, either_way):
    mask = torch.rand(5000) < 0.5
    check(lambda: [affine_layer(mask), affine_layer(~mask)], False, doubles(2, 5000, device=device))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def test_a_chain_is_one_launch_per_layer_and_no_gather_or_scatter(device, either_way):
    flow = Flow(7, [affine_layer([True] * 3 + [False] * 4), *mixed_layers()]).to(device)
    z = torch.randn(70, 7, device=device)
    with bridge.trace() as launches, Operators() as operators:
        y, log_det = flow(z)
        torch.autograd.grad((y, log_det), list(flow.parameters()), (z, z[:, 0]))
    assert len(launches) == 2 * 4
    copies = ("index", "gather", "scatter", "cat", "slice_backward")
    assert not [name for name in operators.names if name.startswith(copies)]


def test_a_hook_sees_the_layers_own_output(device):
    flow = Flow(7, mixed_layers()).to(device)
    z, seen = torch.randn(9, 7, device=device), []
    expected = flow(z)
    flow.transforms[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    torch.testing.assert_close(flow(z), expected)
    assert torch.equal(seen[0][0][:, IRREGULAR], z[:, IRREGULAR])


def test_a_conditioner_of_ones_own_gets_the_context(device):
    conditioner = nn.Bilinear(3, 2, 4 * 2)
    layer = AffineCoupling(IRREGULAR, conditioner).to(device)
    z, context = torch.randn(9, 7, device=device), torch.randn(9, 2, device=device)
    shift, raw = conditioner(z[:, IRREGULAR], context).view(9, 4, 2).unbind(-1)
    mapped = ~layer.mask
    expected = MonotonicAffineTransform(shift, raw)(z[:, mapped])
    torch.testing.assert_close(Flow(7, [layer])(z, context)[0][:, mapped], expected)


def test_one_input_broadcasts_over_contexts(device):
    flow = Flow(7, mixed_layers(context=2)).to(device)
    z, context = torch.randn(7, device=device), torch.randn(9, 2, device=device)
    torch.testing.assert_close(flow(z, context), flow(z.expand(9, 7), context))


def test_an_empty_batch(device):
    flow = Flow(7, mixed_layers()).to(device)
    y, log_det = flow(torch.zeros(0, 7, device=device))
    assert (y.shape, log_det.shape) == ((0, 7), (0,))
    log_det.sum().backward()
    assert not any(parameter.grad.any() for parameter in flow.parameters())


def test_autocast_lowers_only_the_conditioner(device, undescribed):
    flow = Flow(7, [spline_layer(IRREGULAR)]).to(device)
    z = torch.randn(70, 7, device=device)
    with torch.autocast(device, torch.bfloat16):
        found, eager = flow(z), ByDefinition(flow, False)(z)
    assert found[0].dtype == found[1].dtype == torch.float32
    bridge.check_tensors(
        found, ByDefinition(copy.deepcopy(flow).double(), False)(z.double()), eager
    )


def test_masks_and_orders_come_with_the_checkpoint(device):
    def build(mask, order):
        return Flow(7, [spline_layer(mask), Permutation(order), spline_layer(mask)]).to(device)

    saved, loaded = build(IRREGULAR, torch.randperm(7)), build([1] * 3 + [0] * 4, range(7))
    loaded.load_state_dict(saved.state_dict())
    z = torch.randn(9, 7, device=device)
    torch.testing.assert_close(loaded(z), saved(z), rtol=0, atol=0)


def test_damaged_checkpoints_are_refused():
    permutation, layer = Permutation([1, 2, 0]), affine_layer([True, False, False])
    with pytest.raises(ValueError, match="each of the integers"):
        permutation.load_state_dict({"order": torch.tensor([0, 7, 1])})
    with pytest.raises(ValueError, match="keeps 2 features"):
        layer.load_state_dict(layer.state_dict() | {"mask": torch.tensor([True, True, False])})
    assert permutation.order.tolist() == [1, 2, 0]
    assert layer.mask.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: affine_layer([True, True]), "keeps every feature"),
        (lambda: affine_layer([False, False]), "has no input"),
        (lambda: affine_layer([0, 2]), "a boolean for each"),
        (lambda: spline_layer([0, 1], bins=65), "2 to 64 bins"),
        (lambda: Permutation([0, 0, 1]), "each of the integers"),
        (lambda: Permutation([1, 0])(torch.zeros(4, 3)), "expected 2 features"),
        (lambda: affine_layer([0, 1])(torch.zeros(4, 3)), r"\(4, 3\) does not end in the 2"),
        (lambda: affine_layer([0, 1])(torch.zeros(2), torch.zeros(1)), "takes no context"),
        (lambda: affine_layer([0, 1], context=3)(torch.zeros(2)), "takes a context"),
        (
            lambda: affine_layer([0, 1], context=1)(torch.zeros(4, 2), torch.zeros(3, 1)),
            "broadcast",
        ),
        (lambda: affine_layer([0, 1], nn.Linear(1, 3))(torch.zeros(4, 2)), r"shape \(4, 2\), with"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("shape", "bins"), [((9, 6), 8), ((9, 6, 4, 4), coupling.AFFINE)])
def test_kernels_compile_without_spills(shape, bins):
    types, settings = ("float32", "float16"), Settings.clipped(5.0)
    layer = coupling.Coupling(shape, len(shape) - 1, 3, 3, bins, *types, True, False, settings)
    launches = coupling.plan(layer, EMULATED)
    for plan in (launches.forward, launches.backward):
        for report in assert_compiles(plan.kernel):
            assert " 0 bytes spill stores" in report.log
