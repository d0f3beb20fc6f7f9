"""Random programs that mix views, writes in place, convs and unknown ops do what eager does."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_alike, channels_last, randn
from torch import nn

import models

# Each takes the module and two earlier values. Those that do not fit their shapes are drawn again.
STATEMENTS = [
    *[lambda m, a, b: m.conv(a), lambda m, a, b: m.plain_conv(a)] * 2,
    *[lambda m, a, b: m.batch_norm(a), lambda m, a, b: m.group_norm(a)] * 2,
    *[lambda m, a, b: a + b, lambda m, a, b: a * b.sigmoid(), lambda m, a, b: a.tanh()] * 2,
    lambda m, a, b: a.mean(-1, keepdim=True),
    lambda m, a, b: a.softmax(1),
    # In channels_last, torch's own CUDA gradient of a padded average pool is wrong.
    lambda m, a, b: F.avg_pool2d(a.contiguous(), 3, 1, 1),
    lambda m, a, b: a.clone(),
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a.flatten(2),
    lambda m, a, b: a.reshape(b.shape),
    lambda m, a, b: a.transpose(-1, -2),
    lambda m, a, b: a[..., :1],
    lambda m, a, b: a.chunk(2, 0)[-1],
    lambda m, a, b: a[None].squeeze(0),
    lambda m, a, b: a.tanh_(),
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: a.add_(b.sigmoid()),
    lambda m, a, b: a.zero_(),
    lambda m, a, b: a.sin(),
    lambda m, a, b: a * (torch.ones_like(b).cumsum(-1) > 2).expand_as(a),
    lambda m, a, b: m.hooked(a),
    lambda m, a, b: m.linear(a),
    lambda m, a, b: F.dropout(a, 0.3),
    lambda m, a, b: torch.cat([a, b], 0),
    lambda m, a, b: F.pad(a, (1, 0))[..., :-1],
    lambda m, a, b: F.interpolate(a, size=b.shape[2:]),
]


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.plain_conv = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
        self.batch_norm = nn.BatchNorm2d(4, 0.1)
        # With weights, eager's backward crashes on the CPU for a detached channels_last input.
        self.group_norm = nn.GroupNorm(2, 4, 0.1, affine=False)
        self.linear, self.hooked = nn.Linear(5, 5), nn.Identity()
        self.hooked.register_forward_hook(lambda *_: None)
        self.lines, self.returned = [], [-1]

    def forward(self, x):
        values = [x]
        for statement, a, b in self.lines:
            values.append(STATEMENTS[statement](self, values[a], values[b]))
        return [values[index] for index in self.returned]


def draw_program(rng, x):
    program, length = Program().to(PLACE), rng.randint(3, 14)
    while len(program.lines) < length:
        earlier = range(len(program.lines) + 1)
        a = earlier[-1] if rng.random() < 0.6 else rng.choice(earlier)
        program.lines.append((rng.randrange(len(STATEMENTS)), a, rng.choice(earlier)))
        try:
            program(x.clone())
        except (RuntimeError, ValueError, IndexError):
            program.lines.pop()
    program.returned += rng.sample(range(1, length), rng.randint(0, 2))
    return program


def shared_memory(results):
    addresses = [y.untyped_storage().data_ptr() for y in results]
    return [a == b for a, b in itertools.combinations(addresses, 2)]


def gradients(side, x, results):
    loss = sum(y.cos().sum() for y in results)
    leaves = [x, *side.parameters()]
    return torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)


def is_differentiable(program, x):
    """Many writes in place are errors to autograd."""
    try:
        gradients(program, x, program(x.clone()))
    except RuntimeError:
        return False
    return True


def check_program(seed):
    rng = random.Random(seed)
    x = rng.choice([torch.clone, channels_last])(randn(2, 4, 5, 5, requires_grad=True))
    with torch.no_grad():
        program, before = draw_program(rng, x), x.clone()
    print(program.lines, program.returned)
    sides = models.fuse(copy.deepcopy(program)), program
    grad, results = is_differentiable(copy.deepcopy(program), x), []
    for side, given in zip(sides, (x, x.clone()), strict=True):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(grad):
            results.append(side(given))
    assert x.equal(before)
    assert_alike(*results)
    assert shared_memory(results[0]) == shared_memory(results[1])
    # The planning is under test, and its faults are not subtle. Accuracy has tests of its own.
    ours, eager = (
        [*map(torch.detach, y), *side.buffers()] for y, side in zip(results, sides, strict=True)
    )
    if grad:
        ours += gradients(sides[0], x, results[0])
        eager += gradients(sides[1], x, results[1])
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_programs(first, planning_only):
    for seed in range(first, first + 50):
        check_program(seed)
