"""Puts a stack's tensors into the form in which its kernels read them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bridge.launch import strided
from cupy_kernels.flows.row_group import widest_pack
from cupy_kernels.runtime.arguments import Strided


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


def per_sample_views(
    vectors: Sequence[Tensor], numbers: Sequence[Tensor], dtype: str
) -> tuple[list[Strided], bool]:
    """Give weights of shapes ``(..., K, D)`` and ``(..., K)`` exactly two batch axes.

    Slices and broadcasts stay views. Also tells whether the vectors allow the widest accesses of
    a kernel whose samples have ``dtype``.
    """
    *batch, layers, dim = vectors[0].shape
    shape = (torch.Size(batch[:-1]).numel(), batch[-1], layers)
    views = [vector.reshape(*shape, dim) for vector in vectors]
    views = [view if view.stride(3) == 1 or dim == 1 else view.contiguous() for view in views]
    pack = widest_pack(dim, dtype)
    aligned = all([_is_aligned(view, pack) for view in views])
    views += [number.reshape(shape) for number in numbers]
    return [strided(view) for view in views], aligned


def _is_aligned(view: Tensor, pack: int) -> bool:
    outer, inner, layer, _ = view.stride()
    return (view.data_ptr() // view.itemsize | outer | inner | layer) % pack == 0
