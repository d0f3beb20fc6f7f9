"""A torch custom op that skips the dispatcher when nothing but autograd is watching.

The dispatcher's Python layers cost more than a small kernel, and import dynamo at first use.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.library import CustomOpDef

from bridge.tensors import PLAIN

from .base import needs_formula

Results = Tensor | tuple[Tensor, ...]
Implementation = Callable[[dict[str, Any]], list[Tensor]]

_PLAIN_TYPES: dict[str, Collection[type]] = {
    "Tensor": PLAIN,
    "float": (float, int),
    "SymInt": (int,),
    "bool": (bool,),
}


class DirectOp(CustomOpDef):
    """The op `bridge::name`, from the names and schema types of its arguments.

    `run` computes its `results` tensors and `allocate` only makes them; both take a dict of the
    arguments.
    """

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, str],
        results: int,
        run: Implementation,
        allocate: Implementation,
    ) -> None:
        def positional(implementation: Implementation) -> Callable[..., Results]:
            def call(*args: Any) -> Results:
                if forward_ad._current_level >= 0:  # torch would drop the tangents without a word.
                    raise NotImplementedError(f"{name} has no forward-mode derivative")
                tensors = implementation(dict(zip(arguments, args, strict=True)))
                return tensors[0] if results == 1 else tuple(tensors)

            return call

        parameters = ", ".join(f"{kind} {argument}" for argument, kind in arguments.items())
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        self._run = positional(run)
        self._types = [_PLAIN_TYPES[kind] for kind in arguments.values()]
        super().__init__("bridge", name, f"({parameters}) -> {returns}", self._run)
        self.register_kernel(None, self._run)
        self.register_fake(positional(allocate))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or not self._is_plain(args):
            return self._opoverload(*args, **kwargs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return _Differentiable.apply(*args, self)
        return self._run(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> DirectOp:
        """Like a function, an op is shared by the copies of a module that holds it."""
        return self

    def _is_plain(self, args: tuple[Any, ...]) -> bool:
        if len(args) != len(self._types) or torch._C._len_torch_dispatch_stack() or needs_formula():
            return False
        for arg, types in zip(args, self._types, strict=True):
            if type(arg) not in types or (types is PLAIN and not _has_plain_memory(arg)):
                return False
        return True


def _has_plain_memory(tensor: Tensor) -> bool:
    batched = torch._C._functorch.is_legacy_batchedtensor(tensor)
    return not (tensor.is_meta or tensor.is_neg() or batched)


class _Differentiable(torch.autograd.Function):
    """Runs the op's registered autograd formula. The op comes last, after its own arguments."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Results:
        *inputs, ctx.op = args
        results: Results = ctx.op._run(*inputs)
        if ctx.op._setup_context_fn:
            ctx.op._setup_context_fn(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *ctx.op._backward_fn(ctx, *grads), None
