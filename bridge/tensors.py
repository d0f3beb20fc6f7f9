"""Reads torch tensors for a checked launch."""

from collections.abc import Sequence
from typing import Any

import torch

from cupy_kernels.runtime import installation
from cupy_kernels.runtime.device import CPU

DTYPE_NAME = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)

# Other subclasses may have no memory, or give operations another meaning.
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})

TensorKey = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]

installation.require_cuda(int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None)


def describe(tensor: Any) -> tuple[int, str, int, bool]:
    """Return address, dtype, device index and whether ``tensor`` is contiguous.

    Refuses tensors whose memory does not hold their values.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch tensor, got {type(tensor).__name__}")
    if tensor.is_cuda:
        device = tensor.get_device()
    elif tensor.is_cpu:
        device = CPU
    else:
        raise ValueError(f"expected a CUDA or CPU tensor, got one on device {tensor.device}")
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise TypeError(
            f"this {type(tensor).__name__} has no plain memory: it is sparse, fake, sharded or "
            "inside a torch.func transform"
        )
    if (reach := span(tensor)) and not holds(tensor, reach):
        raise ValueError("its storage has been freed or shrunk, and no longer holds its elements")
    dtype = tensor.dtype
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        raise ValueError(
            "its memory lacks a pending negation or conjugation; "
            "call .resolve_neg() or .resolve_conj() first"
        )
    return address, DTYPE_NAME[dtype], device, tensor.is_contiguous()


def holds(tensor: torch.Tensor, reach: int) -> bool:
    """Tell whether the storage still has ``reach`` elements from the first of ``tensor`` on."""
    return (tensor.storage_offset() + reach) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def signature(tensor: torch.Tensor) -> TensorKey:
    """Return all that a plan may know of ``tensor``. The last is its offset from 16 bytes."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


def strides(tensor: torch.Tensor) -> Sequence[int]:
    """Return the strides of ``tensor`` in elements."""
    return tensor.stride()


def span(tensor: torch.Tensor) -> int:
    """Count the elements of memory from the first of ``tensor`` to its last, gaps included."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0


def addresses(tensor: torch.Tensor) -> range:
    """The bytes from the first element of ``tensor`` to its last."""
    return range(tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.itemsize)
