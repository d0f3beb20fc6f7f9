"""Puts a stack's tensors into the form in which its kernels read them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cupy_kernels.flows.row_group import widest_pack


def dense(tensor: Tensor) -> Tensor:
    """Return ``tensor``, or a copy if it is not contiguous and aligned for 128-bit accesses."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def broadcast_batches(tensors: Mapping[str, tuple[Tensor, int]]) -> list[Tensor]:
    """Expand tensors to one batch shape. Each comes with how many last axes are not batch axes."""
    batches = [tensor.shape[: tensor.ndim - own] for tensor, own in tensors.values()]
    if all([batch == batches[0] for batch in batches]):
        return [tensor for tensor, _ in tensors.values()]
    try:
        batch = torch.broadcast_shapes(*batches)
    except RuntimeError:
        shapes = [f"{name} {tuple(shape)}" for name, shape in zip(tensors, batches, strict=True)]
        raise ValueError(f"the batch axes do not broadcast: {', '.join(shapes)}") from None
    return [t.expand(*batch, *t.shape[t.ndim - own :]) for t, own in tensors.values()]


def empty_like(tensor: Tensor) -> Tensor:
    """Allocate a contiguous twin, which takes half the host time of ``new_empty``."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def per_sample_vectors(vectors: Tensor, dtype: str) -> tuple[Tensor, bool]:
    """Return weights of shape ``(..., K, D)`` with a last stride of 1; slices stay views.

    Also tells whether they allow the widest accesses of a kernel whose samples have ``dtype``.
    """
    *strides, last = vectors.stride()
    dim = vectors.shape[-1]
    if last != 1 and dim > 1:
        return dense(vectors), True
    start = vectors.data_ptr() // vectors.itemsize
    return vectors, math.gcd(start, *strides) % widest_pack(dim, dtype) == 0


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that arithmetic on ``dtype`` is done in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
