"""A posed conv at a large size, and on several threads. It has no gradient, so it is no family."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import much_gpu_memory
from torch import nn

import bridge
import models
from bridge.fuser.convs import tuning
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.variants import Variant

pytestmark = pytest.mark.gpu


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setattr(tuning, "choose", lambda *_: Choice(Variant("windows", 2)))
    layers = nn.ConvTranspose2d(16, 4, 3, 2, 1), nn.Tanh()
    return nn.Sequential(*layers).to("cuda", torch.bfloat16)


@torch.no_grad()
def test_past_two_to_the_31_elements(module):
    """The input, the cells, the posed result and the output all are. Each has an infinity."""
    period = torch.randn(3, 16, 64, 64, dtype=torch.bfloat16, device="cuda")
    period[2, 5, 63, 63] = torch.inf
    with much_gpu_memory():
        found = models.fuse(module)(period.repeat(11_400, 1, 1, 1))
        assert found.numel() > 2**31
        found = found.unflatten(0, (-1, 3))
        found = [found.amin(0), found.amax(0)]
    expected = module.cpu().double()(period.cpu().double()).cuda()
    bridge.check_tensors(found, [expected, expected])


def test_threads_on_their_own_streams(module):
    fused = torch.no_grad()(models.fuse(module).forward)
    inputs = torch.randn(4, 8, 16, 20, 20, dtype=torch.bfloat16, device="cuda")
    inputs[::2, 0, 0, 5, 5] = torch.inf  # Only some threads have results to mend.
    expected = [fused(x) for x in inputs]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all([fused(inputs[index]).equal(expected[index]) for _ in range(100)])

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(work, range(len(inputs))))
