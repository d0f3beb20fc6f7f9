"""Flows of other libraries, and the comparison of a fused one with its original."""

import copy

import glasflow
import normflows as nf
import pytest
import torch
import torch.nn.functional as F
import zuko
from glasflow.nflows import transforms as glasflow_transforms
from glasflow.nflows.flows import Flow as GlasflowFlow
from glasflow.nflows.nn import nets as glasflow_nets
from nflows import distributions, flows, transforms
from nflows.nn import nets
from torch import nn
from zuko.flows import UnconditionalTransform

import models

DIM, CONTEXT = 3, 2
SPLINE = {"num_bins": 4, "tails": "linear", "tail_bound": 2.5}
SPLINE |= {"min_bin_width": 0.02, "min_bin_height": 0.03, "min_derivative": 0.05}
SMALL = {"transforms": 2, "hidden_features": (8, 8)}
ZUKO_SPLINE = {"univariate": zuko.transforms.MonotonicRQSTransform, "shapes": [(4,), (4,), (3,)]}


def resnet(context=CONTEXT, library=nets, **options):
    return lambda i, o: library.ResidualNet(i, o, 6, context, 1, **options)


def nflows_flow(*layers):
    return flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([DIM]))


def zuko_flow(*layers):
    return zuko.flows.Flow(layers, zuko.flows.MAF(DIM).base)


def zuko_layer(**options):
    return zuko.flows.MaskedAutoregressiveTransform(DIM, CONTEXT, hidden_features=(8,), **options)


def maf_layer(**options):
    return transforms.MaskedAffineAutoregressiveTransform(DIM, 6, CONTEXT, 1, **options)


def spline_layer(net=None, **options):
    return transforms.PiecewiseRationalQuadraticCouplingTransform(
        [1, 0, 1], net or resnet(), **SPLINE | options
    )


def batch_norm_that_has_trained():
    layer = transforms.BatchNorm(DIM, eps=0.1, momentum=0.9)
    layer(1 + torch.randn(8, DIM))
    return layer.eval()


def normflows_flow(*layers):
    return nf.NormalizingFlow(nf.distributions.DiagGaussian(DIM), layers)


def conditional_normflows_flow(*layers):
    return nf.ConditionalNormalizingFlow(nf.distributions.DiagGaussian(DIM, False), layers)


def mlp(inputs, outputs, **options):
    return nf.nets.MLP([inputs, 6, outputs], **options)


def glasflow_flow(kind, **options):
    return kind(DIM, 2, n_conditional_inputs=CONTEXT, n_neurons=6, **options)


def dingo_flow():
    net = resnet(library=glasflow_nets, activation=F.elu, use_batch_norm=True)
    layers = [
        layer
        for mask in ([1, 0, 1], [0, 1, 0])
        for layer in (
            glasflow_transforms.RandomPermutation(DIM),
            glasflow_transforms.LULinear(DIM),
            glasflow_transforms.PiecewiseRationalQuadraticCouplingTransform(mask, net, **SPLINE),
        )
    ]
    return GlasflowFlow(
        glasflow_transforms.CompositeTransform(layers),
        glasflow.nflows.distributions.StandardNormal([DIM]),
    )


# Each runs as one kernel.
WHOLE = {
    "zuko MAF": lambda: zuko.flows.MAF(DIM, CONTEXT, randperm=True, **SMALL),
    "zuko NSF": lambda: zuko.flows.NSF(DIM, CONTEXT, bins=4, slope=1e-2, passes=2, **SMALL),
    "zuko NCSF": lambda: zuko.flows.NCSF(DIM, CONTEXT, bins=4, **SMALL),
    "zuko residual": lambda: zuko.flows.MAF(DIM, residual=True, activation=nn.ELU, **SMALL),
    "zuko RealNVP": lambda: zuko.flows.RealNVP(DIM, CONTEXT, randmask=True, **SMALL),
    "zuko mixed": lambda: zuko_flow(
        UnconditionalTransform(
            torch.distributions.AffineTransform, torch.ones(DIM), torch.ones(())
        ),
        zuko_layer(adjacency=[[1, 0, 1], [1, 1, 0], [0, 0, 1]], activation=nn.SiLU).inv,
        UnconditionalTransform(
            zuko.transforms.PermutationTransform, torch.tensor([2, 0, 1]), buffer=True
        ),
        zuko.lazy.LazyComposedTransform(
            UnconditionalTransform(zuko.transforms.LULinearTransform, torch.eye(DIM)),
            zuko.flows.GeneralCouplingTransform(DIM, CONTEXT, **ZUKO_SPLINE),
        ).inv,
        zuko.flows.ElementWiseTransform(DIM, CONTEXT, zuko.transforms.AdditiveTransform, [()]),
    ),
    "zuko unconditional": lambda: zuko_flow(
        zuko.flows.ElementWiseTransform(DIM, **ZUKO_SPLINE),
        zuko.flows.ElementWiseTransform(DIM),
        zuko.flows.GeneralCouplingTransform(
            DIM, univariate=zuko.flows.spline.CircularRQSTransform, shapes=ZUKO_SPLINE["shapes"]
        ),
    ),
    "nflows autoregressive": lambda: nflows_flow(
        transforms.PointwiseAffineTransform(torch.randn(DIM), 1.5),
        maf_layer(use_residual_blocks=False, random_mask=True, activation=torch.tanh),
        transforms.ReversePermutation(DIM),
        transforms.InverseTransform(maf_layer(activation=nn.LeakyReLU(0.2))),
        transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
            DIM, 6, CONTEXT, **SPLINE
        ),
    ),
    "nflows couplings": lambda: nflows_flow(
        transforms.ActNorm(DIM).eval(),
        spline_layer(apply_unconditional_transform=True),
        transforms.CompositeTransform(
            [transforms.RandomPermutation(DIM), transforms.LULinear(DIM)]
        ),
        transforms.AffineCouplingTransform([0, 1, 1], resnet(activation=F.gelu)),
        transforms.IdentityTransform(),
        batch_norm_that_has_trained(),
        transforms.AdditiveCouplingTransform([1, 0, 0], resnet()),
        transforms.PiecewiseRationalQuadraticCDF([DIM], **SPLINE),
    ),
    "glasflow RealNVP": lambda: glasflow_flow(glasflow.RealNVP, linear_transform="lu"),
    "glasflow log scale": lambda: glasflow_flow(glasflow.RealNVP, scale_activation="log2.5"),
    "glasflow nflows scale": lambda: glasflow_flow(glasflow.RealNVP, scale_activation="nflows"),
    "glasflow NSF": lambda: glasflow_flow(glasflow.CouplingNSF, num_bins=4),
    "glasflow MAF": lambda: glasflow_flow(glasflow.flows.MaskedAffineAutoregressiveFlow),
    "normflows affine": lambda: normflows_flow(
        nf.flows.MaskedAffineFlow(torch.tensor([1, 0, 1]), mlp(3, 3), mlp(3, 3, leaky=0.1)),
        nf.flows.MaskedAffineFlow(torch.tensor([0.0, 1, 0]), s=mlp(3, 3)),
        nf.flows.AffineCouplingBlock(mlp(2, 2)),
        nf.flows.Permute(DIM, "swap"),
        nf.flows.AffineCouplingBlock(mlp(1, 4), scale_map="sigmoid", split_mode="channel_inv"),
        nf.flows.Reverse(nf.flows.AffineCouplingBlock(mlp(2, 2), scale_map="sigmoid_inv")),
        nf.flows.AffineCouplingBlock(mlp(2, 1), scale=False),
        nf.flows.AffineConstFlow(DIM, shift=False),
    ),
    "normflows conditional": lambda: conditional_normflows_flow(
        nf.flows.CoupledRationalQuadraticSpline(DIM, 1, 6, CONTEXT, num_bins=4),
        nf.flows.LULinearPermute(DIM),
        nf.flows.AutoregressiveRationalQuadraticSpline(DIM, 1, 6, CONTEXT, 4, permute_mask=True),
        nf.flows.Permute(DIM),
        nf.flows.MaskedAffineAutoregressive(DIM, 6, CONTEXT, 1),
    ),
}

# Each has a part that stays in torch, and explain gives this reason.
IN_PART = {
    "it has batch norm": dingo_flow,
    "dropout is active": lambda: nflows_flow(maf_layer(dropout_probability=0.3), spline_layer()),
    "LayerNorm is unknown": lambda: zuko.flows.NICE(DIM, CONTEXT, normalize=True, **SMALL),
    "ReLU works in place": lambda: nflows_flow(spline_layer(resnet(activation=nn.ReLU(True)))),
    "Softsign is unknown": lambda: zuko.flows.NCSF(DIM, bins=4, activation=nn.Softsign, **SMALL),
    "does not end in a linear layer": lambda: normflows_flow(
        nf.flows.MaskedAffineFlow(torch.tensor([1.0, 0, 0]), mlp(3, 3), mlp(3, 3, output_fn="tanh"))
    ),
    "LogTanh is unknown": lambda: nflows_flow(maf_layer(), transforms.LogTanh(), maf_layer()),
    "Planar is unknown": lambda: normflows_flow(
        nf.flows.Planar(DIM, act="leaky_relu"), nf.flows.AffineCouplingBlock(mlp(2, 2))
    ),
    "SoftclipTransform is unknown": lambda: zuko_flow(
        zuko_layer(), UnconditionalTransform(zuko.transforms.SoftclipTransform, 30.0), zuko_layer()
    ),
    "its scale_activation is unknown": lambda: glasflow_flow(
        glasflow.RealNVP, scale_activation=lambda x: x.exp().clamp(max=50), linear_transform="lu"
    ),
}


ONE_OF_EACH = ["zuko MAF", "nflows autoregressive", "normflows conditional"]
each_library = pytest.mark.parametrize("name", ONE_OF_EACH)


@pytest.fixture(autouse=True)
def formula_on_the_cpu(monkeypatch):
    """CPU tensors would run the library's code. The kernel's formula tests the descriptions."""
    monkeypatch.setattr("models.flows.libraries.known.runs_kernels", lambda tensor: True)


def pair(make, device="cpu", dtype=torch.float64):
    """A flow with random weights, and a fused copy."""
    original = make().to(device, dtype)
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return original, models.fuse_flow(copy.deepcopy(original))


def first(flow, test):
    return next(module for module in flow.modules() if test(module))


def masked(flow):
    return first(flow, lambda module: isinstance(module, nn.Linear) and hasattr(module, "mask"))


def inputs_for(flow, rows=5):
    """Rows of data, some in a spline's tails, and of context if the flow takes one."""
    weight = next(flow.parameters())
    x, context = (1.5 * torch.randn(rows, size).to(weight) for size in (DIM, CONTEXT))
    takes_context = "no context" not in models.explain(flow).partition("\n")[0]
    return x.requires_grad_(), context.requires_grad_() if takes_context else None


def log_prob(flow, x, context):
    if isinstance(flow, zuko.flows.Flow):
        return flow(context).log_prob(x)
    return flow.log_prob(x) if context is None else flow.log_prob(x, context)


def draws(flow, context):
    """Samples by each of the library's ways."""
    if isinstance(flow, zuko.flows.Flow):
        return [flow(context).rsample((2,)), *flow(context).rsample_and_log_prob((2,))]
    if isinstance(flow, nf.NormalizingFlow):
        return list(flow.sample(4) if context is None else flow.sample(len(context), context))
    # nflows draws its noise in the default dtype.
    before = torch.get_default_dtype()
    torch.set_default_dtype(context.dtype)
    try:
        count = len(context) if isinstance(flow, glasflow.flows.base.Flow) else 2
        return [flow.sample(count, context), *flow.sample_and_log_prob(count, context)]
    finally:
        torch.set_default_dtype(before)


def outcome(flow, x, context, samples=True):
    """Results, gradients, buffers, and the next random number."""
    torch.manual_seed(1)
    results = [log_prob(flow, x, context), *(draws(flow, context) if samples else ())]
    loss = sum((result * torch.randn_like(result.double())).sum() for result in results)
    leaves = [leaf for leaf in (x, context, *flow.parameters()) if leaf is not None]
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
    return results, gradients, list(flow.buffers()), torch.rand(1, device=x.device)


def assert_same(fused, original, inputs=None, **options):
    inputs = inputs or inputs_for(original)
    ours, theirs = (outcome(flow, *inputs, **options) for flow in (fused, original))
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)
