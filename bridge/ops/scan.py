"""Launches cumsum and cumprod."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.launch import DTYPE_NAME, device_of, run
from bridge.op.base import Op
from cupy_kernels.reductions.scan import PACK, Scan, plan_scan

# Exported programs hold places in this list.
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64)


class Options(NamedTuple):
    """A tracer hands them back as a plain tuple.

    Attributes:
        place: that of the result's dtype in `DTYPES`.
        lead: how many zeros come before a plain cumsum, as an exclusive one is written.
    """

    dim: int
    reverse: bool
    place: int
    lead: int = 0


def _launch(
    job: str,
    x: Tensor,
    result: Tensor,
    dim: int,
    reverse: bool,
    mask: Tensor | None = None,
    masked: str = "MASK_INPUT",
    forward: Sequence[Tensor | None] = (None, None),
) -> None:
    """`forward` holds the input and the result of the cumprod whose gradient this is.

    Where the result is longer than x, it starts with zeros.
    """
    shape = x.shape or (1,)
    lead = (result.shape or (1,))[dim] - shape[dim]
    outer, length, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    lines = x.resolve_neg().reshape(outer, length * inner)
    lines = lines if lines.stride(1) == 1 else lines.contiguous()
    stride = lines.stride(0) if outer > 1 else 0
    lines = lines.as_strided(((outer - 1) * stride + length * inner,), (1,))
    mask, *forward = (t if t is None else t.resolve_neg().contiguous() for t in (mask, *forward))
    starts = [t.data_ptr() // t.itemsize for t in (lines, mask, result) if t is not None]
    aligned = math.gcd(PACK, length, stride, *starts) == PACK
    dtypes = DTYPE_NAME[x.dtype], DTYPE_NAME[result.dtype]
    scan = Scan(job, *dtypes, bool(reverse), "NO_MASK" if mask is None else masked, lead > 0)
    plan = plan_scan(scan, outer, lead + length, inner, aligned, device_of(x))
    sizes, totals = (outer, lead + length, inner, stride, lead, plan.segments, plan.span), None
    if plan.before:
        real = torch.float64 if "float64" in dtypes else torch.float32
        totals = x.new_empty(size=(outer * inner, plan.segments, 2), dtype=real)
        run(plan.before[0], lines, mask, *forward, totals, None, *sizes)
        run(plan.before[1], totals, plan.segments)
    run(plan.scan, lines, mask, *forward, totals, result, *sizes)


def _formula(job: str, x: Tensor, *rest: Any) -> tuple[Tensor]:
    *masks, dim, reverse, place, lead = rest
    x = x * masks[0] if masks else x
    x = x.flip(dim) if reverse else x
    y = (torch.cumsum if job == "SUM" else torch.cumprod)(x, dim, dtype=DTYPES[place])
    if lead:
        y = F.pad(y, (0, 0) * (x.ndim - 1 - dim) + (lead, 0)).contiguous()
    return (y.flip(dim) if reverse else y,)


def _allocate(tensors: Sequence[Tensor], options: Options, save: bool) -> list[Tensor]:
    x, (dim, _, place, lead) = tensors[0], options
    shape = [size + lead if each == dim else size for each, size in enumerate(x.shape)]
    return [x.new_empty(shape, dtype=DTYPES[place])]


class _Scan(Op):
    """As in torch, a sum keeps nothing but its mask, and a product its input and its result."""

    wants_shapes = True

    def __init__(self, name: str, job: str, reads: Sequence[int]) -> None:
        self._job, self.reads, self.kept = job, reads, (0,) if job == "PRODUCT" else ()
        super().__init__(
            name,
            formula=functools.partial(_formula, job),
            allocate=_allocate,
            forward=self._forward,
            backward=self._backward,
            results=1,
        )

    def _forward(
        self, tensors: Sequence[Tensor], options: Options, outputs: Sequence[Tensor]
    ) -> None:
        x, *masks = tensors
        _launch(self._job, x, outputs[0], *options[:2], masks[0] if masks else None)

    def _backward(
        self,
        tensors: Sequence[Tensor],
        options: Options,
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        (x, *masks), (dim, reverse, _, lead) = tensors, options
        grad = grads[0].narrow(dim, lead, x.shape[dim]) if lead else grads[0]
        grad_x = self.empty_gradient(x)
        if self._job == "SUM":
            mask = masks[0] if masks else None
            _launch("SUM", grad, grad_x, dim, not reverse, mask, "MASK_RESULT")
        else:
            _launch("PRODUCT_GRADIENT", grad, grad_x, dim, True, forward=(x, *kept))
        return [grad_x, *[None] * len(masks)]


cumsum_op = _Scan("cumsum", "SUM", reads=())
masked_cumsum_op = _Scan("masked_cumsum", "SUM", reads=(1,))
cumprod_op = _Scan("cumprod", "PRODUCT", reads=(0,))
