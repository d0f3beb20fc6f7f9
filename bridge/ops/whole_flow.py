"""Runs the described layers of a flow, conditioners and all, as one op.

The op's tensors are ``x``, the context, and then each of the layers' `Entries` in turn.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_traced, unflatten
from bridge.launch import DTYPE_NAME, device_of, run, strided
from bridge.modes import runs_kernels
from bridge.op.base import Op
from cupy_kernels.flows.whole import plan as plans
from cupy_kernels.flows.whole.description import Layer, entries_of
from cupy_kernels.flows.whole.instructions import Code
from cupy_kernels.flows.whole.plan import ROWS, FlowPlans
from cupy_kernels.runtime.device import CPU, Device, get_device

from .operands import compute_type, empty_like
from .whole_flow_formula import flow_formula

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def obstacle(
    layer: Layer, features: int, context: int, dtype: torch.dtype, device: torch.device
) -> str:
    """Why the kernel does not take ``layer`` in its direction on ``device``; empty if it does."""
    index = CPU
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
    name = DTYPE_NAME[compute_type(dtype)]
    return plans.obstacle(layer, features, context, name, get_device(index))


class WholeFlow:
    """Layers that meet no `obstacle`, in the order in which they run. Keep it: it holds plans."""

    def __init__(self, layers: Sequence[Layer], features: int, context: int = 0) -> None:
        self.layers, self.features, self.context = list(layers), features, context
        entries = entries_of(layers)
        self._sources, self._sizes = [e.source for e in entries], [e.size for e in entries]
        self._ops: dict[tuple[Device, torch.dtype], Op] = {}

    def __call__(
        self, x: Tensor, context: Tensor | None = None, density: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return ``y`` and the log-det for rows ``(N, features)`` and ``(N, context)``.

        With ``density``, the log-det has the standard normal's log-density of ``y`` added to it.
        """
        context = x.new_empty(len(x), 0) if context is None else context
        tensors = [x, context, *[source() for source in self._sources]]
        dtypes = self._check(tensors)
        dtype = functools.reduce(torch.promote_types, dtypes)
        if dtypes != {wide := compute_type(dtype)}:
            tensors = [tensor.to(wide) for tensor in tensors]
        if runs_kernels(x) and len(x) and not (torch.compiler.is_compiling() or is_traced()):
            tensors[:2] = [tensor.resolve_neg() for tensor in tensors[:2]]
            y, log_det = self._op(tensors[0])(tensors, (density,))
        else:
            with torch.autocast(x.device.type, enabled=False):
                y, log_det = self._formula(*tensors, density)
        return (y, log_det) if dtype == wide else (y.to(dtype), log_det.to(dtype))

    def _formula(self, x: Tensor, context: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return flow_formula(self.layers, x, context, rest[:-1], rest[-1])

    def _op(self, x: Tensor) -> Op:
        key = device_of(x), x.dtype
        if key not in self._ops:
            made = FlowPlans(self.layers, self.features, self.context, DTYPE_NAME[x.dtype], key[0])
            launches = _Launches(made, x.device, x.dtype)
            self._ops[key] = Op(
                None,
                formula=self._formula,
                allocate=launches.allocate,
                forward=launches.forward,
                backward=launches.backward,
                replay=False,
            )
        return self._ops[key]

    def _check(self, tensors: Sequence[Tensor]) -> set[torch.dtype]:
        """Refuse tensors that do not fit the description, and return their dtypes."""
        x, context, *weights = tensors
        if x.shape[1:] != (self.features,) or context.shape != (len(x), self.context):
            raise ValueError(
                f"the flow takes {self.features} features and a context of size {self.context}, "
                f"but got shapes {tuple(x.shape)} and {tuple(context.shape)}"
            )
        if [weight.numel() for weight in weights] != self._sizes:
            raise ValueError("a weight of the flow has changed its size")
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found "
                + " and ".join(sorted(map(str, devices)))
            )
        dtypes = {tensor.dtype for tensor in tensors}
        if wrong := dtypes.difference(_FLOATS):
            raise TypeError(f"a flow takes floating-point tensors, but got {wrong.pop()}")
        return dtypes


class _Launches:
    """The passes of a flow on one device, with its programs there."""

    def __init__(self, flow: FlowPlans, device: torch.device, dtype: torch.dtype) -> None:
        self._flow, self._layout, self._device = flow, flow.layout, device
        self._constants = self._upload(flow.layout.constants, dtype)

    def allocate(self, tensors: Sequence[Tensor], options: Any, save: bool) -> list[Tensor]:
        """``y``, the log-det, and for backward the flow's numbers and the checkpoints."""
        x, layout = tensors[0], self._layout
        outputs = [empty_like(x), x.new_empty(len(x))]
        if save:
            outputs.append(x.new_empty(layout.size + len(layout.constants)))
            outputs.append(x.new_empty(-(-len(x) // ROWS), layout.checkpoint_columns, ROWS))
        return outputs

    def forward(
        self, tensors: Sequence[Tensor], options: tuple[bool], outputs: Sequence[Tensor]
    ) -> None:
        x, context, *weights = tensors
        y, log_det, numbers, checkpoints, *_ = [*outputs, None, None]
        with torch.no_grad():
            numbers = torch.cat([*map(torch.flatten, weights), self._constants], out=numbers)
        run(
            self._flow.forward_plan(-(-len(x) // ROWS)),
            strided(x),
            strided(context),
            *self._arguments(self._forward, numbers),
            y,
            log_det,
            checkpoints,
            self._layout.checkpoint_columns,
            *options,
        )

    def backward(
        self,
        tensors: Sequence[Tensor],
        options: tuple[bool],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        (x, context, *weights), (numbers, checkpoints) = tensors, kept
        flow, layout, tiles = self._flow, self._layout, len(checkpoints)
        grad_x, grad_context = empty_like(x), empty_like(context) if needs[1] else None
        tape, each, columns = None, tiles, flow.backward.tape_columns
        gradients = None
        if any(needs[2:]) and len(flow.backward.patches):
            each = flow.round_tiles(tiles)
            sums, shares = flow.weights_plan(each)
            tape, gradients = x.new_empty(each, columns, ROWS), x.new_zeros(shares, layout.size)
        program = self._arguments(self._backward, numbers)
        for first in range(0, tiles, each):
            count = min(each, tiles - first)
            run(
                flow.backward_plan(count),
                *map(strided, (*grads, context)),
                *program,
                *(checkpoints, layout.checkpoint_columns, tape, columns),
                *(grad_x, grad_context, layout.mirror, first, *options),
            )
            if gradients is not None:
                run(sums, tape, count, columns, *self._patches, gradients, layout.size)
        if not any(needs[2:]):
            return [grad_x, grad_context, *[None] * len(weights)]
        if gradients is None:  # The masks leave no weight.
            gradients = x.new_zeros(1, layout.size)
        total = gradients[0] if len(gradients) == 1 else gradients.sum(0)
        return [grad_x, grad_context, *unflatten(total, weights)]

    @functools.cached_property
    def _forward(self) -> list[Tensor]:
        return self._code(self._flow.forward.code)

    @functools.cached_property
    def _backward(self) -> list[Tensor]:
        return self._code(self._flow.backward.code)

    @functools.cached_property
    def _patches(self) -> list[Tensor]:
        return [self._upload(self._flow.backward.patches), self._upload(self._flow.backward.places)]

    def _code(self, code: Code) -> list[Tensor]:
        return [self._upload(array) for array in code]

    def _upload(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(values, dtype=dtype, device=self._device)

    @staticmethod
    def _arguments(code: Sequence[Tensor], numbers: Tensor) -> tuple[Tensor, Tensor, int, Tensor]:
        """A kernel's weights, program, length and tables. The weights are laid out in each call."""
        instructions, tables, picks = code
        return numbers.index_select(0, picks), instructions, len(instructions) - 1, tables
