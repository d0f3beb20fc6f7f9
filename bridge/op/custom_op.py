"""Any op as a torch custom op, for torch.compile and torch.export. Graphs hold its name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.types import Number

from bridge.modes import emulate_if_cpu

from .autograd import Gradients, by_formula, gradients, keep

if TYPE_CHECKING:
    from .base import Op

ops: dict[str, Op] = {}
# An op named `family:text` is made from that text, for a device, when a graph asks for it.
families: dict[str, Callable[[str, torch.device], Op]] = {}

# "w" is an integer in two halves, since a float would round a seed. Older programs have "i".
_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float}
_HALF = 2**32


def call(name: str, tensors: Sequence[Tensor], options: Sequence[Any] = ()) -> list[Tensor]:
    """The op's results, followed by what it keeps for backward."""
    save = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    types, numbers = _as_floats(options)
    return _forward(f"{types}|{name}", list(tensors), numbers, save)


def call_backward(
    name: str,
    tensors: Sequence[Tensor],
    options: Sequence[Any],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> Gradients:
    """The gradients that ``needs`` marks, and None for the others."""
    found = iter(_backward(name, *map(list, (tensors, options, kept, grads, needs))))
    return [next(found) if need else None for need in needs]


def _as_floats(options: Sequence[Any]) -> tuple[str, list[Number]]:
    """A letter for each option's type, and the values: torch.export cannot save a mixed list."""
    types = ""
    numbers: list[Number] = []
    for option in options:
        if isinstance(option, (int, torch.SymInt)) and not isinstance(option, bool):
            types += "w"
            numbers += [float(option // _HALF), float(option % _HALF)]
        else:
            types += "b" if isinstance(option, bool) else "f"
            numbers.append(float(option))
    return types, numbers


def _from_floats(types: str, numbers: Sequence[Any]) -> list[Any]:
    rest = iter(numbers)
    return [
        int(next(rest)) * _HALF + int(next(rest)) if letter == "w" else _TYPES[letter](next(rest))
        for letter in types
    ]


def _find(name: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> tuple[Op, Any]:
    types, _, name = name.rpartition("|")
    options = _from_floats(types, numbers) if types else numbers
    family, _, text = name.partition(":")
    return families[family](text, tensors[0].device) if text else ops[name], tuple(options)


@torch.library.custom_op("cupy_kernels::fused_forward", mutates_args=())
def _forward(name: str, tensors: list[Tensor], options: list[Number], save: bool) -> list[Tensor]:
    op, numbers = _find(name, tensors, options)
    with emulate_if_cpu(tensors[0]):
        return list(op.launch(tensors, numbers, save))


@_forward.register_fake
def _(name: str, tensors: list[Tensor], options: list[Number], save: bool) -> list[Tensor]:
    op, numbers = _find(name, tensors, options)
    return list(op.allocate(tensors, numbers, save))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    name, tensors, options, ctx.has_kept = inputs
    op, numbers = _find(name, tensors, options)
    ctx.needs = tuple(tensor.requires_grad for tensor in tensors)
    keep(ctx, op, numbers, tensors, output)
    constants = [output[index] for index in op.constants(ctx.needs)]
    ctx.mark_non_differentiable(*constants, *output[op.results :])


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    grads = grads[: ctx.op.results]
    # An exported graph may be differentiated although it was traced without gradients.
    if ctx.has_kept:
        found = gradients(ctx, ctx.needs, grads, traced=True)
    else:
        found = by_formula(ctx, ctx.needs, grads)
    # torch takes an empty list for a list of tensors, and expects one back.
    return None, list(found), None if ctx.options else [], None


_forward.register_autograd(_differentiate, setup_context=_keep)


@torch.library.custom_op("cupy_kernels::fused_backward", mutates_args=())
def _backward(
    name: str,
    tensors: list[Tensor],
    options: list[Number],
    kept: list[Tensor],
    grads: list[Tensor],
    needs: list[bool],
) -> list[Tensor]:
    op, numbers = _find(name, tensors, options)
    found = op.launch_backward(tensors, numbers, kept, grads, tuple(needs))
    wanted = [grad for grad, need in zip(found, needs, strict=True) if need and grad is not None]
    # Gradients may be slices of one buffer, which a custom op must not return.
    return [grad if grad._base is None else _unshared(grad) for grad in wanted]


def _unshared(view: Tensor) -> Tensor:
    return view if view.untyped_storage().nbytes() == view.nbytes else view.clone()


@_backward.register_fake
def _(
    name: str,
    tensors: list[Tensor],
    options: list[Number],
    kept: list[Tensor],
    grads: list[Tensor],
    needs: list[bool],
) -> list[Tensor]:
    op = _find(name, tensors, options)[0]
    return [op.empty_gradient(t) for t, need in zip(tensors, needs, strict=True) if need]


def _keep_name(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.label = inputs[0]


def _refuse(ctx: Any, grads: list[Tensor]) -> None:
    raise RuntimeError(f"{ctx.label} has no second derivative")


_backward.register_autograd(_refuse, setup_context=_keep_name)
