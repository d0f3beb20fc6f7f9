"""A chain as an `Op`: forward keeps the small statistics, and backward is another chain."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.op.base import Needs, Op
from bridge.op.replay import Replays
from cupy_kernels.reductions.emit.plan import Layout
from cupy_kernels.reductions.ir.gradient import NoGradientKernel, dependents, differentiate
from cupy_kernels.reductions.ir.nodes import Chain, Output

from .chain_formula import evaluate
from .chain_launch import Launcher, gradient_strides, layout_of


class ChainOp(Op):
    """A chain's kernels, for inputs of one layout and one set of wanted gradients.

    A result or a gradient may be written over one of the inputs `private`, which only it holds.
    The `echoes` index the inputs and then the outputs: each is a further result in the same memory.
    """

    def __init__(
        self,
        chain: Chain,
        layouts: Sequence[Layout],
        needs: Needs,
        device: torch.device,
        private: Sequence[int] = (),
        echoes: Sequence[int] = (),
    ) -> None:
        launched, self._echoes = chain, echoes
        if echoes:
            given = [*(Output(node, node.dtype) for node in chain.inputs), *chain.outputs]
            outputs = (*chain.outputs, *(given[index] for index in echoes))
            chain = dataclasses.replace(chain, outputs=outputs, inherited_dtype=chain.compute_dtype)
        self.chain, self.needs, self.gradient = chain, needs, None
        self._wanted = wanted = {
            index: gradient_strides(chain.inputs[index].shape, layouts[index].strides)
            for index, need in enumerate(needs)
            if need
        }
        with contextlib.suppress(NoGradientKernel):  # The formula then gives the gradients.
            self.gradient = differentiate(chain, wanted) if wanted else None
        if self.gradient:
            self.reads, keep = self.gradient.reads, self.gradient.kept
            self._reached = tuple(index in self.gradient.reached for index in range(len(needs)))
        else:
            used = set(Chain(chain.inputs, chain.outputs).nodes)
            self.reads, keep = [i for i, node in enumerate(chain.inputs) if node in used], []
        self.launcher = Launcher(launched, layouts, device, keep, spare=() if wanted else private)
        self._spare = [place for place, index in enumerate(self.reads) if index in private]
        self._backward: dict[Hashable, Launcher] = {}
        self._constants: dict[Needs, list[int]] = {}
        self._partial: dict[tuple[int, ...], ChainOp] = {}
        super().__init__(
            None,
            formula=lambda *tensors: evaluate(chain, tensors, update=False),
            allocate=lambda tensors, options, save: self.launcher.allocate(tensors),
            forward=lambda tensors, options, outputs: self.launcher.launch(tensors, outputs),
            backward=self._run_backward,
            results=len(chain.outputs),
        )

    def prepare(self, blanks: Sequence[Tensor]) -> None:
        """Starts compiling both ways, for meta inputs and gradients laid out as the outputs."""
        self.launcher.prepare()
        if self.gradient:
            results, count = self._echoed(blanks, self.launcher.allocate(blanks)), self.results
            given = [*(blanks[i] for i in self.gradient.reads), *results[count:], *results[:count]]
            self._backward_launcher(given, last_use=True).prepare()

    def launch(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        outputs = super().launch(tensors, options, save)
        return self._echoed(tensors, outputs) if self._echoes else outputs

    def _echoed(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        given, count = (*tensors, *outputs), self.results - len(self._echoes)
        return [*outputs[:count], *[given[i].detach() for i in self._echoes], *outputs[count:]]

    def constants(self, needs: Needs) -> Sequence[int]:
        if needs not in self._constants:
            wanted = [node for node, need in zip(self.chain.inputs, needs, strict=True) if need]
            active, outputs = dependents(self.chain, wanted), self.chain.outputs
            self._constants[needs] = [i for i, out in enumerate(outputs) if out.node not in active]
        return self._constants[needs]

    def without(self, unused: tuple[int, ...]) -> Op:
        # Zeros would not do: they turn an infinite derivative into NaN, and a None into zeros.
        if not self.gradient or self.name or set(unused) <= set(self.constants(self.needs)):
            return self
        if unused not in self._partial:
            op = copy.copy(self)
            gradient = differentiate(self.chain, self._wanted, self.gradient, unused)
            op.gradient = gradient if gradient.reached else None
            op._reached = tuple(index in gradient.reached for index in range(len(self.needs)))
            op.backward, op._backward, op.replays = op._run_backward, {}, Replays()
            self._partial[unused] = op
        return self._partial[unused]

    def reached(self, needs: Needs, grads: Sequence[Tensor | None]) -> Needs | None:
        return self._reached if self.gradient and needs == self.needs else None

    def empty_gradient(self, tensor: Tensor) -> Tensor:
        shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
        return tensor.new_empty_strided(shape, gradient_strides(shape, strides))

    def launch_backward(
        self,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
        last_use: bool = False,
    ) -> Sequence[Tensor | None]:
        return super().launch_backward(tensors, (last_use,), kept, grads, needs)

    def _run_backward(
        self,
        reads: Sequence[Tensor],
        options: tuple[bool],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
    ) -> list[Tensor | None]:
        assert self.gradient
        tensors = [*reads, *kept, *grads]
        launcher = self._backward_launcher(tensors, *options)
        launcher.launch(tensors, results := launcher.allocate(tensors))
        found = dict(zip(self.gradient.reached, results, strict=True))
        return [found.get(index) for index in range(len(needs))]

    def _backward_launcher(self, tensors: Sequence[Tensor], last_use: bool) -> Launcher:
        assert self.gradient
        spare, layouts = self._spare if last_use else [], list(map(layout_of, tensors))
        key = bool(spare), *layouts
        if key not in self._backward:
            first = len(self.gradient.reads)
            if slots := range(first, first + len(self.gradient.kept)):
                alignment = layouts[first].alignment
                layouts[first : first + 1] = [
                    Layout(s, alignment) for s in self.launcher.kept_strides
                ]
            self._backward[key] = Launcher(
                self.gradient.chain, layouts, self.launcher.device, from_kept=slots, spare=spare
            )
        return self._backward[key]
