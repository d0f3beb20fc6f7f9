"""Neighbouring described steps of a flow, as they run on one kind of input in one direction."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge.op.graphed import Graphed
from cupy_kernels.flows.whole.description import Conditioned, Input, Layer

from .flow_networked import Networked, NetworkedLayer
from .whole_flow import WholeFlow
from .whole_flow_formula import normal_log_density

# It takes as long as a launch.
_broadcast_shapes = functools.lru_cache(256)(torch.broadcast_shapes)


class InputKind(NamedTuple):
    """What a stage is made for. ``context`` is the context's width, or None without one."""

    features: int
    context: int | None
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, flow: nn.Module, features: int, context: int | None) -> "InputKind":
        """The input that the weights of ``flow`` call for."""
        tensors = itertools.chain(flow.parameters(), flow.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        return cls(features, context, first.dtype, first.device)


class Stage:
    """Each run of layers is one `WholeFlow`. If conditioners in torch lie between, all of it
    replays as one CUDA graph, for which ``modules`` must hold every tensor that it reads."""

    def __init__(
        self, layers: Sequence[Layer | Networked], modules: Sequence[nn.Module], kind: InputKind
    ) -> None:
        self._parts: list[WholeFlow | NetworkedLayer] = []
        networked = [layer for layer in layers if isinstance(layer, Networked)]
        self._reads_context = bool(networked) or any(map(_reads_context, layers))
        self._width = (kind.context or 0) if self._reads_context else 0
        for in_torch, group in itertools.groupby(layers, lambda each: isinstance(each, Networked)):
            run: list[Any] = list(group)
            if in_torch:
                self._parts += [NetworkedLayer(each, kind.features, kind.device) for each in run]
            else:
                width = self._width if any(map(_reads_context, run)) else 0
                self._parts.append(WholeFlow(run, kind.features, width))
        self.may_replay = bool(networked) and all(layer.is_pure for layer in networked)
        self._graphed: dict[bool, Graphed] = {}
        if self.may_replay and kind.device.type == "cuda":
            self._slots = _slots_of(modules, kind.device)
            steady = [False] * (1 + (kind.context is not None)) + [True] * len(self._slots)
            for density in (False, True):
                function = functools.partial(_run_with, self._parts, self._slots, density)
                self._graphed[density] = Graphed(function, steady)

    def __call__(self, x: Tensor, context: Tensor | None, density: bool) -> tuple[Any, Tensor]:
        """``y`` and the log-det, for any batch axes. With ``density``, only the log-density."""
        context = context if self._reads_context else None
        batch = x.shape[:-1]
        if context is not None and context.shape[:-1] != batch:
            batch = _broadcast_shapes(batch, context.shape[:-1])
            x, context = _spread(x, batch), _spread(context, batch)
        if len(batch) == 1:
            return self._rows(x, context, density)
        rows = batch.numel()
        context = None if context is None else context.reshape(rows, context.shape[-1])
        y, log_det = self._rows(x.reshape(rows, x.shape[-1]), context, density)
        return None if density else y.reshape(x.shape), log_det.reshape(batch)

    def _rows(self, x: Tensor, context: Tensor | None, density: bool) -> tuple[Any, Tensor]:
        if not self._graphed:
            return _run(self._parts, x, context, density)
        given = (x,) if context is None else (x, context)
        results = self._graphed[density](*given, *[table[name] for table, name in self._slots])
        return None if density else results[0], results[-1]


Parts = Sequence[WholeFlow | NetworkedLayer]
Slots = Sequence[tuple[dict[str, Any], str]]


def _spread(rows: Tensor, batch: torch.Size) -> Tensor:
    return rows if rows.shape[:-1] == batch else rows.expand(*batch, -1)


def _run(parts: Parts, x: Tensor, context: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    total: Any = None
    for part in parts:
        if isinstance(part, NetworkedLayer):
            x, total = part(x, context, total)
        else:
            x, own = part(x, context if part.context else None, density and part is parts[-1])
            total = own if total is None else total + own
    if density and isinstance(parts[-1], NetworkedLayer):
        total = total + normal_log_density(x)
    return x, total


def _run_with(parts: Parts, slots: Slots, density: bool, *tensors: Tensor) -> Sequence[Tensor]:
    """Run with these tensors in the modules' tables: a capture brings twins of their own."""
    given = len(tensors) - len(slots)
    swaps = [
        (table, name, table[name], tensor)
        for (table, name), tensor in zip(slots, tensors[given:], strict=True)
        if table[name] is not tensor
    ]
    try:
        for table, name, _, twin in swaps:
            table[name] = twin
        results = _run(parts, tensors[0], tensors[1] if given == 2 else None, density)
    finally:
        for table, name, own, _ in swaps:
            table[name] = own
    return results[1:] if density else results


def _slots_of(modules: Sequence[nn.Module], device: torch.device) -> Slots:
    tables: list[Any] = [
        table
        for each in nn.ModuleList(modules).modules()
        for table in (each._parameters, each._buffers)
    ]
    return [
        (table, name)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and tensor.device == device
    ]


def _reads_context(layer: Layer | Networked) -> bool:
    values = layer.values if isinstance(layer, Conditioned) else []
    return any(isinstance(value, Input) and value.context for value in values)
