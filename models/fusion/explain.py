"""Say what a fused module runs in which kernel, and what stays in torch and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bridge.fuser.describe import describe
from bridge.fuser.runner import Runner
from bridge.fuser.watch import Watch

from .module import Fused


def explain(module: nn.Module, /, *inputs: Any, source: bool = False, **keywords: Any) -> str:
    """The plan of ``fuse(module)`` for these inputs, one line for each step.

    The module runs once, so its hooks fire. Its buffers, its attributes, the
    inputs and the random generators are left as they were.

    Args:
        module: a module, fused or not.
        source: also show the CUDA source of each generated kernel.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"explain takes a torch.nn.Module, not a {type(module).__name__}")
    original, tune = module, True
    if isinstance(module, Fused):
        original, tune = module._original, module._runner.tune
    lines = [f"{type(original).__name__}:"]
    runner = Runner(original, strict=False, tune=tune)
    runner.observe = lambda step, values: lines.extend(describe(step, values, source))
    args, kwargs = pytree.tree_map_only(Tensor, _copy, (inputs, keywords))
    devices = {
        t.device
        for t in (*pytree.tree_leaves((args, kwargs)), *module.parameters())
        if isinstance(t, Tensor) and t.is_cuda
    }
    with torch.random.fork_rng(devices), _state_kept(original):
        runner(args, kwargs)
    return "\n".join(lines)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


@contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    watch = Watch(module)
    buffers = [(b, b.clone()) for b in module.buffers() if not nn.parameter.is_lazy(b)]
    try:
        yield
    finally:
        if not watch.unchanged():
            watch.restore()
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
