"""`bridge.op`: kernels as a torch op, for autograd, torch.compile and CUDA graphs."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from bridge.modes import emulate_if_cpu
from cupy_kernels.runtime.kernel import Kernel

from .direct_op import DirectOp
from .recipe import GRAD, Recipe, Values, schema_type


def op(
    name: str,
    forward: Kernel,
    backward: Kernel | None = None,
    *,
    shape: Callable[..., Any] | None = None,
    sizes: Mapping[str, Callable[..., Any]] | None = None,
    launch: Callable[..., Any] | None = None,
    backward_launch: Callable[..., Any] | None = None,
    zero_gradients: bool = True,
) -> CustomOpDef:
    """Make a torch op of a forward kernel and, optionally, a backward kernel.

    The kernels' parameters are filled by name. In `forward`, const pointers are the op's inputs,
    other pointers are its outputs, and numbers are arguments of the op, unless `sizes` gives
    them. `backward` may name any of these, reads `grad_y` for an output `y` and writes `grad_x`
    for an input `x`. Only the tensors that it reads are kept alive.

    A template such as `swish<float>` is instantiated for each dtype that the op meets. Each rule
    below is a function that names the op's arguments that it needs, as in `lambda x: x.shape`.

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
    """
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise ValueError(f"an op's name must be an identifier, such as 'swish', not {name!r}")
    for kernel in (forward, *([] if backward is None else [backward])):
        if not isinstance(kernel, Kernel):
            raise TypeError(f"expected a kernel from bridge.kernel or %%cuda, got {kernel!r}")
    launches = (launch, backward_launch)
    recipe = Recipe(name, forward, backward, shape, sizes or {}, launches, zero_gradients)

    # torch.compile's caches, on disk too, know an op only by its name. They would serve the
    # shapes and the backward graph of an earlier definition, so no two definitions share one.
    unique = f"{name}_{uuid.uuid4().hex[:8]}"
    arguments = {parameter.name: schema_type(parameter) for parameter in recipe.arguments}
    forward_op = DirectOp(
        unique, arguments, len(recipe.outputs), recipe.run_forward, recipe.allocate_outputs
    )
    derivative = _Derivative(unique, recipe, arguments)
    forward_op.register_autograd(derivative.backward, setup_context=derivative.keep)
    return forward_op


class _Derivative:
    """The autograd formula of an op. Its kernel is an op too, so that tracers can see it."""

    def __init__(self, unique: str, recipe: Recipe, arguments: Mapping[str, str]) -> None:
        self._recipe = recipe
        self._forward_names = list(arguments)
        tensors = [name for name in recipe.saved if name in recipe.outputs]
        tensors += [GRAD + name for name in recipe.upstream]
        self._arguments = {**arguments, **dict.fromkeys(tensors, "Tensor")}
        if recipe.differentiated:
            self._op = DirectOp(
                f"{unique}_backward",
                self._arguments,
                len(recipe.differentiated),
                self._run,
                recipe.allocate_gradients,
            )
            self._op.register_autograd(self._refuse_second_derivative)

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Tensor | Sequence[Tensor]) -> None:
        recipe = self._recipe
        values = dict(zip(self._forward_names, inputs, strict=True))
        ctx.numbers = {name: value for name, value in values.items() if name not in recipe.inputs}
        values |= dict(zip(recipe.outputs, _as_tuple(output), strict=True))
        ctx.like = {
            name: (values[name].shape, values[name].dtype, values[name].device)
            for name in (*recipe.inputs, *recipe.outputs)
        }
        ctx.save_for_backward(*(values[name] for name in recipe.saved))
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe = self._recipe
        for name, needed in zip(self._forward_names, ctx.needs_input_grad, strict=False):
            if needed and name not in recipe.differentiated:
                raise RuntimeError(
                    f"{recipe.name} has no gradient for {name}: give bridge.op a backward kernel "
                    f"that writes {GRAD}{name}, or detach {name}"
                )
        values = ctx.numbers | dict(zip(recipe.saved, ctx.saved_tensors, strict=True))
        for name, grad in zip(recipe.outputs, grads, strict=True):
            if name in recipe.upstream:
                values[GRAD + name] = _zeros(*ctx.like[name]) if grad is None else grad
            elif grad is not None and ctx.like[name][1].is_floating_point:
                raise RuntimeError(
                    f"{recipe.name} has no gradient through {name}: give bridge.op a backward "
                    f"kernel that reads {GRAD}{name}, or detach {name}"
                )
        for name in recipe.inputs:
            if name not in values:  # It was not kept, but the rules may ask for its shape.
                values[name] = _zeros(*ctx.like[name])
        results = _as_tuple(self._op(*(values[name] for name in self._arguments)))
        gradients = dict(zip(recipe.differentiated, results, strict=True))
        return tuple(gradients.get(name) for name in self._forward_names)

    def _run(self, values: Values) -> list[Tensor]:
        with emulate_if_cpu(values[self._recipe.inputs[0]]):
            return self._recipe.run_backward(values)

    def _refuse_second_derivative(self, ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(f"{self._recipe.name} has no second derivative")


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _as_tuple(result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)
