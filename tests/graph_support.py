"""What the tests of CUDA graphs share. Their reference is `graphs=False`."""

import copy

import torch
from fuse_support import randn
from torch import nn

import models

WARM = 3


def network(*more):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), *more),
        *(nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 5)),
    ).cuda()


def images(batch=4, **options):
    return randn(batch, 3, 8, 8, **options)


def train(side, x):
    side.zero_grad()
    y = side(x)
    y.sin().sum().backward()
    return [y.detach(), *(p.grad for p in side.parameters())]


def warm(side):
    for _ in range(WARM):
        train(side, images())
    side.zero_grad()


def both(module, program, **tolerance):
    """Runs `program(side)` with and without graphs, and compares all that it gives and leaves."""
    found = []
    for graphs in (True, False):
        side = models.fuse(copy.deepcopy(module), graphs=graphs)
        torch.manual_seed(1)
        found.append([program(side), dict(side.state_dict()), torch.cuda.get_rng_state()])
    torch.testing.assert_close(*found, **(tolerance or {"rtol": 1e-5, "atol": 1e-5}))
