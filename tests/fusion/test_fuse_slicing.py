"""A large conv whose output is at once reduced runs in halves, and only where that is right."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import channels_last, check_fused, conv, net, randn, steps
from support import much_gpu_memory
from torch import nn

import models
from benchmarks.blocks_measure import peak_bytes

PER_SAMPLE = {
    "pool": lambda m, x: F.avg_pool2d(m.conv(x.tanh()), 4).sigmoid() * m.scale,
    "two results": lambda m, x: ((y := m.conv(x)).amax((2, 3)), y.flatten(1).sum(1) + 1),
    "transposed result": lambda m, x: m.conv(x).mean(1).mT * 2,
}
OTHERS = {
    "over the batch": lambda m, x: m.conv(x).sum((0, 1)),
    "batch norm": lambda m, x: m.norm(m.conv(x).mean((2, 3))),
    "samples mixed": lambda m, x: m.conv(x).mean((2, 3)).T.reshape(5, -1) * 2,
    "a row for each sample": lambda m, x: m.conv(x).mean((2, 3)) + m.rows,
    "samples along a row": lambda m, x: m.conv(x).mean((1, 2, 3)) * m.square,
    "input centred": lambda m, x: m.conv(x - x.mean(0)).mean(1),
    "input read again": lambda m, x: m.conv(x).mean((1, 2, 3)) + x.sum((1, 2, 3)),
    "output kept": lambda m, x: ((y := m.conv(x)).mean(1), y),
}


@pytest.mark.parametrize("name", [*PER_SAMPLE, *OTHERS])
def test_only_chains_that_keep_samples_apart_are_halved(name, monkeypatch):
    monkeypatch.setattr("bridge.fuser.convs.slicing.LARGE", 0)
    parts = {"scale": (32, 1, 1), "rows": (5, 32), "square": (5, 5), "norm": nn.BatchNorm1d(32)}
    module, x = net((PER_SAMPLE | OTHERS)[name], conv=conv(32), **parts), randn(5, 3, 10, 10)
    check_fused(module, x)
    check_fused(module, channels_last(x))
    with torch.no_grad():
        halves = sum("half of the batch" in line for line in steps(module, x)[1])
    assert halves == (2 if name in PER_SAMPLE else 0)


@pytest.mark.gpu
def test_peak_memory_is_below_eagers():
    module = nn.Sequential(nn.Conv2d(8, 64, 3), nn.AvgPool2d(8)).cuda()
    with much_gpu_memory(), torch.no_grad():
        x, fused = randn(32, 8, 258, 258), models.fuse(module, tune=False)
        assert peak_bytes(lambda: fused(x)) <= peak_bytes(lambda: module(x))
