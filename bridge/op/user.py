"""`bridge.op`: kernels as a torch op, for autograd, torch.compile and CUDA graphs."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from bridge.internals import dispatch_modes, in_forward_ad, is_batched, needs_formula
from bridge.tensors import PLAIN
from cupy_kernels.runtime.kernel import Kernel

from .autograd import gradients, keep
from .base import Op
from .bodies import Bodies
from .kernel_op import KernelOp

_PLAIN_TYPES: dict[str, Collection[type]] = {
    "Tensor": PLAIN,
    "float": (float, int),
    "SymInt": (int,),
    "bool": (bool,),
}


def op(
    name: str,
    forward: Kernel | Callable[..., Any],
    backward: Kernel | Callable[..., Any] | None = None,
    *,
    shape: Callable[..., Any] | None = None,
    sizes: Mapping[str, Callable[..., Any]] | None = None,
    launch: Callable[..., Any] | None = None,
    backward_launch: Callable[..., Any] | None = None,
    zero_gradients: bool = True,
    arrays: str = "torch",
) -> Any:
    """Make a torch op of a forward kernel and, optionally, a backward kernel; or of two functions.

    The kernels' parameters are filled by name. In `forward`, const pointers are the op's inputs,
    other pointers are its outputs, and numbers are arguments of the op, unless `sizes` gives
    them. `backward` may name any of these, reads `grad_y` for an output `y` and writes `grad_x`
    for an input `x`. Only the tensors that it reads are kept alive.

    A template such as `swish<float>` is instantiated for each dtype that the op meets. Each rule
    below is a function that names the op's arguments that it needs, as in `lambda x: x.shape`.

    A Python `forward` takes tensors, numbers and `None`, and returns one tensor or several. A
    Python `backward` names the arguments of `forward` that it needs. Its parameters that start
    with `grad` get the outputs' gradients, in order, and its others get the outputs. It returns
    a gradient for each tensor argument. Of the options, functions take `shape` and `arrays`.

    Args:
        name: Shown in profiles and graphs. Using it again leaves earlier ops as they were.
        forward: The kernel that fills the outputs.
        backward: The kernel for gradients. Without it, asking for one raises.
        shape: The output's shape, or a tuple of shapes for several outputs. By default, the one
            shape that all inputs must have.
        sizes: A rule for each number that follows from the arguments. By default a number named
            `n` is the count of the first input's elements.
        launch: `(grid, block)` or `(grid, block, shared_mem)`; it may name sizes too. By default,
            one thread for each element.
        backward_launch: The same for `backward`, if it differs.
        zero_gradients: Clear each `grad_x` first, so that `backward` may add to it or skip
            elements. Turn it off to save that pass if `backward` writes them all.
        arrays: With `"cupy"`, the functions get and return CuPy arrays, on torch's stream.
    """
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise ValueError(f"an op's name must be an identifier, such as 'swish', not {name!r}")
    # torch.compile's caches, on disk too, know an op only by its name. They would serve the
    # shapes and the backward graph of an earlier definition, so no two definitions share one.
    unique = f"{name}_{uuid.uuid4().hex[:8]}"
    if callable(forward) and not isinstance(forward, Kernel):
        if sizes or launch or backward_launch or not zero_gradients:
            raise TypeError("sizes, launch and zero_gradients are for kernels, not for functions")
        return Bodies(name, unique, forward, backward, shape, arrays)
    if not isinstance(forward, Kernel) or not isinstance(backward, Kernel | None):
        given = backward if isinstance(forward, Kernel) else forward
        raise TypeError(f"expected a kernel from bridge.kernel or %%cuda, got {given!r}")
    if arrays != "torch":
        raise TypeError("arrays is for functions, not for kernels")
    launches = (launch, backward_launch)
    kernels = KernelOp(
        name, unique, forward, backward, shape, sizes or {}, launches, zero_gradients
    )
    return UserOp(kernels, kernels.schema)


class UserOp(CustomOpDef):
    """An op as `bridge::name`, with the arguments that `schema` names and types.

    Its tensors and its other arguments, each in their order, are the op's tensors and options.
    A call skips the dispatcher, which costs more than a small kernel, unless something needs it.
    """

    def __init__(self, op: Op, schema: Mapping[str, str]) -> None:
        self._op = op
        self._types = [_PLAIN_TYPES[kind] for kind in schema.values()]
        parameters = ", ".join(f"{kind} {argument}" for argument, kind in schema.items())
        returns = "Tensor" if op.results == 1 else f"({', '.join(['Tensor'] * op.results)})"
        super().__init__("bridge", str(op.name), f"({parameters}) -> {returns}", self._run)
        self.register_kernel(None, self._run)
        self.register_fake(lambda *args: self._packed(op.allocate(*self._split(args), False)))
        self.register_autograd(self._differentiate, setup_context=self._keep)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or not self._is_plain(args):
            return self._opoverload(*args, **kwargs)
        return self._packed(self._op.directly(*self._split(args)))

    def __deepcopy__(self, memo: dict[int, Any]) -> UserOp:
        """Like a function, an op is shared by the copies of a module that holds it."""
        return self

    def _is_plain(self, args: tuple[Any, ...]) -> bool:
        if len(args) != len(self._types) or dispatch_modes() or needs_formula():
            return False
        for arg, types in zip(args, self._types, strict=True):
            if type(arg) not in types:
                return False
            if types is PLAIN and (arg.is_meta or arg.is_neg() or is_batched(arg)):
                return False
        return self._backward_fn == self._differentiate  # Unless the user registered another.

    def _split(self, args: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        pairs = list(zip(args, self._types, strict=False))
        tensors = [arg for arg, types in pairs if types is PLAIN]
        return tensors, tuple([arg for arg, types in pairs if types is not PLAIN])

    def _packed(self, results: Sequence[Tensor]) -> Any:
        return results[0] if self._op.results == 1 else tuple(results)

    def _run(self, *args: Any) -> Any:
        if in_forward_ad():  # torch would drop the tangents without a word.
            raise NotImplementedError(f"{self._op.name} has no forward-mode derivative")
        return self._packed(self._op.launch(*self._split(args), False))

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, options = self._split(inputs)
        keep(ctx, self._op, options, tensors, (output,) if self._op.results == 1 else output)

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = tuple(self._split(ctx.needs_input_grad)[0])
        found = iter(gradients(ctx, needs, grads, traced=True))
        return tuple(next(found) if types is PLAIN else None for types in self._types)
