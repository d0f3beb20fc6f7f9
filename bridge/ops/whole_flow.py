"""Runs the described layers of a flow, conditioners and all, as one op."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_traced
from bridge.launch import DTYPE_NAME, device_of
from bridge.modes import runs_kernels
from bridge.op.base import Op
from bridge.tensors import FLOATS
from cupy_kernels.flows.whole import plan as plans
from cupy_kernels.flows.whole.description import Layer, entries_of
from cupy_kernels.flows.whole.plan import FlowPlans
from cupy_kernels.runtime.device import CPU, Device, get_device

from .operands import compute_type
from .whole_flow_formula import flow_formula
from .whole_flow_op import FlowOp

_device, _dtype = operator.attrgetter("device"), operator.attrgetter("dtype")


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
        context = x.new_empty(x.shape[0], 0) if context is None else context
        tensors = [x, context, *map(operator.call, self._sources)]
        dtypes = self._check(tensors)
        dtype = functools.reduce(torch.promote_types, dtypes)
        if dtypes != {wide := compute_type(dtype)}:
            tensors = [tensor.to(wide) for tensor in tensors]
        if runs_kernels(x) and x.shape[0] and not (torch.compiler.is_compiling() or is_traced()):
            tensors[:2] = [t.resolve_neg() if t.is_neg() else t for t in tensors[:2]]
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
            self._ops[key] = FlowOp(made, self._formula, x.device, x.dtype)
        return self._ops[key]

    def _check(self, tensors: Sequence[Tensor]) -> set[torch.dtype]:
        """Refuse tensors that do not fit the description, and return their dtypes."""
        x, context, *weights = tensors
        if x.shape[1:] != (self.features,) or context.shape != (x.shape[0], self.context):
            raise ValueError(
                f"the flow takes {self.features} features and a context of size {self.context}, "
                f"but got shapes {tuple(x.shape)} and {tuple(context.shape)}"
            )
        if list(map(Tensor.numel, weights)) != self._sizes:
            raise ValueError("a weight of the flow has changed its size")
        if len(devices := set(map(_device, tensors))) > 1:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found "
                + " and ".join(sorted(map(str, devices)))
            )
        dtypes = set(map(_dtype, tensors))
        if wrong := dtypes.difference(FLOATS):
            raise TypeError(f"a flow takes floating-point tensors, but got {wrong.pop()}")
        return dtypes
