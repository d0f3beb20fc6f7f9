"""A chain in a compiled or exported graph. The custom op's name holds all that makes it."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.modes import state
from bridge.op import custom_op
from bridge.op.base import Needs
from cupy_kernels.reductions.emit.plan import Layout
from cupy_kernels.reductions.ir import serialize
from cupy_kernels.reductions.ir.nodes import Chain, Node, Output, Shape

from .chain_launch import layout_of
from .chain_op import ChainOp


def run_traced(key: str, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs the chain whose text is `key`. The op is functional, so updates happen after it."""
    count, updated, counters = _roles(key)
    # Backward saves every argument, and must not see these change.
    inputs = [t.clone() if i in updated or i in counters else t for i, t in enumerate(tensors)]
    results = _call(key, inputs)
    for position, index in enumerate(updated):
        tensors[index].detach().copy_(results[count + position].detach())
    for index in counters:
        tensors[index].add_(1)
    return tuple(results[:count])


def _call(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    strides = tuple([tuple([operator.index(step) for step in t.stride()]) for t in tensors])
    needs = tuple([torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors])
    return custom_op.call(_name(key, strides, needs), tensors)


@torch.compiler.assume_constant_result
def _name(key: str, strides: tuple[Shape, ...], needs: Needs) -> str:
    return f"chain:{json.dumps([key, strides, needs])}"


@torch.compiler.assume_constant_result
def _roles(key: str) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The number of outputs, and the indices of the updated inputs and of the counters."""
    chain = serialize.loads(key)
    updated = tuple(chain.inputs.index(target) for target, _ in chain.updates)
    return len(chain.outputs), updated, tuple(map(chain.inputs.index, chain.counters))


class _TracedChain(ChainOp):
    """The chain with its updates as further outputs.

    An exported graph may meet other layouts than it was traced with, and be asked for other
    gradients. So inputs are brought to the traced layouts, and all are saved for the formula.
    """

    def __init__(self, text: str, device: torch.device) -> None:
        key, strides, needs = json.loads(text)
        chain = serialize.loads(key)
        updates = [Output(Node("detach", (n,), n.shape), old.dtype) for old, n in chain.updates]
        chain = Chain(chain.inputs, (*chain.outputs, *updates), inherited_dtype=chain.compute_dtype)
        self._layouts = [Layout(tuple(steps)) for steps in strides]
        super().__init__(chain, self._layouts, tuple(needs), device)
        self.name, self.reads = f"chain:{text}", None
        self.allocate, self.forward = self._allocate, self._forward

    def _allocate(self, tensors: Sequence[Tensor], options: Any, save: bool) -> list[Tensor]:
        for tensor, node in zip(tensors, self.chain.inputs, strict=True):
            if tensor.shape != node.shape or tensor.dtype != getattr(torch, node.dtype):
                raise ValueError(
                    f"expected {node.dtype} {node.shape}, got {tensor.dtype} {tensor.shape}"
                )
        return self.launcher.allocate(tensors)

    def _forward(self, tensors: Sequence[Tensor], options: Any, outputs: Sequence[Tensor]) -> None:
        self.launcher.launch(list(map(_conformed, tensors, self._layouts)), outputs)

    def _run_backward(self, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor | None]:
        assert self.gradient
        return super()._run_backward([tensors[index] for index in self.gradient.reads], *rest)


def _conformed(tensor: Tensor, layout: Layout) -> Tensor:
    if layout_of(tensor) == layout:
        return tensor
    distinct = tensor[tuple(slice(None if step else 1) for step in layout.strides)]
    copy = tensor.new_empty_strided(distinct.shape, layout.strides).copy_(distinct)
    return copy.expand(tensor.shape)


@functools.lru_cache(maxsize=1024)
def _planned(text: str, device: torch.device, card: str | None) -> _TracedChain:
    return _TracedChain(text, device)


custom_op.families["chain"] = lambda text, device: _planned(text, device, state.card)

# Programs that release 0.1.0 exported call this, and take one more result if they train.
torch.library.define(
    "cupy_kernels::chain_forward", "(str key, Tensor[] tensors, bool[] needs) -> Tensor[]"
)
torch.library.impl(
    "cupy_kernels::chain_forward",
    "CompositeImplicitAutograd",
    lambda key, tensors, needs: [*_call(key, tensors), torch.empty(0)],
)
