"""Runs a chain on torch tensors: in its kernels, or for CPU tensors in plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_traced, needs_formula
from bridge.launch import DTYPE_NAME, device_of
from bridge.modes import runs_kernels, state
from bridge.tensors import signature
from cupy_kernels.reductions.emit.plan import plan_chain
from cupy_kernels.reductions.ir import serialize
from cupy_kernels.reductions.ir.nodes import Chain, Shape
from cupy_kernels.runtime.kernel import Kernel

from .chain_formula import evaluate
from .chain_launch import layout_of
from .chain_op import ChainOp
from .chain_traced import run_traced

# Of dims longer than 1, each of which takes one of a kernel's axes.
MAX_RANK = 36


def too_many_dims(shape: Shape) -> str:
    """Why no kernel takes a tensor of `shape`; empty if one does."""
    rank = sum(size > 1 for size in shape)
    reason = f"the kernels take at most {MAX_RANK} dims longer than 1, but got {rank}"
    return reason if rank > MAX_RANK else ""


class Executor:
    """A chain as a differentiable function of its inputs. Keep it: it caches its launch plans.

    The caller promises that nothing else holds the inputs `private`, so results may overwrite them.
    The inputs `exposed` may change before backward, which therefore reads copies of them.
    After its outputs it returns `echoes`, which index the inputs and then the outputs, again.
    """

    def __init__(
        self,
        chain: Chain,
        private: tuple[int, ...] = (),
        exposed: tuple[int, ...] = (),
        echoes: tuple[int, ...] = (),
    ) -> None:
        self.chain, self.private, self.exposed, self.echoes = chain, private, exposed, echoes
        self.key = serialize.dumps(chain)
        self._is_empty = any(node.numel == 0 for node in chain.nodes)
        self._ops: dict[object, ChainOp] = {}

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The outputs, for tensors of the chain's shapes and dtypes, in any layout."""
        if self._is_empty or not runs_kernels(tensors[0]):
            return self._echoed(tensors, evaluate(self.chain, self._shielded(tensors)))
        if torch.compiler.is_compiling() or is_traced():
            return self._echoed(tensors, run_traced(self.key, tensors))
        if needs_formula():
            return self._echoed(tensors, evaluate(self.chain, tensors))
        tensors = tuple([t.resolve_neg() if t.is_neg() else t for t in tensors])
        op = self._op(tensors, tensors[0].device)
        if self.exposed and op.needs and (copied := set(self.exposed).intersection(op.reads or ())):
            tensors = tuple([t.clone() if i in copied else t for i, t in enumerate(tensors)])
            op = self._op(tensors, tensors[0].device)
        return tuple(op.directly(tensors, ()))

    def _echoed(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Outside the kernels, autograd adds the gradients."""
        return *outputs, *[(*tensors, *outputs)[index] for index in self.echoes]

    def _shielded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A formula skips a clone, and so may keep an exposed input where eager keeps its copy."""
        updated = {target for target, _ in self.chain.updates}
        copied = [i for i in self.exposed if self.chain.inputs[i] not in updated]
        return [t.clone() if i in copied else t for i, t in enumerate(tensors)]

    def prepare(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Plans a call whose inputs on `device` are like these meta tensors, and its backward.

        The kernels compile in the background, so a network's first step waits for few of them.
        """
        if not self._is_empty:
            self._op(tensors, device).prepare(tensors)

    def kernels(self, *tensors: Tensor) -> list[tuple[str, Kernel]]:
        """What each forward kernel does, and the kernel. Launches nothing: meta tensors will do."""
        if self._is_empty:
            return []
        layouts = list(map(layout_of, tensors))
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        spare = () if is_trained else self.private
        steps = plan_chain(self.chain, layouts, device_of(tensors[0]), spare=spare).steps
        return [(step.summary, step.plan.kernel) for step in steps]

    def describe(self, *tensors: Tensor, source: bool = False) -> list[str]:
        """One line for each forward kernel, followed by its CUDA source if asked."""
        return [
            f"{kernel.name}: {summary}" + (f"\n{kernel.source.text}" if source else "")
            for summary, kernel in self.kernels(*tensors)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.key,)

    def _op(self, tensors: Sequence[Tensor], device: torch.device) -> ChainOp:
        needs = [t.requires_grad for t in tensors] if torch.is_grad_enabled() else []
        found = list(map(signature, tensors))
        if tensors[0].is_meta:
            found = [(shape, strides, dtype, device, 0) for shape, strides, dtype, _, _ in found]
        needs = needs if any(needs) else []
        key = (state.card, *found, *needs)
        op = self._ops.get(key)
        if op is None:
            self._check(tensors)
            layouts = list(map(layout_of, tensors))
            op = self._ops[key] = ChainOp(
                self.chain, layouts, tuple(needs), device, self.private, self.echoes
            )
        return op

    def _check(self, tensors: Sequence[Tensor]) -> None:
        inputs = self.chain.inputs
        if len(tensors) != len(inputs):
            raise TypeError(f"this chain takes {len(inputs)} tensors, but got {len(tensors)}")
        for index, (tensor, node) in enumerate(zip(tensors, inputs, strict=True)):
            if tensor.shape != node.shape or DTYPE_NAME[tensor.dtype] != node.dtype:
                raise ValueError(
                    f"input {index} must be {node.dtype} of shape {node.shape}, but is "
                    f"{DTYPE_NAME[tensor.dtype]} of shape {tuple(tensor.shape)}"
                )
            if tensor.device != tensors[0].device:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found "
                    f"{tensors[0].device} and {tensor.device}"
                )


def _restore(key: str) -> Executor:
    return Executor(serialize.loads(key))
