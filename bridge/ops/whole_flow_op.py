"""The launches of a whole flow on one device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge import internals
from bridge.launch import DTYPE_NAME, run, strided
from bridge.op.base import Needs, Op
from cupy_kernels.flows.whole.plan import ROWS, FlowPlans, pick_plan

from .operands import empty_like


class FlowOp(Op):
    """The op of ``x``, the context, and each of the layers' `Entries` in turn.

    Its launches see all weights as one vector of numbers, so that they replay as any op's do.
    """

    def __init__(
        self, flow: FlowPlans, formula: Callable[..., Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(
            None,
            formula=formula,
            allocate=self._allocate,
            forward=self._forward,
            backward=self._backward,
        )
        self._flow, self._layout, self._device = flow, flow.layout, device
        self._constants = _upload(flow.layout.constants, device, dtype)

    def launch(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        x, context, *weights = tensors
        numbers = internals.flatten([*weights, self._constants])
        inputs = x, context if self._layout.context else x, numbers, self._forward_tables.words
        outputs = super().launch(inputs, options, save)
        return (*outputs, numbers) if save else outputs

    def launch_backward(
        self,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
        last_use: bool = False,
    ) -> Sequence[Tensor | None]:
        x, context, *weights = tensors
        inputs = [x, context if self._layout.context else x, self._backward_tables.words]
        if is_trained := any(needs[2:]):
            inputs.append(x.new_zeros(self._flow.shares(_tiles(x)), self._layout.size))
        wanted = needs[1] and self._layout.context > 0, is_trained
        grad_x, grad_context = super().launch_backward(inputs, options, kept, grads, wanted)
        if not is_trained:
            return [grad_x, grad_context, *[None] * len(weights)]
        total = inputs[3].view(-1) if inputs[3].shape[0] == 1 else inputs[3].sum(0)
        return [grad_x, grad_context, *internals.unflatten(total, weights)]

    def _allocate(self, inputs: Sequence[Tensor], options: Any, save: bool) -> list[Tensor]:
        x = inputs[0]
        outputs = [empty_like(x), x.new_empty(x.shape[0])]
        if save:
            outputs.append(x.new_empty(_tiles(x), self._layout.checkpoint_columns, ROWS))
        return outputs

    def _forward(
        self, inputs: Sequence[Tensor], options: tuple[bool], outputs: Sequence[Tensor]
    ) -> None:
        (x, context, numbers, _), program = inputs, self._flow.forward
        y, log_det, checkpoints, *_ = [*outputs, None]
        instructions, tables, picks = self._forward_tables.parts
        run(
            self._flow.forward_plan(_tiles(x)),
            *(strided(x), strided(context), self._layout.context, _picked(numbers, picks)),
            *(instructions, program.code.length, tables),
            *(y, log_det, checkpoints, self._layout.checkpoint_columns, *options),
        )

    def _backward(
        self,
        inputs: Sequence[Tensor],
        options: tuple[bool],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        wanted: Needs,
    ) -> list[Tensor | None]:
        (x, context, _, *gradients), (checkpoints, numbers) = inputs, kept
        flow, layout, program = self._flow, self._layout, self._flow.backward
        instructions, tables, picks, patches, places = self._backward_tables.parts
        grad_x, grad_context = empty_like(x), empty_like(context) if wanted[0] else None
        weights, tape, tiles = _picked(numbers, picks), None, _tiles(x)
        each = tiles
        if gradients and len(program.patches):
            each = flow.round_tiles(tiles)
            tape = x.new_empty(each, program.tape_columns, ROWS)
        for first in range(0, tiles, each):
            count = min(each, tiles - first)
            run(
                flow.backward_plan(count),
                *(*map(strided, (*grads, context)), layout.context, weights),
                *(instructions, program.code.length, tables),
                *(checkpoints, layout.checkpoint_columns, tape, program.tape_columns),
                *(grad_x, grad_context, layout.mirror, first * ROWS, *options),
            )
            if tape is not None:
                arguments = tape, count, program.tape_columns, patches, places
                run(flow.weights_plan(tiles), *arguments, *gradients, layout.size)
        return [grad_x, grad_context]

    @functools.cached_property
    def _forward_tables(self) -> "_Tables":
        code = self._flow.forward.code
        return _Tables([code.instructions, code.tables, code.picks], self._device)

    @functools.cached_property
    def _backward_tables(self) -> "_Tables":
        program = self._flow.backward
        code = program.code.instructions, program.code.tables, program.code.picks
        return _Tables([*code, program.patches, program.places], self._device)


class _Tables:
    """Arrays of integers on a device, as aligned `parts` of the one tensor `words`."""

    def __init__(self, arrays: Sequence[Any], device: torch.device) -> None:
        padded = [np.pad(array.ravel(), (0, -array.size % 4)) for array in arrays]
        self.words = _upload(np.concatenate(padded), device, torch.int32)
        self.parts = self.words.split_with_sizes([len(array) for array in padded])


def _upload(values: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def _tiles(x: Tensor) -> int:
    return -(-x.shape[0] // ROWS)


def _picked(numbers: Tensor, picks: Tensor) -> Tensor:
    """A program's weights. They are laid out in each call, so they are never stale."""
    count = picks.shape[0]
    weights = numbers.new_empty(count)
    run(pick_plan(count, DTYPE_NAME[numbers.dtype]), numbers, picks, weights, count)
    return weights
