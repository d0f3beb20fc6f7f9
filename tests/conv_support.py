"""Helpers for the tests of how `fuse` poses convs."""

import copy

import torch
from torch import nn

from bridge.fuser.convs import tuning

NON_FINITE = (torch.inf, -torch.inf, torch.nan)


def choose_by(monkeypatch, choose):
    """Each conv takes `choose(region)`, and nothing is measured."""
    monkeypatch.setattr(tuning, "choose", lambda region, _: choose(region))


def names(launches):
    return {launch.name.partition("<")[0] for launch in launches}


def random_conv(rng, groups=1):
    """A layer and an input that fits it. Both hold small numbers, so that every sum is exact."""
    rank = rng.choice([1, 2, 2, 3, 3])
    kernel, stride, padding, dilation, sizes = (
        rng.choices(values, k=rank)
        for values in [(1, 2, 3, 4, 5), (1, 1, 2, 3), (0, 0, 1, 3), (1, 1, 1, 2), (1, 3, 4, 8, 9)]
    )
    inputs = rng.choice([1, 3, 4, 20] if groups == 1 else [1, 3])
    channels = groups * inputs, groups * rng.choice([1, 2, 4])
    if rng.random() < 0.5:
        extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
        kind, settings = "ConvTranspose", (stride, padding, extra)
    else:
        kind, settings = "Conv", (1, "same") if rng.random() < 0.2 else (stride, padding)
    make = getattr(nn, f"{kind}{rank}d")
    layer = with_exact_numbers(make(*channels, kernel, *settings, dilation=dilation, groups=groups))
    x = torch.empty(rng.choice([1, 3]), channels[0], *sizes).random_(-3, 4)
    try:
        fits = copy.deepcopy(layer).double()(x.double()).numel()
    except RuntimeError:
        fits = False
    return (layer, x) if fits else random_conv(rng, groups)


def with_exact_numbers(layer):
    with torch.no_grad():
        layer.weight.random_(1, 4).mul_(layer.weight.clone().random_(2) - 0.5)
        layer.bias.random_(4)
    return layer


def spoil(rng, tensor):
    """Put up to two infinities or NaNs into it."""
    for value in rng.sample(NON_FINITE, rng.randrange(3)):
        tensor[tuple(map(rng.randrange, tensor.shape))] = value
    return tensor


def in_float64(module):
    """On the CPU, where no algorithm spreads a NaN."""
    return copy.deepcopy(module).cpu().double()


def assert_exact(found, expected, message):
    """Some of cuDNN's algorithms round even integers."""
    torch.testing.assert_close(
        found.cpu(), expected.float(), rtol=0, atol=0.01, equal_nan=True, msg=message
    )
