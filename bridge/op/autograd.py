"""An op's autograd node: what it keeps, and how it finds the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bridge.internals import (
    is_batched,
    keeps_graph,
    needs_formula,
    plain_apply,
    saved_tensor_hooks,
)
from bridge.modes import state
from cupy_kernels.runtime.device import standing_for

if TYPE_CHECKING:
    from .base import Op

Gradients = Sequence[Tensor | None]


def keep(
    ctx: Any, op: Op, options: Sequence[Any], tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """Note in ``ctx`` all that `gradients` needs."""
    ctx.op, ctx.options, ctx.device = op, options, tensors[0].device
    ctx.card = state.card
    ctx.results = [(result.shape, result.dtype) for result in outputs[: op.results]]
    ctx.is_shared = saved_tensor_hooks() is not None
    ctx.set_materialize_grads(False)
    if op.reads is not None:
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in tensors]
        tensors = [tensors[index] for index in op.reads]
    kept = outputs[op.results :] if op.kept is None else [outputs[index] for index in op.kept]
    ctx.saves = bool(tensors or kept)
    ctx.save_for_backward(*tensors, *kept)


def _saved(ctx: Any) -> Sequence[Tensor]:
    """As in torch, a node that keeps nothing can run backward any number of times."""
    return ctx.saved_tensors if ctx.saves else ()


def gradients(
    ctx: Any, needs: tuple[bool, ...], given: Gradients, traced: bool = False
) -> Gradients:
    """Each input's gradient: from the kernels if they can give it, and else from the formula."""
    if ctx.card != state.card:  # Backward runs on the card that forward emulated.
        with standing_for(ctx.card):
            return gradients(ctx, needs, given, traced)
    op, saved = ctx.op, _saved(ctx)
    count = len(needs if op.reads is None else op.reads)
    tensors, kept = saved[:count], saved[count:]
    grads = [
        _filled(ctx, like, 0) if grad is None else grad.resolve_neg()
        for grad, like in zip(given, ctx.results, strict=True)
    ]
    if unused := [index for index, grad in enumerate(given) if grad is None]:
        op = op.without(tuple(unused))
    reached = op.reached(needs, given)
    is_watched = torch.is_grad_enabled() or any(map(is_batched, grads)) or needs_formula()
    if reached is None or (is_watched and op.formula):
        ctx.is_shared = True  # The graph of a second derivative reads the saved tensors too.
        return by_formula(ctx, needs, given)
    if op.wants_shapes:
        tensors = _all_inputs(ctx, tensors)
    if traced or is_watched:
        return op.traced_backward(tensors, ctx.options, kept, grads, reached)
    last_use = not (ctx.is_shared or keeps_graph())
    return op.launch_backward(tensors, ctx.options, kept, grads, reached, last_use)


def by_formula(ctx: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
    """The gradients from the op's formula. In grad mode they are differentiable."""
    create_graph, saved = torch.is_grad_enabled(), _saved(ctx)
    tensors = saved[: len(needs)] if ctx.op.reads is None else _all_inputs(ctx, saved)
    with torch.enable_grad():
        # Fresh views keep the derivatives partial when one input was computed from another.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        for tensor, need in zip(inputs, needs, strict=True):
            if need:
                tensor.requires_grad_()
        results = ctx.op.in_torch(inputs, ctx.options)
    return differentiate(results, grads, inputs, needs, create_graph)


def differentiate(
    results: Sequence[Tensor],
    grads: Gradients,
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    create_graph: bool,
) -> list[Tensor | None]:
    """``torch.autograd.grad``, for any results with or without a gradient, and the ``needs``."""
    pairs = [
        (y, g) for y, g in zip(results, grads, strict=True) if g is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, upstream = zip(*pairs, strict=True)
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]


def _all_inputs(ctx: Any, saved: Sequence[Tensor]) -> list[Tensor]:
    """Ones stand in for the inputs that were not saved, since no gradient depends on them."""
    read = dict(zip(ctx.op.reads, saved, strict=False))
    return [read[i] if i in read else _filled(ctx, like, 1) for i, like in enumerate(ctx.inputs)]


def _filled(ctx: Any, like: tuple[torch.Size, torch.dtype], value: int) -> Tensor:
    """It takes no memory."""
    return torch.full((), value, dtype=like[1], device=ctx.device).expand(like[0])


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, options: Sequence[Any], *tensors: Tensor) -> Any:
        outputs = op.launch(tensors, options, True)
        keep(ctx, op, options, tensors, outputs)
        if constants := op.constants(ctx.needs_input_grad[2:]):
            ctx.mark_non_differentiable(*[outputs[index] for index in constants])
        return tuple(outputs[: op.results])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, ctx.needs_input_grad[2:], grads)


apply = plain_apply(_Launch)
