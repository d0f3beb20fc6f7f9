"""What host code asks of Python. `include/runtime.cpp` finds these by name."""

import builtins
import ctypes
import inspect
import math
import numbers
import operator as operator
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bridge.internals import current_device
from bridge.internals import exchange_frame_hook as exchange_frame_hook
from bridge.modes import state as state
from bridge.tensors import addresses
from cupy_kernels.runtime.device import CPU, get_device
from cupy_kernels.runtime.installation import load_cupy

from .aten import resolve as resolve

# The tensors whose addresses the running function has taken.
Taken = dict[int, "weakref.ref[torch.Tensor]"]

Tensor, Device, Tuple, Bool, Integral = torch.Tensor, torch.device, tuple, bool, numbers.Integral
FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_BY_ADDRESS = 4  # cudaMemcpyDefault

allocations: dict[int, torch.Tensor] = {}


class ArgumentError(TypeError):
    """The arguments do not fit a function of an extension."""


def error(kind: str, message: str) -> Exception:
    """Return the built-in exception `kind`."""
    raised: Exception = getattr(builtins, kind)(message)
    return raised


def mismatch(what: str, expected: str, given: Any) -> Exception:
    """Return the error for a value that C++ cannot take."""
    shown = repr(given) if isinstance(given, int | float | None) else type(given).__name__
    return ArgumentError(f"{what} must be {expected}, not {shown}")


def warn(message: str) -> None:
    """`TORCH_WARN`."""
    warnings.warn(message, stacklevel=2)


def assign(module: ModuleType, name: str, value: Any) -> None:
    """`m.attr(name) = value`."""
    setattr(module, name, value)


def define(module: ModuleType, function: Callable[..., Any], extra: list[Any]) -> None:
    """`m.def`. `extra` has a docstring, and for each `py::arg` its name and maybe its default."""
    name, earlier = function.__name__, vars(module).get(function.__name__)
    if named := [each for each in extra if isinstance(each, tuple)]:
        function = _with_keywords(function, named)
    setattr(module, name, _either(earlier, function) if earlier else function)


def _with_keywords(function: Callable[..., Any], named: list[Any]) -> Callable[..., Any]:
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    signature = inspect.Signature(
        [inspect.Parameter(name, kind, default=(*rest, required)[0]) for name, *rest in named]
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == len(named):
            return function(*args)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as cause:
            raise ArgumentError(f"{function.__name__}{signature}: {cause}") from None
        bound.apply_defaults()
        return function(*bound.args)

    return call


def _either(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return first(*args, **kwargs)
        except ArgumentError:
            return second(*args, **kwargs)

    return call


def is_contiguous(tensor: torch.Tensor, layout: torch.memory_format) -> bool:
    """`is_contiguous` with a memory format."""
    return tensor.is_contiguous(memory_format=layout)


def tensor(data: Any, dtype: torch.dtype | None, device: torch.device | None) -> torch.Tensor:
    """`torch::tensor`."""
    return torch.tensor(data, dtype=dtype, device=device)


def from_blob(
    address: int, shape: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """`torch::from_blob`: a tensor on memory that it does not own."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu":
        memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    else:
        cupy = load_cupy()
        pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None), 0)
        memory = torch.as_tensor(cupy.ndarray(size, "uint8", pointer))
    return memory.view(dtype).view(shape)


def exchange_grad_mode(enabled: bool) -> bool:
    """Set whether autograd records, and return whether it did."""
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(enabled)
    return before


def leave_emulator(arguments: tuple[Any, ...]) -> bool:
    """Stop emulating if an argument is on a GPU, and tell whether one is."""
    leaves = tree_leaves(arguments)
    state.emulating = not any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)
    return not state.emulating


def return_to_emulator() -> None:
    """Undo `leave_emulator`."""
    state.emulating = True


def exchange_device(index: int) -> int:
    """Make GPU `index` the current one unless it is -1, and return the one that was."""
    if state.emulating and not torch.cuda.is_initialized():
        return 0
    before: int = current_device()
    if index not in (-1, before):
        torch.cuda.set_device(index)
    return before


def has_gpu() -> bool:
    """`torch::cuda::is_available`."""
    return state.emulating or torch.cuda.is_available()


def synchronize() -> None:
    """`cudaDeviceSynchronize`. The emulator has nothing to wait for."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def card(index: int) -> tuple[str, int, int, int, int, int, int]:
    """Return the fields of `cudaDeviceProp` that differ between cards."""
    threads = 2048
    if not state.emulating:
        index = exchange_device(-1) if index < 0 else index
        threads = torch.cuda.get_device_properties(index).max_threads_per_multi_processor
    found = get_device(CPU if state.emulating else index)
    major, minor = divmod(found.arch, 10)
    sizes = found.l2_bytes, found.shared_per_block
    return found.name, major, minor, found.multiprocessors, threads, *sizes


def allocate(size: int) -> int:
    """`cudaMalloc`, from torch's allocator."""
    memory = torch.empty(size, dtype=torch.uint8, device="cpu" if state.emulating else "cuda")
    allocations[memory.data_ptr()] = memory
    return memory.data_ptr()


def free(address: int) -> None:
    """`cudaFree`."""
    if allocations.pop(address, None) is None and address:
        raise RuntimeError(f"cudaFree of {address:#x}, which cudaMalloc did not return")


def copy(target: int, source: int, size: int, stream: int, waits: bool, taken: Taken) -> None:
    """`cudaMemcpy` and `cudaMemcpyAsync`."""
    if _on_cpu("cudaMemcpy", (target, source), size, taken):
        ctypes.memmove(target, source, size)
        return
    runtime, stream = load_cupy().cuda.runtime, stream or torch.cuda.current_stream().cuda_stream
    runtime.memcpyAsync(target, source, size, _BY_ADDRESS, stream)
    if waits:
        runtime.streamSynchronize(stream)


def fill(target: int, byte: int, size: int, stream: int, taken: Taken) -> None:
    """`cudaMemset` and `cudaMemsetAsync`."""
    if _on_cpu("cudaMemset", (target,), size, taken):
        ctypes.memset(target, byte, size)
    else:
        stream = stream or torch.cuda.current_stream().cuda_stream
        load_cupy().cuda.runtime.memsetAsync(target, byte, size, stream)


def owner(address: int, taken: Taken) -> torch.Tensor | None:
    """Return the longest known tensor that holds `address`."""
    holders = [each for each in _known(taken) if address in addresses(each)]
    return max(holders, key=lambda each: addresses(each).stop, default=None)


def _known(taken: Taken) -> Iterator[torch.Tensor]:
    alive = (reference() for reference in taken.values())
    yield from (each for each in alive if each is not None)
    yield from list(allocations.values())


def _on_cpu(call: str, pointers: tuple[int, ...], size: int, taken: Taken) -> bool:
    """Tell whether to use the host's own memory functions, which would not notice an overrun."""
    owners = [(address, owner(address, taken)) for address in pointers]
    for address, found in owners:
        if found is not None:
            storage = found.untyped_storage()
            if size > (room := storage.data_ptr() + storage.nbytes() - address):
                raise RuntimeError(f"{call} of {size} bytes, where the tensor has {room}")
    on_gpu = any(found is not None and found.is_cuda for _, found in owners)
    return not on_gpu and (state.emulating or not torch.cuda.is_available())
