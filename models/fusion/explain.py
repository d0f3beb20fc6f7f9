"""Say what a fused module runs in which kernel, and what stays in torch and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bridge.fuser.call import fused_call_of
from bridge.fuser.explain import report

from ..flows.explain import explain_own_flows
from ..flows.libraries.fuse_flow import explain_flows, is_fused_flow
from .fuse import check_fusable, fuse


def explain(module: Any, /, *inputs: Any, source: bool = False, **keywords: Any) -> str:
    """The plan of ``fuse(module)`` for these inputs, one line for each step.

    The module runs once, so its hooks fire. Its buffers, its attributes, the
    inputs and the random generators are left as they were.

    For a flow, or a module that holds one, give no inputs: nothing runs, and
    the text says which of its layers run in which kernel, and why.

    Args:
        module: a module, a function or a bound method, fused or not.
        source: also show the CUDA source of each generated kernel.
    """
    check_fusable("explain", module)
    may_be_flow = is_fused_flow(module) or (
        isinstance(module, nn.Module) and not inputs and not keywords
    )
    if may_be_flow and (flows := f"{explain_flows(module)}\n{explain_own_flows(module)}".strip()):
        return flows
    call = fused_call_of(getattr(module, "forward", module))
    if call is None:
        return explain(fuse(module), *inputs, source=source, **keywords)
    function, bound = call.target()
    title = type(bound[0]).__name__ if bound else getattr(function, "__name__", "function")
    args, kwargs = pytree.tree_map_only(Tensor, _copy, (inputs, keywords))
    owner = nn.ModuleList(m for m in (*bound, *inputs) if isinstance(m, nn.Module))
    tensors = [*pytree.tree_leaves((args, kwargs)), *owner.parameters()]
    devices = {t.device for t in tensors if isinstance(t, Tensor) and t.is_cuda}
    with torch.random.fork_rng(devices), _state_kept(owner), report.taken(source) as lines:
        module(*args, **kwargs)
    return "\n".join([f"{title}:", *lines])


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


@contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    """A lazy layer does get its weights."""
    tables = [vars(m) for m in module.modules() if not hasattr(m, "_initialize_hook")]
    tables += [value for table in tables for value in table.values() if type(value) in (dict, list)]
    contents = [table.copy() for table in tables]
    buffers = [(b, b.clone()) for b in module.buffers() if not nn.parameter.is_lazy(b)]
    try:
        yield
    finally:
        for table, saved in zip(tables, contents, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(saved)
        for buffer, values in buffers:
            buffer.data.copy_(values)
