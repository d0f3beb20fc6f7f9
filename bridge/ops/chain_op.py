"""A chain as a custom op, for torch.compile and other tracers. Its text is the op's argument."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.modes import emulate_if_cpu
from cupy_kernels.reductions.ir import serialize
from cupy_kernels.reductions.ir.nodes import Chain, Node, Output, dense_strides

from .chain_autograd import Training, constant_outputs, gradient_of
from .chain_formula import formula_backward
from .chain_launch import gradient_strides, kept_offsets, signature_of


def run_traced(key: str, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs the chain whose text is `key`. The op is functional, so updates happen after it."""
    count, updated, counters = _roles(key)
    needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    # Backward saves every argument, and must not see these change.
    inputs = [t.clone() if i in updated or i in counters else t for i, t in enumerate(tensors)]
    results = _forward(key, inputs, needs)
    for position, index in enumerate(updated):
        tensors[index].detach().copy_(results[count + position].detach())
    for index in counters:
        tensors[index].add_(1)
    return tuple(results[:count])


@torch.compiler.assume_constant_result
def _roles(key: str) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The number of outputs, and the indices of the updated inputs and of the counters."""
    chain = serialize.loads(key)
    updated = tuple(chain.inputs.index(target) for target, _ in chain.updates)
    return len(chain.outputs), updated, tuple(map(chain.inputs.index, chain.counters))


@functools.lru_cache(maxsize=1024)
def _functional(key: str) -> Chain:
    """The chain with its updates as further outputs."""
    chain = serialize.loads(key)
    updates = [
        Output(Node("detach", (node,), node.shape), target.dtype) for target, node in chain.updates
    ]
    return Chain(chain.inputs, (*chain.outputs, *updates), inherited_dtype=chain.compute_dtype)


@functools.lru_cache(maxsize=1024)
def _trainings(key: str) -> dict[object, Training]:
    return {}


def _training(key: str, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Training:
    known, signature = _trainings(key), (signature_of(tensors), *needs)
    if signature not in known:
        known[signature] = Training(_functional(key), tensors, needs, tensors[0].device)
    return known[signature]


@torch.library.custom_op("cupy_kernels::chain_forward", mutates_args=())
def _forward(key: str, tensors: list[Tensor], needs: list[bool]) -> list[Tensor]:
    with emulate_if_cpu(tensors[0]):
        return _training(key, tensors, needs).forward(tensors)


@_forward.register_fake
def _(key: str, tensors: list[Tensor], needs: list[bool]) -> list[Tensor]:
    chain, like = _functional(key), tensors[0]
    for tensor, node in zip(tensors, chain.inputs, strict=True):
        for size, expected in zip(tensor.shape, node.shape, strict=True):
            torch._check(size == expected)
    gradient = gradient_of(chain, tensors, needs)
    outputs = [
        like.new_empty_strided(
            n.shape, strides or dense_strides(n.shape), dtype=getattr(torch, name)
        )
        for n, name, strides in chain.outputs
    ]
    if gradient and gradient.kept:
        outputs.append(like.new_empty(kept_offsets(chain, gradient.kept)[-1], dtype=torch.uint8))
    return outputs


@torch.library.custom_op("cupy_kernels::chain_backward", mutates_args=())
def _backward(
    key: str, tensors: list[Tensor], needs: list[bool], kept: list[Tensor], grads: list[Tensor]
) -> list[Tensor]:
    training = _training(key, tensors, needs)
    with torch.no_grad():
        found = training.backward([tensors[index] for index in training.reads], kept, grads)
    return [grad for grad in found if grad is not None]


@_backward.register_fake
def _(
    key: str, tensors: list[Tensor], needs: list[bool], kept: list[Tensor], grads: list[Tensor]
) -> list[Tensor]:
    gradient = gradient_of(_functional(key), tensors, needs)
    assert gradient is not None
    reached = [tensors[index] for index in sorted(gradient.reached)]
    return [t.new_empty_strided(t.shape, gradient_strides(t)) for t in reached]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, tensors, ctx.needs = inputs
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    chain = _functional(ctx.key)
    kept = output[len(chain.outputs) :]
    ctx.mark_non_differentiable(*(output[i] for i in constant_outputs(chain, ctx.wanted)), *kept)
    ctx.save_for_backward(*tensors, *kept)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    chain, saved = _functional(ctx.key), list(ctx.saved_tensors)
    tensors, kept = saved[: len(chain.inputs)], saved[len(chain.inputs) :]
    grads = grads[: len(chain.outputs)]
    gradient = gradient_of(chain, tensors, ctx.needs)
    # An exported graph may be differentiated although it was traced without gradients.
    if gradient is None or torch.is_grad_enabled() or list(ctx.needs) != ctx.wanted:
        return None, formula_backward(chain, tensors, ctx.wanted, grads), None
    results = _backward(ctx.key, tensors, ctx.needs, kept, grads)
    found = dict(zip(sorted(gradient.reached), results, strict=True))
    return None, [found.get(index) for index in range(len(tensors))], None


_forward.register_autograd(_differentiate, setup_context=_keep)
