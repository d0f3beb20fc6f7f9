"""Views of one library's memory in the other, and one stream for both."""

import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from cupy_kernels.runtime.device import CPU, check_process
from cupy_kernels.runtime.installation import load_cupy

from .tensors import describe


def to_cupy(tensor: torch.Tensor) -> Any:
    """Return a CuPy array on the memory of a CUDA ``tensor``, with its strides. Never copies.

    The array keeps the memory alive. No stream waits for another, so use the array inside
    ``torch_stream()``. Autograd does not see what CuPy writes to it.
    """
    if describe(tensor)[2] == CPU:
        raise ValueError("to_cupy needs a CUDA tensor, got one on the CPU; it never copies")
    check_process()
    cupy = load_cupy()
    # torch's guard, unlike CuPy's, makes no context on the GPU that it goes back to.
    with torch.cuda.device(tensor.get_device()):
        # A capsule, unlike __dlpack__, costs no event and is safe under graph capture.
        if tensor.dtype != torch.bfloat16:
            return cupy.from_dlpack(to_dlpack(tensor.detach()))
        return cupy.from_dlpack(to_dlpack(tensor.detach().view(torch.int16))).view(_bfloat16())


def to_torch(array: Any) -> torch.Tensor:
    """Return a tensor on the memory of a CuPy ``array``, with its strides. Never copies.

    The tensor keeps the memory alive, and torch's current stream waits for CuPy's.
    """
    cupy = load_cupy()
    if not isinstance(array, cupy.ndarray):
        raise TypeError(f"to_torch needs a CuPy array, got {type(array).__name__}")
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        raise ValueError(
            f"torch cannot view the byte strides {array.strides}: they must be whole elements, "
            "and not negative. Pass array.copy()"
        )
    is_bfloat16 = array.dtype.name == "bfloat16"
    with torch.cuda.device(array.device.id):
        theirs = torch.cuda.current_stream(array.device.id).cuda_stream
        # To DLPack, -1 means that no wait is needed, and 1 is the default stream.
        stream = -1 if theirs == cupy.cuda.get_current_stream().ptr else theirs or 1
        tensor = from_dlpack(
            (array.view("int16") if is_bfloat16 else array).__dlpack__(stream=stream)
        )
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


@contextmanager
def torch_stream() -> Iterator[None]:
    """Run the CuPy code inside on the device and stream that are torch's on entry."""
    cuda = load_cupy().cuda
    if not torch.cuda.is_available():
        raise RuntimeError("torch_stream needs a CUDA device, and torch finds none")
    stream = torch.cuda.current_stream()
    with (
        torch.cuda.device(stream.device_index),
        cuda.Stream.from_external(_Exported(stream)) if stream.cuda_stream else cuda.Stream.null,
    ):
        yield


@contextmanager
def torch_memory() -> Iterator[None]:
    """Have torch allocate for the CuPy code inside, so that CUDA graphs keep its arrays."""
    cuda = load_cupy().cuda

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", cuda.Device().id))
        memory = cuda.UnownedMemory(owner.data_ptr(), size, owner, owner.get_device())
        return cuda.MemoryPointer(memory, 0)

    with cuda.using_allocator(allocate):
        yield


class _Exported:
    """A torch stream under the CUDA stream protocol, which not every torch speaks."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream.cuda_stream


@functools.cache
def _bfloat16() -> Any:
    if importlib.util.find_spec("ml_dtypes") is None:
        raise ImportError(
            "CuPy needs ml_dtypes for bfloat16. To fix it, run: pip install ml_dtypes"
        )
    return importlib.import_module("ml_dtypes").bfloat16
