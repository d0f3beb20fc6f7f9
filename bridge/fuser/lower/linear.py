"""Linear layers: torch runs the matmul, and the chains at both sides take what else there is."""

import torch
import torch.nn.functional as F

from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import dense_strides

from ..errors import UnsupportedError
from .layout import autocasted
from .lazy import Lazy, Role, floating, fused
from .table import Kind, lowers

_NO_KERNEL = "it has no kernel"


@lowers("linear", kind=Kind.TORCH, looks_ahead=True)
def linear(input: Lazy, weight: Lazy, bias: Lazy | None = None, *, feeds_chain: bool) -> Lazy:
    operands = tuple(floating(x) for x in (input, weight, bias) if x is not None)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise UnsupportedError(_NO_KERNEL)
    shape = (*input.shape[:-1], weight.shape[0])
    dtypes = [autocasted(x) for x in operands]
    result = Lazy(shape, dtypes[0], input.device, dense_strides(shape), Role.TORCH, operands)
    result.call, result.reason = F.linear, _NO_KERNEL
    result.autocasts = input.build is not None and result.dtype != input.dtype
    # cuBLAS adds a bias for nothing, but its gradient takes torch a pass, which a chain saves.
    if bias is None or len(set(dtypes)) > 1 or not (feeds_chain and torch.is_grad_enabled()):
        return result
    result.operands = (input, weight)
    result.reason += ", but its bias is moved to the next one"
    biased = fused(Role.POINTWISE, Builder.add, [result, bias], result.dtype, dense_strides)
    biased.label = "bias"
    return biased
