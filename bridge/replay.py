"""Repeats an op's launch for tensors that are like the ones it was planned and checked with.

At small sizes a call's time goes to reading tensor attributes and to allocating. Here one call of
torch.compile's C++ guard compares the type, dtype, device, shape, strides and dispatch state of all
inputs, and its allocator makes the outputs. Only addresses differ between replays: nothing that
depends on a tensor's values is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cupy_kernels.runtime.arguments import Strided, bind, extents
from cupy_kernels.runtime.device import CPU
from cupy_kernels.runtime.geometry import check_block, check_grid
from cupy_kernels.runtime.kernel import Plan
from cupy_kernels.runtime.signature import VIEW

from . import tensors as library

_guards: Any = torch._C._dynamo.guards

# Plans may depend on whether an address suits a 128-bit access.
_ALIGNMENT = 16
_MOST_KEYS = 256
_MOST_PER_KEY = 4


class Call(NamedTuple):
    """A launch that was all that an op's forward did."""

    plan: Plan
    args: Sequence[Any]


class Replay:
    """One checked launch, with its tensors replaced by places among the inputs and outputs."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], call: Call) -> None:
        """Raise ``ValueError`` unless each tensor of ``call`` starts where one of these does."""
        plan, args = call
        self.kernel, self.build = plan.kernel, plan.kernel.build
        self.grid, self.block = check_grid(plan.grid), check_block(plan.block)
        self.shared_mem = plan.shared_mem
        self.device = inputs[0].get_device()
        self.values = bind(self.build.signature, args, library)[0]
        self.extents = extents(self.build.signature, args, library)
        starts = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
        if len(set(starts)) < len(starts) or not all(starts) or 0 in self.grid:
            raise ValueError("the tensors are empty or share memory")

        self.slots, position = [], 0
        for parameter, arg in zip(self.build.signature.parameters, args, strict=True):
            if isinstance(arg, (Tensor, Strided)):
                address = self.values[position]
                self.slots.append((position, starts.index(address), address % _ALIGNMENT))
            position += 1 + 2 * parameter.rank if parameter.kind == VIEW else 1
        self.layouts = [(tuple(out.shape), out.stride(), out.dtype) for out in outputs]
        self.allocate = getattr(_guards, f"_empty_strided_{inputs[0].device.type}")
        guard = _guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self.matches = guard.check

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        """Return the outputs, or ``None`` if anything but the addresses has changed."""
        device = self.device
        if not self.matches(*inputs) or self.kernel._build is not self.build:
            return None
        if device != CPU and device != torch._C._cuda_getDevice():
            return None
        outputs = tuple([self.allocate(*layout) for layout in self.layouts])
        tensors, values = (*inputs, *outputs), self.values.copy()
        for position, source, misalignment in self.slots:
            values[position] = address = tensors[source].data_ptr()
            if not address or address % _ALIGNMENT != misalignment:
                return None
        if device == CPU:
            moved = zip(self.slots, self.extents, strict=True)
            buffers = [(values[slot[0]], *extent[1:]) for slot, extent in moved]
            self.build.emulate(self.grid, self.block, values, self.shared_mem, buffers)
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            self.build.launch(device, stream, self.grid, self.block, values, self.shared_mem)
        return outputs


class Replays(dict[Any, list[Replay]]):
    """An op's replays, under keys that tell most of them apart."""

    def record(
        self, key: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], call: Call
    ) -> None:
        """Note a call. Its second occurrence makes a replay, so that one-off sizes cost little."""
        known = self.get(key)
        if known is None:
            if len(self) >= _MOST_KEYS:
                self.clear()
            self[key] = []
        else:
            try:
                self[key] = [Replay(inputs, outputs, call), *known[: _MOST_PER_KEY - 1]]
            except ValueError:
                return  # It went through a copy or scratch memory.
