"""The planar stack with its own weights for each sample, as the posterior of a VAE has."""

from collections.abc import Sequence

from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.flows.planar_per_sample import PerSamplePlanar, plan
from cupy_kernels.flows.row_group import MAX_DIM

from .operands import compute_type, dense, empty_like, per_sample_vectors
from .planar_formula import planar_formula

__all__ = ["MAX_DIM", "planar_per_sample_op"]

Options = tuple[float, bool]


def _allocate(tensors: Sequence[Tensor], options: Options, save: bool) -> list[Tensor]:
    z, _, _, b = tensors
    outputs = [empty_like(z), z.new_empty(size=z.shape[:-1])]
    if save:
        real = compute_type(z.dtype)
        outputs += [z.new_empty(b.numel(), dtype=real), z.new_empty(z.numel(), dtype=real)]
    return outputs


def _describe(tensors: Sequence[Tensor], inverse: bool) -> tuple[PerSamplePlanar, Tensor, Tensor]:
    """Return which kernel the tensors need, and ``w`` and ``u`` as it takes them."""
    z, w, u, _ = tensors
    dtype, weight_dtype = DTYPE_NAME[z.dtype], DTYPE_NAME[w.dtype]
    (w, w_aligned), (u, u_aligned) = per_sample_vectors(w, dtype), per_sample_vectors(u, dtype)
    aligned = w_aligned and u_aligned
    return PerSamplePlanar(z.shape[-1], dtype, weight_dtype, inverse, z.ndim - 1, aligned), w, u


def _forward(tensors: Sequence[Tensor], options: Options, outputs: Sequence[Tensor]) -> None:
    z, _, _, b = tensors
    eps, inverse = options
    y, log_det, *saved = outputs
    stack, w, u = _describe(tensors, inverse)
    rows = log_det.numel()
    arguments = (dense(z), w, u, b, y, log_det, *(saved or (None, None)), rows, b.shape[-1], eps)
    run(plan(stack, rows, device_of(z), False), *arguments)


def _backward(
    tensors: Sequence[Tensor],
    options: Options,
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor]:
    eps, inverse = options
    stack, w, u = _describe(tensors, inverse)
    rows = grads[1].numel()
    results = [empty_like(tensor) for tensor in tensors]
    arguments = (dense(tensors[0]), w, u, *kept, dense(grads[0]), grads[1].contiguous(), *results)
    run(plan(stack, rows, device_of(w), True), *arguments, rows, w.shape[-2], eps)
    return results


planar_per_sample_op = Op(
    "planar_per_sample",
    formula=planar_formula,
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
