"""Trains through a chain: forward keeps the small statistics, and backward is another chain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.modes import emulate_if_cpu
from bridge.op.base import needs_formula
from cupy_kernels.reductions.emit.plan import Layout
from cupy_kernels.reductions.ir.gradient import (
    Gradient,
    NoGradientKernel,
    dependents,
    differentiate,
)
from cupy_kernels.reductions.ir.nodes import Chain

from .chain_formula import formula_backward
from .chain_launch import (
    Launcher,
    Signature,
    expected_signature,
    gradient_strides,
    layout_of,
    signature_of,
)


class Training:
    """A chain's forward and backward kernels, for one layout and one set of wanted gradients.

    Backward may write a gradient over one of the inputs `private`, which only this chain holds.
    """

    def __init__(
        self,
        chain: Chain,
        tensors: Sequence[Tensor],
        needs: Sequence[bool],
        device: torch.device,
        private: Sequence[int] = (),
    ) -> None:
        self.chain, self.needs = chain, tuple(needs)
        self.gradient = gradient_of(chain, tensors, needs)
        keep = self.gradient.kept if self.gradient else []
        self.reads = self.gradient.reads if self.gradient else _used_inputs(chain)
        self.forward = Launcher(chain, list(map(layout_of, tensors)), device, keep)
        self.constant_outputs = constant_outputs(chain, needs)
        self._spare = [place for place, index in enumerate(self.reads) if index in private]
        self._backward: dict[tuple[Signature, bool], Launcher] = {}

    def backward(
        self,
        reads: Sequence[Tensor],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        last_use: bool = False,
    ) -> list[Tensor | None]:
        """Each input's gradient, or None. `last_use` says that nothing reads `reads` again."""
        batched = any(map(torch._C._functorch.is_legacy_batchedtensor, grads))
        if self.gradient is None or torch.is_grad_enabled() or batched or needs_formula():
            return self._by_formula(reads, grads)
        tensors = [*reads, *kept, *[g.resolve_neg() if g.is_neg() else g for g in grads]]
        launcher = self._backward_launcher(signature_of(tensors), tensors, last_use)
        with emulate_if_cpu(grads[0]):
            found = dict(zip(self.gradient.reached, launcher(tensors), strict=True))
        return [found.get(index) for index in range(len(self.needs))]

    def prepare(self, tensors: Sequence[Tensor]) -> None:
        """Starts compiling both ways, for meta inputs and gradients laid out as the outputs."""
        self.forward.prepare()
        if self.gradient is not None:
            results, count = self.forward.meta_results(), len(self.chain.outputs)
            given = [*(tensors[i] for i in self.reads), *results[count:], *results[:count]]
            signature = expected_signature(given, self.forward.device)
            self._backward_launcher(signature, given, last_use=True).prepare()

    def _backward_launcher(
        self, signature: Signature, tensors: Sequence[Tensor], last_use: bool
    ) -> Launcher:
        spare = self._spare if last_use else []
        launcher = self._backward.get((signature, bool(spare)))
        if launcher is None:
            assert self.gradient is not None
            layouts = list(map(layout_of, tensors))
            slots = range(len(self.reads), len(self.reads) + len(self.gradient.kept))
            if slots:
                alignment = layouts[slots.start].alignment
                kept = [Layout(strides, alignment) for strides in self.forward.kept_strides]
                layouts[slots.start : slots.start + 1] = kept
            launcher = Launcher(
                self.gradient.chain, layouts, self.forward.device, from_kept=slots, spare=spare
            )
            self._backward[signature, bool(spare)] = launcher
        return launcher

    def _by_formula(self, reads: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
        saved = dict(zip(self.reads, reads, strict=True))
        inputs = [saved[i] if i in saved else self._stand_in(i) for i in range(len(self.needs))]
        return formula_backward(self.chain, inputs, self.needs, grads)

    def _stand_in(self, index: int) -> Tensor:
        """For an input that was not saved, because no gradient depends on its values."""
        node = self.chain.inputs[index]
        one = torch.ones((), dtype=getattr(torch, node.dtype), device=self.forward.device)
        return one.expand(node.shape)


def gradient_of(chain: Chain, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Gradient | None:
    """The backward chain, or None if torch has to stand in for it."""
    wanted = {i: gradient_strides(tensor) for i, tensor in enumerate(tensors) if needs[i]}
    try:
        return differentiate(chain, wanted)
    except NoGradientKernel:
        return None


def constant_outputs(chain: Chain, needs: Sequence[bool]) -> list[int]:
    """The indices of the outputs from which no gradient reaches an input that needs one."""
    active = dependents(
        chain, [node for node, need in zip(chain.inputs, needs, strict=True) if need]
    )
    return [index for index, output in enumerate(chain.outputs) if output.node not in active]


def _used_inputs(chain: Chain) -> list[int]:
    used = set(Chain(chain.inputs, chain.outputs).nodes)
    return [index for index, node in enumerate(chain.inputs) if node in used]


def saved_tensor_hooks() -> Any:
    """The hooks that now see what autograd saves, as a checkpoint's do, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: Training, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, count = training.forward(tensors), len(training.chain.outputs)
        outputs, kept = results[:count], results[count:]
        ctx.training = training
        ctx.is_watched = saved_tensor_hooks() is not None
        ctx.set_materialize_grads(False)
        if training.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[index] for index in training.constant_outputs])
        ctx.save_for_backward(*[tensors[index] for index in training.reads], *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        training, saved = ctx.training, ctx.saved_tensors
        device, count = training.forward.device, len(training.reads)
        # An unused output's zeros take no memory.
        grads = [
            torch.zeros((), dtype=getattr(torch, dtype), device=device).expand(node.shape)
            if grad is None
            else grad
            for grad, (node, dtype, _) in zip(given, training.chain.outputs, strict=True)
        ]
        last_use = not (ctx.is_watched or torch._C._autograd._get_current_graph_task_keep_graph())
        return None, *training.backward(saved[:count], saved[count:], grads, last_use)
