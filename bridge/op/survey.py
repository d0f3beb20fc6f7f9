"""Watches one ordinary call, to learn whether a CUDA graph could stand for it, and would pay."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bridge.modes import Issued
from cupy_kernels.runtime.arguments import Strided

from .recording import ALLOCATORS, Recording

# What the host takes for an op of torch or a launch of ours. A replay takes about two of these.
_STEP_SECONDS, _FEWEST_STEPS = 30e-6, 3
# Where the GPU needs this many times as long as the host, a graph would only hold memory.
_GPU_BOUND = 3
# A step's result is written and read again, and convs do not run at the speed of memory.
_PASSES = 3
# The share of the GPU's time that copies may take: always, and where a host that is this many
# times slower would set the pace.
_NEGLIGIBLE, _TOLERABLE, _SLOW_HOST = 0.02, 0.1, 2.5
_WAITING = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


class Survey(Recording):
    """Unlike a `Recording`, it only counts, and keeps no tensor alive.

    Attributes:
        obstacle: why no graph can do what the call did; empty if one can.
        draws: whether it drew random numbers.
        written: the storages that it wrote in place, by address.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.launches = self  # type: ignore[assignment]
        self.obstacle, self.draws, self.written = "", False, set[int]()
        self._device, self._steps, self._bytes = device, 0, 0

    def append(self, issued: Issued) -> None:
        self._steps += 1
        pairs = zip(issued.kernel.signature.parameters, issued.args, strict=True)
        arrays = [arg.array if type(arg) is Strided else arg for p, arg in pairs if not p.const]
        self._note_written(arrays)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        tensors += results[:1]  # Attention also gives its seed, on the CPU unless it is captured.
        if name == "lift_fresh" or any(tensor.device != self._device for tensor in tensors):
            self._refuse(f"{name} uses a tensor from the CPU or another device")
        elif _waits(func, name, tensors):
            self._refuse(f"{name} makes the host wait for the GPU")
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        if func._schema.is_mutable:
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            self._note_written(given.get(a.name) for a in func._schema.arguments if a.is_write)
        elif not func.is_view:
            self._bytes += sum(t.nbytes for t in results if t.layout is torch.strided)
        self._steps += not func.is_view and name not in ALLOCATORS
        return result

    def cost(self, copied: Sequence[Tensor]) -> str:
        """Why a replay that must copy these tensors in and out would not pay; empty if it would."""
        rate, host = _bytes_per_second(self._device), self._steps * _STEP_SECONDS
        gpu, copies = _PASSES * self._bytes / rate, 2 * sum(t.nbytes for t in copied) / rate
        if self._steps < _FEWEST_STEPS:
            return "they are too few to gain by it"
        if gpu > _GPU_BOUND * host:
            return "the GPU sets the pace, not the host"
        share = _TOLERABLE if gpu < _SLOW_HOST * host else _NEGLIGIBLE
        if gpu + copies > host and copies > share * gpu:
            return "copying the inputs and results would cost more than it saves"
        return ""

    def _refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _note_written(self, values: Iterable[Any]) -> None:
        tensors = filter(torch.is_tensor, tree_leaves(list(values)))
        self.written.update(storage_of(t) for t in tensors if t.layout is torch.strided)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _waits(func: Any, name: str, tensors: Sequence[Tensor]) -> bool:
    if name.startswith("index"):  # Only a mask has to be counted.
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors[1:])
    return not _WAITING.isdisjoint(func.tags) or name == "_linalg_check_errors"


@functools.cache
def _bytes_per_second(device: torch.device) -> float:
    card = torch.cuda.get_device_properties(device)
    return float(2e3 * card.memory_clock_rate * card.memory_bus_width / 8)
