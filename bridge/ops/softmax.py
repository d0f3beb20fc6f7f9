"""A softmax by itself. As torch's does, its backward reads the result and not the input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_traced, needs_formula
from bridge.op.base import Needs, Op
from cupy_kernels.reductions.ir.builder import Builder, normalize_dims
from cupy_kernels.reductions.ir.nodes import Chain, Output

from .chain import Executor


class Softmax(Executor):
    """Runs `chain`, which is a softmax along `dim`, or with `is_log` its logarithm."""

    def __init__(self, chain: Chain, is_log: bool, dim: int) -> None:
        super().__init__(chain)
        self._trained = _FromResult(chain, is_log, dim)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        is_trained = tensors[0].requires_grad and torch.is_grad_enabled()
        if is_trained and not (is_traced() or needs_formula()):
            return tuple(self._trained.directly(tensors, ()))
        return super().__call__(*tensors)


def _gradient(softmax: Chain, is_log: bool, dim: int) -> Chain:
    """The input's gradient, from the result y and its gradient g."""
    (x,), (output,), builder = softmax.inputs, softmax.outputs, Builder()
    y, g = (builder.input(x.shape, output.dtype) for _ in range(2))
    dims = normalize_dims(dim, len(x.shape))
    if is_log:
        total = builder.reduce("sum", g, dims)
        gradient = builder.sub(g, builder.mul(builder.pointwise("exp", y), total))
    else:
        gradient = builder.mul(y, builder.sub(g, builder.reduce("sum", builder.mul(g, y), dims)))
    return builder.finish([Output(gradient, x.dtype)])


class _FromResult(Op):
    """Two chains as one op: the softmax, and the gradient from its result."""

    reads, kept = (), (0,)

    def __init__(self, chain: Chain, is_log: bool, dim: int) -> None:
        self._value, self._gradient = Executor(chain), Executor(_gradient(chain, is_log, dim))
        self._is_log, self._dim = is_log, dim
        super().__init__(
            None,
            formula=None,
            backward=self._backward,
            results=1,
            replay=False,  # The executors replay their own launches.
        )

    def compute(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        return self._value(*tensors)

    def _backward(
        self,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
    ) -> Sequence[Tensor]:
        return self._gradient(*kept, *grads)

    def traced_backward(self, *arguments: Any) -> Sequence[Tensor | None]:
        """The same in torch, for second derivatives and batches of gradients."""
        _, _, (result,), (grad,), _ = arguments
        y, g = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (result, grad))
        if self._is_log:
            return [g - y.exp() * g.sum(self._dim, keepdim=True)]
        return [y * (g - (g * y).sum(self._dim, keepdim=True))]
