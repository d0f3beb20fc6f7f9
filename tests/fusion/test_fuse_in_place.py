"""Backward writes a conv's gradient over its output, and only where nothing can tell."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import conv, net, randn
from support import much_gpu_memory
from torch import nn

import bridge
import models
from benchmarks.blocks_measure import peak_bytes

CHAINS = {
    "pointwise": lambda m, y: y.tanh(),
    "read for another gradient": lambda m, y: y * m.scale,
    "softmax": lambda m, y: y.softmax(1),
    "two passes": lambda m, y: F.silu(m.norm(y)),
    "overlapping pool": lambda m, y: F.max_pool2d(y.tanh(), 3, 2, 1),
    "not read by the kernels": lambda m, y: F.avg_pool2d(y, 2).tanh(),
}


def block(chain, device):
    parts = {"conv": conv(8), "scale": (8, 1, 1), "norm": nn.GroupNorm(2, 8)}
    module = net(lambda m, x: chain(m, m.conv(x)), device, **parts)
    return module, randn(3, 3, 25, 25, device=device, requires_grad=True)


def saved_conv_output(y):
    return next(tensor for tensor in y.grad_fn.saved_tensors if tensor.shape == (3, 8, 23, 23))


@pytest.mark.parametrize("name", CHAINS)
def test_only_the_last_backward_overwrites(name, device):
    module, x = block(CHAINS[name], device)
    fused = models.fuse(module, strict=True)
    y = fused(x)
    saved, upstream = saved_conv_output(y), torch.randn_like(y)
    before = saved.clone()
    retained = torch.autograd.grad(y, saved, upstream, retain_graph=True)[0]
    assert saved.equal(before)
    last = torch.autograd.grad(y, saved, upstream)[0]
    assert last.data_ptr() == saved.data_ptr() and last.equal(retained)
    bridge.check(fused, module, x, grad=True, repeatable=False)


@pytest.mark.parametrize(
    "chain",
    [lambda m, y: y.tanh() * y.mT, lambda m, y: y.tanh() * F.avg_pool2d(y, 3, 1, 1)],
    ids=["transposed", "in a window"],
)
def test_an_output_that_other_threads_read_keeps_its_values(chain, device):
    module, x = block(chain, device)
    bridge.check(models.fuse(module, strict=True), module, x, grad=True, repeatable=False)


def test_what_the_caller_holds_is_left_alone(device):
    layer, x = conv(8, bias=False), randn(3, 3, 25, 25, device=device)
    returning = net(lambda m, x: ((y := m.conv(x)), y.tanh()), device, conv=layer)
    returned, y = models.fuse(returning.to(memory_format=torch.channels_last))(x)

    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        watched = models.fuse(nn.Sequential(layer, nn.Tanh()))(x)
    held = [returned, *packed]
    before = [tensor.clone() for tensor in held]
    (y.sum() + watched.sum()).backward()
    torch.testing.assert_close(held, before, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_step_needs_no_memory_for_the_gradient():
    fused = models.fuse(nn.Sequential(nn.Conv2d(8, 64, 3), nn.Tanh()).cuda())
    with much_gpu_memory():
        x = randn(16, 8, 130, 130)
        size, held = fused(x).nbytes, torch.cuda.memory_allocated()
        y = fused(x)
        upstream = torch.randn_like(y)
        saved = max(y.grad_fn.saved_tensors, key=torch.numel)
        assert peak_bytes(lambda: torch.autograd.grad(y, saved, upstream)) - held < 3.5 * size
