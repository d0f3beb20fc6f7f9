import normflows
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms

import bridge
from models.flows.convert import convert_flow

DIM = 3


def trained(module, device):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module.to(device, torch.float64)


@pytest.mark.parametrize("kind", [normflows.flows.Planar, normflows.flows.Radial])
def test_normflows_outputs_are_kept(device, kind):
    layers = [kind((DIM,)) for _ in range(3)]
    model = trained(
        normflows.NormalizingFlow(normflows.distributions.DiagGaussian(DIM), layers), device
    )
    z = torch.randn(9, DIM, device=device, dtype=torch.float64)
    y, log_det = z, 0
    for layer in layers:
        y, own = layer(y)
        log_det = log_det + own
    torch.testing.assert_close(convert_flow(model)(z), (y, log_det), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", [transforms.Planar, transforms.Radial])
def test_pyro_outputs_are_kept(device, kind):
    layers = [trained(kind(DIM), device) for _ in range(3)]
    stack = dist.ComposeTransformModule(layers)
    z = torch.randn(9, DIM, device=device, dtype=torch.float64)
    expected = stack(z), stack.log_abs_det_jacobian(z, stack(z))
    distribution = dist.TransformedDistribution(dist.Normal(z, 1).to_event(1), layers)
    for source in (stack, layers, distribution):
        torch.testing.assert_close(convert_flow(source)(z), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("alpha", [0.0, -1e-4, 200.0])
def test_any_normflows_alpha_converts(alpha):
    layer = normflows.flows.Radial((DIM,))
    torch.nn.init.constant_(layer.alpha, alpha)
    bridge.check(convert_flow(layer), layer, torch.randn(9, DIM))


def test_the_result_is_a_trainable_copy_and_draws_no_random_numbers():
    layer = transforms.Planar(DIM)
    state = torch.get_rng_state()
    flow = convert_flow(layer)
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.requires_grad for parameter in flow.parameters())
    torch.nn.init.zeros_(flow.w)
    assert layer.w.any()


@pytest.mark.parametrize(
    ("stack", "error", "message"),
    [
        ([], ValueError, "no layers"),
        ([transforms.Planar(2), transforms.Radial(2)], ValueError, "layer 1 is not of the kind"),
        ([transforms.Planar(2), transforms.Planar(3)], ValueError, "layer 1 has dim 3"),
        ([transforms.Planar(2), transforms.Sylvester(2)], TypeError, "layer 1 is a .*Sylvester"),
        (transforms.conditional_planar(2, 2), TypeError, "ConditionalPlanar"),
        (normflows.flows.Planar((2,), act="leaky_relu"), ValueError, "leaky_relu"),
        (normflows.flows.Radial((2, 2)), ValueError, "only flows on vectors"),
    ],
)
def test_what_would_change_the_outputs_is_refused(stack, error, message):
    with pytest.raises(error, match=message):
        convert_flow(stack)
