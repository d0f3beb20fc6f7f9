"""Consecutive coupling layers with plain MLP conditioners, as one node of the autograd graph.

At the batch sizes that flows train on, a step waits for the host, which spends most of its time on
autograd's nodes and on small launches. Here backward walks the layers itself, and leaves the weight
gradients until the end: linear layers of one shape keep their inputs and output gradients in
stacks, so one batched product serves them all. The products stay in torch.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.flows import coupling
from cupy_kernels.flows.elementwise import Launches
from cupy_kernels.flows.spline import Settings
from cupy_kernels.runtime.device import Device

from .coupling import CouplingOptions, Operands, coupling_formula
from .spline import run_forward

# Backward holds the output gradients of all linear layers at once. Past this many bytes, the GPU
# has enough work to hide the host, and layers run one by one.
MOST_GRADIENT_BYTES = 2**30
# cuBLAS does not split the sum of a batched product among blocks, as it does for a single one.
MOST_BATCHED_ROWS = 8192

_linear: Any = F.linear  # Its stub lacks `out`.
_relu_backward = torch.ops.aten.threshold_backward.grad_input


class LayerSizes(NamedTuple):
    """One layer's numbers. ``sizes`` are its MLP's, from the input to the output."""

    sizes: tuple[int, ...]
    kept: int
    bins: int
    settings: Settings


class LayerTables(NamedTuple):
    """One layer's tables, in the order in which the kernels take them."""

    order: Tensor
    frozen: None
    destination: Tensor | None
    feed_slot: Tensor | None


class RunPlan(NamedTuple):
    """The launches of each layer, and where the buffers of its linear layers lie.

    Linear layers are numbered through the whole run. ``stacks`` maps (depth in the MLP, inputs,
    outputs) to the numbers of those that share a stack.
    """

    launches: list[Launches]
    linears: list[range]
    stacks: dict[tuple[int, int, int], list[int]]


class Run(NamedTuple):
    """All that the op needs besides its tensors."""

    layers: tuple[LayerSizes, ...]
    tables: Sequence[LayerTables]
    first_kept: slice | Tensor
    inverse: bool
    plan: RunPlan


def is_worth_running(rows: int, itemsize: int, layers: Sequence[LayerSizes]) -> bool:
    """Tell whether ``rows`` are few enough for :func:`run_layers`."""
    outputs = sum([sum(layer.sizes[1:]) for layer in layers])
    return 0 < rows * outputs * itemsize <= MOST_GRADIENT_BYTES


def run_layers(
    x: Tensor,
    context: Tensor | None,
    weights: Sequence[Tensor],
    layers: Sequence[LayerSizes],
    tables: Sequence[LayerTables],
    first_kept: slice | Tensor,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    """Return the values after ``layers``, and the log-det.

    ``x`` is ``(rows, features)`` and ``context`` ``(rows, size)``. ``weights`` has each linear
    layer's weight and bias in turn. ``first_kept`` indexes the first layer's kept features.
    """
    layers = tuple(layers)
    plan = _plan_run(layers, x.shape, x.dtype, inverse, device_of(x))
    tensors = (x, *weights) if context is None else (x, *weights, context)
    y, log_det = _op(tensors, (Run(layers, tables, first_kept, inverse, plan),))
    return y, log_det


@functools.lru_cache(maxsize=256)
def _plan_run(
    layers: tuple[LayerSizes, ...],
    shape: torch.Size,
    dtype: torch.dtype,
    inverse: bool,
    device: Device,
) -> RunPlan:
    plan = RunPlan([], [], {})
    name, first = DTYPE_NAME[dtype], 0
    for index, (sizes, kept, bins, settings) in enumerate(layers):
        layer = coupling.Coupling(
            shape=shape,
            event_dims=1,
            mapped=shape[1] - kept,
            fed=layers[index + 1].sizes[0] if index + 1 < len(layers) else 0,
            bins=bins,
            dtype=name,
            parameter_dtype=name,
            contiguous_parameters=True,
            inverse=inverse,
            settings=settings,
        )
        plan.launches.append(coupling.plan(layer, device))
        plan.linears.append(range(first, first + len(sizes) - 1))
        for depth, linear in enumerate(plan.linears[-1]):
            plan.stacks.setdefault((depth, sizes[depth], sizes[depth + 1]), []).append(linear)
        first += len(sizes) - 1
    return plan


def _context_of(tensors: Sequence[Tensor]) -> Tensor | None:
    """After ``x``, weights and biases come in pairs: a tensor left over is the context."""
    return None if len(tensors) % 2 else tensors[-1]


def _by_linear(plan: RunPlan, stacks: Sequence[Tensor | None]) -> list[Any]:
    """Return each linear layer's slice of its stack. A stack of one serves all its layers."""
    slices: list[Any] = [None] * plan.linears[-1].stop
    for linears, stack in zip(plan.stacks.values(), stacks, strict=True):
        if stack is not None:
            parts = stack.unbind()
            for position, linear in enumerate(linears):
                slices[linear] = parts[position % len(parts)]
    return slices


def _formula(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *weights, whole = rest
    context, log_det = _context_of((x, *weights)), None
    for layer, tables, linears in zip(whole.layers, whole.tables, whole.plan.linears, strict=True):
        hidden = x.index_select(1, tables.order[x.shape[1] - layer.kept :])
        hidden = hidden if context is None else torch.cat([hidden, context], dim=1)
        for linear in linears:
            hidden = hidden if linear == linears[0] else hidden.relu()
            hidden = F.linear(hidden, weights[2 * linear], weights[2 * linear + 1])
        operands = Operands(x, hidden, tables.order, log_det, None, tables.destination)
        x, log_det = coupling_formula(
            operands, CouplingOptions(1, layer.bins, whole.inverse, 0, layer.settings)
        )
    assert log_det is not None
    return x, log_det


def _allocate(tensors: Sequence[Tensor], options: Sequence[Run], save: bool) -> list[Tensor]:
    """Return y and the log-det; then the values between layers, the stacks of the linear layers'
    inputs, and the parameters that each MLP gives."""
    x, whole = tensors[0], options[0]
    outputs = [x.new_empty(size=x.shape), x.new_empty(x.shape[0])]
    return outputs + _buffers(x, whole, save) if save else outputs


def _buffers(x: Tensor, whole: Run, save: bool) -> list[Tensor]:
    rows, between = x.shape[0], len(whole.layers) - 1
    buffers = [x.new_empty(between if save else min(between, 2), *x.shape)]
    for (_, inputs, _), linears in whole.plan.stacks.items():
        buffers.append(x.new_empty(len(linears) if save else 1, rows, inputs))
    if save:
        buffers += [x.new_empty(rows, layer.sizes[-1]) for layer in whole.layers]
    return buffers


def _forward(tensors: Sequence[Tensor], options: Sequence[Run], outputs: Sequence[Tensor]) -> None:
    x, context, whole = tensors[0], _context_of(tensors), options[0]
    plan, last = whole.plan, len(whole.layers) - 1
    y, log_det, *buffers = outputs
    between, *buffers = buffers or _buffers(x, whole, save=False)
    stacks, saved = buffers[: len(plan.stacks)], buffers[len(plan.stacks) :]
    states, inputs = between.unbind(), _by_linear(plan, stacks)

    if context is not None:
        for (depth, size, _), stack in zip(plan.stacks, stacks, strict=True):
            if depth == 0:
                stack[..., size - context.shape[1] :] = context
    kept = whole.layers[0].kept
    inputs[0][:, :kept] = x[:, whole.first_kept]

    earlier = None
    for index, linears in enumerate(plan.linears):
        for linear in linears[:-1]:
            weight, bias = tensors[2 * linear + 1], tensors[2 * linear + 2]
            _linear(inputs[linear], weight, bias, out=inputs[linear + 1]).relu_()
        linear = linears[-1]
        weight, bias = tensors[2 * linear + 1], tensors[2 * linear + 2]
        parameters = _linear(inputs[linear], weight, bias, out=saved[index] if saved else None)
        state, feed = (
            (y, None) if index == last else (states[index % len(states)], inputs[linear + 1])
        )
        order, *tables = whole.tables[index]
        arguments = x, parameters, earlier, order, *tables, state, log_det, feed
        run_forward(plan.launches[index], log_det, *arguments)
        x, earlier = state, log_det


def _backward(
    tensors: Sequence[Tensor],
    options: Sequence[Run],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    x, context, whole = tensors[0], _context_of(tensors), options[0]
    plan = whole.plan
    between, *buffers = kept
    stacks, saved = buffers[: len(plan.stacks)], buffers[len(plan.stacks) :]
    grad_stacks = [x.new_empty(len(n), x.shape[0], size) for (*_, size), n in plan.stacks.items()]
    inputs, grad_outputs = _by_linear(plan, stacks), _by_linear(plan, grad_stacks)
    states = (x, *between.unbind())
    grad_states = x.new_empty(size=x.shape), x.new_empty(size=x.shape)
    context_size = context.shape[1] if context is not None and needs[-1] else 0

    grad_y, grad_log_det = grads
    grad_feed, grad_contexts = grad_y, []  # The last layer feeds nothing, and does not read this.
    for index in reversed(range(len(whole.layers))):
        launches, linears = plan.launches[index], plan.linears[index]
        grad_x = grad_states[index % 2]
        run(
            launches.backward,
            *(states[index], saved[index], *whole.tables[index], grad_y, grad_log_det, grad_feed),
            *(grad_x, grad_outputs[linears[-1]], None, *launches.structs),
        )
        for linear in linears[:0:-1]:
            below = torch.mm(
                grad_outputs[linear], tensors[2 * linear + 1], out=grad_outputs[linear - 1]
            )
            _relu_backward(below, inputs[linear], 0, grad_input=below)
        grad_y, grad_feed = grad_x, torch.mm(grad_outputs[linears[0]], tensors[2 * linears[0] + 1])
        if context_size:
            grad_contexts.append(grad_feed[:, -context_size:])

    found: list[Tensor | None] = [None] * len(tensors)
    if needs[0]:
        grad_y[:, whole.first_kept] += grad_feed[:, : whole.layers[0].kept]
        found[0] = grad_y
    if context_size:
        found[-1] = torch.stack(grad_contexts).sum(0)
    for numbers, stack, grad_stack in zip(plan.stacks.values(), stacks, grad_stacks, strict=True):
        if any([needs[2 * linear + 1] or needs[2 * linear + 2] for linear in numbers]):
            pairs = zip(
                _weight_gradients(grad_stack, stack), grad_stack.sum(1).unbind(), strict=True
            )
            for linear, pair in zip(numbers, pairs, strict=True):
                found[2 * linear + 1 : 2 * linear + 3] = pair
    return found


def _weight_gradients(grad_outputs: Tensor, inputs: Tensor) -> Sequence[Tensor]:
    if inputs.shape[1] <= MOST_BATCHED_ROWS:
        return torch.bmm(grad_outputs.mT, inputs).unbind()
    return [grad @ values for grad, values in zip(grad_outputs.mT, inputs, strict=True)]


_op = Op(
    "coupling_run",
    formula=_formula,
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
    replay=False,
)
