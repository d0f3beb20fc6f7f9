"""A fused module does what its forward does, however that is written."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import queue
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_same, check_fused, conv, net, randn, steps
from torch import nn

import models


def twins(function, **parts):
    """A fused module, and an unfused copy with state of its own."""
    module = net(function, **parts)
    return models.fuse(module), copy.deepcopy(module)


def assert_runs_alike(function, *, whole, **parts):
    """Three calls on both sides, from the same seeds. `whole`: the forward is one graph."""
    fused, eager = twins(function, conv=nn.Sequential(conv(), nn.Softsign()), **parts)
    for seed, size in enumerate((6, 6, 7)):
        x = randn(2, 3, size, size)
        results = []
        for side in (fused, eager):
            torch.manual_seed(seed)
            random.seed(seed)
            results.append(side(x))
        assert_same(*results)
        assert results[0].requires_grad == results[1].requires_grad
    chains, in_torch = steps(eager, x)
    assert chains
    assert whole != any("fused one by one" in line for line in in_torch), in_torch
    return fused, eager


def branches_on_shapes(m, x):
    assert x.dim() == 4, f"expected 4 dims, got {x.dim()}"
    x = m.conv(x)
    *_, width = x.shape
    x = x.relu() if width % 2 else x.tanh()
    return sum(x[:, channel] for channel in range(x.size(1))) / len(x)


def branches_on_types(m, x):
    x = m.conv(x)
    x = x * 2 if isinstance(x, torch.Tensor) and torch.is_tensor(x) else x
    return x.clamp(min=torch.finfo(x.dtype).eps) if x.dtype is torch.float32 else x


def writes_through_an_alias(m, x):
    y = m.conv(x)
    kept = y
    y += 1
    y.relu_()
    return kept * 2


def writes_through_a_view(m, x):
    y = m.conv(x)
    before = y * 3
    y[:, :2].relu_()
    y.view(-1).mul_(2)
    y[:, 3] = 0
    return y + before.detach()


def writes_under_a_view(m, x):
    y = m.conv(x)
    flat = y.flatten(2)
    y.tanh_()
    return flat + 1


def writes_to_out(m, x):
    y = m.conv(x).detach()
    torch.add(y, 1, out=y)
    return y * 2


def without_gradients(m, x):
    with torch.no_grad():
        return (m.conv(x) * 2).relu_()


def writes_without_gradients(m, x):
    y = m.conv(x)
    with torch.no_grad():
        y.mul_(2)
    return y


def branches_after_an_unknown_op(m, x):
    y = m.conv(x).sort(1)[0][:, :3]
    return y / math.sqrt(y.shape[1]) if y.requires_grad else y


def handles_a_missing_key(m, x):
    try:
        with torch.no_grad():
            return m.conv(x) * {}["gain"]
    except (KeyError, AttributeError):
        return m.conv(x)
    finally:
        x = None


WHOLE = {
    "no_grad": without_gradients,
    "write under no_grad": writes_without_gradients,
    "shapes of unknown ops": branches_after_an_unknown_op,
    "NumPy numbers": lambda m, x: (np.sqrt(2) * m.conv(x)).sum(np.int64(1)) / np.sqrt(x.size(2)),
    "shapes": branches_on_shapes,
    "item": lambda m, x: m.conv(x) * x.max().item(),
    "type": lambda m, x: m.conv(x) * (2 if type(x) is torch.Tensor and not callable(x) else 3),
    "errors that fake tensors foresee": handles_a_missing_key,
    "types": branches_on_types,
    "alias": writes_through_an_alias,
    "through a view": writes_through_a_view,
    "under a view": writes_under_a_view,
    "out": writes_to_out,
    "noise": lambda m, x: m.conv(x).relu() + torch.randn(4, 1, 1, device=PLACE),
    "dropout": lambda m, x: F.dropout(m.conv(x).relu(), 0.5).tanh() + F.dropout2d(m.conv(x), 0.5),
    "dropout in place": lambda m, x: F.dropout(m.conv(x) * 2, 0.5, inplace=True).relu(),
    "new layer": lambda m, x: nn.ReLU()(m.conv(x)),
    "indices": lambda m, x: (lambda top: top.values + top.indices)(m.conv(x).max(1)),
    "unknown": lambda m, x: m.conv(x).relu().cumsum(1).sort(2)[0].tanh(),
    "mask": lambda m, x: (lambda y: y[y > 0].tanh())(m.conv(x)),
    "integers": lambda m, x: m.conv(x) * (torch.arange(4, device=PLACE) + 1).view(4, 1, 1),
    "uneven pool": lambda m, x: F.adaptive_avg_pool2d(m.conv(x).relu(), 3) * 2,
}


@pytest.mark.parametrize("name", WHOLE)
def test_forwards_that_trace_whole(name):
    assert_runs_alike(WHOLE[name], whole=True)


def counts_its_calls(m, x):
    m.calls += 1
    m.last = m.conv(x)
    return m.last * m.calls


def swallows_errors(m, x):
    try:
        scale = float(x.detach().mean())
    except Exception:
        scale = 0.0
    return m.conv(x) * scale


@functools.cache
def cached_noise(size):
    return torch.randn(size, device=PLACE)


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


def falls_back_on_an_error(m, x):
    try:
        scale = torch.linalg.cholesky(-x.new_ones(1, 1))
    except (KeyError, torch.linalg.LinAlgError):
        scale = 2
    return m.conv(x) * scale


def suppresses_an_error(m, x):
    scale = 2
    with contextlib.suppress(RuntimeError):
        scale = torch.linalg.cholesky(-x.new_ones(1, 1))
    return m.conv(x) * scale


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except:  # noqa: E722
        return


def forgives_an_error(m, x):
    scale = 2
    with forgiving():
        scale = torch.linalg.cholesky(-x.new_ones(1, 1))
    return m.conv(x) * scale


BY_CHILDREN = {
    "values": lambda m, x: m.conv(x) if x.sum() > 0 else -m.conv(x),
    "except": swallows_errors,
    "named error": falls_back_on_an_error,
    "suppress": suppresses_an_error,
    "handler in a context manager": forgives_an_error,
    "cache": lambda m, x: m.conv(x) + cached_noise(1),
    "function": lambda m, x: Negated.apply(m.conv(x)),
    "logging": lambda m, x: logging.getLogger("user").info("called") or m.conv(x),
}


@pytest.mark.parametrize("name", BY_CHILDREN)
def test_forwards_that_fuse_child_by_child(name):
    with pytest.warns(UserWarning, match="the forward of Net runs in eager torch") as caught:
        eager = assert_runs_alike(BY_CHILDREN[name], whole=False)[1]
    assert sum("fuse:" in str(warning.message) for warning in caught) == 1
    with pytest.raises(models.FusionError, match=r"the forward of Net|no kernel"):
        models.fuse(eager, strict=True)(randn(2, 3, 6, 6))


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize(
    "function",
    [
        counts_its_calls,
        lambda m, x: m.conv(x) * random.random(),
        lambda m, x: m.conv(x) * np.random.uniform(),
        lambda m, x: m.conv(x) * next(m.scales),
        lambda m, x: m.conv(x) * len(m.seen.append(x) or m.seen),
        lambda m, x: m.conv(x) * torch.Tensor([1.0]).add_(1).to(PLACE),
    ],
)
def test_python_state_moves_as_in_eager(function):
    fused, eager = twins(function, conv=conv(), calls=0, scales=iter(range(1, 99)), seen=[])
    for seed in range(10):
        x, results = randn(2, 3, 6, 6), []
        for side in (fused, eager):
            random.seed(seed), np.random.seed(seed)
            results.append(side(x))
        assert_same(*results)
    assert (fused.calls, len(fused.seen)) == (eager.calls, len(eager.seen))


def test_one_tensor_given_twice_is_seen_as_one():
    fused, eager = twins(lambda m, x, y: x.relu_() * 2 if x is y else x.relu_() - y)
    for make in (lambda x: (x, x), lambda x: (x, x.clone()), lambda x: (x, x[:])):
        x = randn(5)
        assert_same(fused(*make(x.clone())), eager(*make(x.clone())))


def test_autocast_inside_a_forward_is_honoured():
    def forward(m, x):
        with torch.autocast(PLACE, torch.bfloat16):
            return m.conv(x)

    assert models.fuse(net(forward, conv=conv()))(randn(2, 3, 6, 6)).dtype == torch.bfloat16


def test_a_forward_prints_once_for_each_call(capsys):
    fused = models.fuse(net(lambda m, x: print("called") or x + 1))
    fused(fused(randn(2)))
    assert capsys.readouterr().out == "called\n" * 2


def test_a_childs_write_in_place_reaches_its_untraceable_parent():
    def forward(m, x):
        y = m.conv(x)
        if y.sum() != 0:
            m.relu(y)
        return y

    assert_runs_alike(forward, whole=False, relu=nn.ReLU(inplace=True))


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x.relu_() + 1, lambda m, x: x.view(-1).mul_(2), lambda m, x: x.cumsum_(0) * 2],
)
def test_a_write_to_an_input_takes_place(function):
    module, x = net(function), randn(3, 4)
    theirs = x.clone()
    assert_same([models.fuse(module)(x), x], [module(theirs), theirs])


def test_strict_lets_a_first_layer_write_to_the_input():
    x = randn(3, 4)
    models.fuse(nn.Sequential(nn.ReLU(inplace=True), nn.Tanh()), strict=True)(x)
    assert x.min() == 0


def test_results_alias_each_other_as_in_eager():
    def forward(m, x):
        y = m.conv(x).relu()
        return y, y.view(-1), y, y.clone(), x

    x = randn(2, 3, 6, 6)
    y, flat, again, clone, given = check_fused(net(forward, conv=conv()), x)(x)
    assert again is y and given is x
    assert flat.data_ptr() == y.data_ptr() != clone.data_ptr()


def test_a_buffer_is_updated_once_for_each_call():
    def forward(m, x):
        m.total += x.mean()
        return x + m.total

    fused, eager = twins(forward, total=nn.Buffer(torch.zeros(())))
    for x in randn(3, 5):
        assert_same(fused(x), eager(x))


def test_a_norm_used_twice_or_not_at_all_keeps_its_statistics():
    def forward(m, x):
        old = m.norm.running_mean * 1
        m.unused(x)
        return m.norm(m.norm(x).relu() + 1) + (m.norm.running_mean + old).view(3, 1, 1)

    module = net(forward, norm=nn.BatchNorm2d(3), unused=nn.BatchNorm2d(3))
    check_fused(module, randn(2, 3, 4, 4))


def test_nested_arguments_keywords_and_results():
    def forward(m, x, pair, *, scale=1.0, extra=None):
        y = (x + pair[0] * pair[1]["b"]) * scale
        return {
            "y": y if extra is None else y + extra,
            "rest": [None, x.shape, (x.size(0), "text")],
        }

    fused, eager = twins(forward)
    x, pair = randn(2, 3), (randn(3), {"b": randn(2, 1)})
    for keywords in ({}, {"scale": 2.0}, {"scale": 3}, {"extra": x}, {"extra": 5.0}, {}):
        assert_same(fused(x, pair, **keywords), eager(x, pair, **keywords))


def test_a_list_argument_that_is_changed_and_a_result_of_any_class():
    result = dataclasses.make_dataclass("Result", ["y"])
    fused, eager = twins(lambda m, x, skips: m.conv(x + skips.pop()), conv=conv())
    x, skips = randn(2, 3, 6, 6), [randn(6), randn(6)]
    expected = eager(x, skips.copy())
    assert_same(fused(x, skips), expected)
    assert len(skips) == 1
    fused, eager = twins(lambda m, x: result(m.conv(x)), conv=conv())
    assert_same(fused(x).y, eager(x).y)


def test_a_users_function_is_not_taken_for_torchs_of_the_same_name():
    class ReLU(nn.ReLU):
        def forward(self, x):
            return super().forward(x) - 1

    check_fused(net(lambda m, x: m.act(x), act=ReLU()), randn(2, 5))


def test_fused_modules_nest():
    inner = models.fuse(nn.Sequential(conv(), nn.ReLU()))
    outer = nn.Sequential(inner, nn.Tanh()).to(PLACE)
    check_fused(outer, x := randn(2, 3, 6, 6))
    assert steps(outer, x)[0][-1].startswith("bias > relu > tanh")


def test_tracing_leaves_other_threads_alone():
    other, seen = nn.Tanh(), queue.SimpleQueue()

    def forward(m, x):
        thread = threading.Thread(target=lambda: seen.put(other(torch.zeros(1))))
        thread.start()
        thread.join()
        return x + 1

    models.fuse(net(forward))(randn(2))
    assert type(seen.get_nowait()) is torch.Tensor
