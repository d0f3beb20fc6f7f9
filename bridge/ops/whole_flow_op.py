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
from bridge.op.replay import Replays
from cupy_kernels.flows.whole.plan import ROWS, FlowPlans, pick_plan

from .operands import empty_like


class FlowOp(Op):
    """The op of ``x``, the context, and each of the layers' `Entries` in turn.

    torch joins the weights into one vector of numbers, and splits its gradient. So a pass does not
    replay whole: the launches in between do.
    """

    def __init__(
        self, flow: FlowPlans, formula: Callable[..., Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(None, formula=formula, backward=self._backward, replay=False)
        self._flow, self._layout, self._device = flow, flow.layout, device
        self._constants = _upload(flow.layout.constants, device, dtype)
        self._replays = Replays()

    def compute(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        x, context, *weights = tensors
        context = context if self._layout.context else x  # No replay takes an empty tensor.
        numbers = internals.flatten([*weights, self._constants])
        read = x, context, numbers, self._forward_tables.words
        outputs = self._replays.run(
            (x.shape, options, save), read, self._run_forward, x, context, numbers, *options, save
        )
        return (*outputs, numbers) if save else outputs

    def _backward(
        self,
        tensors: Sequence[Tensor],
        options: tuple[bool],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
    ) -> Sequence[Tensor | None]:
        x, context, *weights = tensors
        context = context if self._layout.context else x
        used, shares = [x, context, self._backward_tables.words, *kept, *grads], None
        if any(needs[2:]):
            used.append(shares := x.new_zeros(self._flow.shares(_tiles(x)), self._layout.size))
        needs_context = needs[1] and self._layout.context > 0
        key = x.shape, options, needs_context, shares is None
        grad_x, grad_context = self._replays.run(
            key, used, self._run_backward, x, context, kept, grads, shares, needs_context, *options
        )
        if shares is None:
            return [grad_x, grad_context, *[None] * len(weights)]
        total = shares.view(-1) if shares.shape[0] == 1 else shares.sum(0)
        return [grad_x, grad_context, *internals.unflatten(total, weights)]

    def _run_forward(
        self, x: Tensor, context: Tensor, numbers: Tensor, density: bool, save: bool
    ) -> list[Tensor]:
        layout, tiles = self._layout, _tiles(x)
        y, log_det = empty_like(x), x.new_empty(x.shape[0])
        checkpoints = x.new_empty(tiles, layout.checkpoint_columns, ROWS) if save else None
        instructions, tables, picks = self._forward_tables.parts
        run(
            self._flow.forward_plan(tiles),
            *(strided(x), strided(context), layout.context, _picked(numbers, picks)),
            *(instructions, self._flow.forward.code.length, tables),
            *(y, log_det, checkpoints, layout.checkpoint_columns, density),
        )
        return [y, log_det] if checkpoints is None else [y, log_det, checkpoints]

    def _run_backward(
        self,
        x: Tensor,
        context: Tensor,
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        shares: Tensor | None,
        needs_context: bool,
        density: bool,
    ) -> list[Tensor | None]:
        """Return the gradients of ``x`` and the context, and add the numbers' to ``shares``."""
        checkpoints, numbers = kept
        flow, layout, program = self._flow, self._layout, self._flow.backward
        instructions, tables, picks, patches, places = self._backward_tables.parts
        grad_x, grad_context = empty_like(x), empty_like(context) if needs_context else None
        weights, tape, tiles = _picked(numbers, picks), None, _tiles(x)
        each = tiles
        if shares is not None and len(program.patches):
            each = flow.round_tiles(tiles)
            tape = x.new_empty(each, program.tape_columns, ROWS)
        for first in range(0, tiles, each):
            count = min(each, tiles - first)
            run(
                flow.backward_plan(count),
                *(*map(strided, (*grads, context)), layout.context, weights),
                *(instructions, program.code.length, tables),
                *(checkpoints, layout.checkpoint_columns, tape, program.tape_columns),
                *(grad_x, grad_context, layout.mirror, first * ROWS, density),
            )
            if tape is not None:
                arguments = tape, count, program.tape_columns, patches, places
                run(flow.weights_plan(tiles), *arguments, shares, layout.size)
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
