"""Runs a chain on torch tensors: in its kernels, or for CPU tensors in plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.autograd import is_traced, needs_formula
from bridge.launch import DTYPE_NAME, device_of
from bridge.modes import runs_kernels
from cupy_kernels.reductions import serialize
from cupy_kernels.reductions.ir import Chain
from cupy_kernels.reductions.plan import Layout, plan_chain
from cupy_kernels.runtime.kernel import Kernel

from .execute_autograd import ChainFunction, Training
from .execute_formula import evaluate
from .execute_op import run_traced
from .execute_plan import Launcher, layout_of, signature_of


class Executor:
    """A chain as a differentiable function of its inputs. Keep it: it caches its launch plans."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.key = serialize.dumps(chain)
        self._is_empty = any(node.numel == 0 for node in chain.nodes)
        self._launchers: dict[object, Launcher] = {}
        self._trainings: dict[object, Training] = {}

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The outputs, for tensors of the chain's shapes and dtypes, in any layout."""
        if self._is_empty or not runs_kernels(tensors[0]):
            return evaluate(self.chain, tensors)
        if torch.compiler.is_compiling() or is_traced():
            return run_traced(self.key, tensors)
        if needs_formula():
            return evaluate(self.chain, tensors)
        tensors = tuple([t.resolve_neg() if t.is_neg() else t for t in tensors])
        signature = signature_of(tensors)
        if torch.is_grad_enabled() and any(needs := [t.requires_grad for t in tensors]):
            training = self._trainings.get((signature, *needs))
            if training is None:
                self._check(tensors)
                training = self._trainings[signature, *needs] = Training(self.chain, tensors, needs)
            outputs: tuple[Tensor, ...] = ChainFunction.apply(training, *tensors)
            return outputs
        launcher = self._launchers.get(signature)
        if launcher is None:
            self._check(tensors)
            launcher = Launcher(self.chain, list(map(layout_of, tensors)), tensors[0].device)
            self._launchers[signature] = launcher
        return tuple(launcher(tensors))

    def kernels(self, *tensors: Tensor) -> list[tuple[str, Kernel]]:
        """What each forward kernel does, and the kernel. Launches nothing: meta tensors will do."""
        if self._is_empty:
            return []
        layouts = [Layout(t.stride()) if t.is_meta else layout_of(t) for t in tensors]
        steps = plan_chain(self.chain, layouts, device_of(tensors[0])).steps
        return [(step.summary, step.plan.kernel) for step in steps]

    def describe(self, *tensors: Tensor, source: bool = False) -> list[str]:
        """One line for each forward kernel, followed by its CUDA source if asked."""
        return [
            f"{kernel.name}: {summary}" + (f"\n{kernel.source.text}" if source else "")
            for summary, kernel in self.kernels(*tensors)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.key,)

    def _check(self, tensors: Sequence[Tensor]) -> None:
        inputs = self.chain.inputs
        if len(tensors) != len(inputs):
            raise TypeError(f"this chain takes {len(inputs)} tensors, but got {len(tensors)}")
        for index, (tensor, node) in enumerate(zip(tensors, inputs, strict=True)):
            if tensor.shape != node.shape or DTYPE_NAME[tensor.dtype] != node.detail:
                raise ValueError(
                    f"input {index} must be {node.detail} of shape {node.shape}, but is "
                    f"{DTYPE_NAME[tensor.dtype]} of shape {tuple(tensor.shape)}"
                )
            if tensor.device != tensors[0].device:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found "
                    f"{tensors[0].device} and {tensor.device}"
                )


def _restore(key: str) -> Executor:
    return Executor(serialize.loads(key))
