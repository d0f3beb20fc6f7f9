"""Makes forward and backward launches into an op that autograd and torch.compile understand."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.types import Number

from bridge.modes import emulate_if_cpu, runs_kernels

from .replay import Replays

_ops: dict[str, "Op"] = {}


class Op:
    """A differentiable op, called as ``op(tensors, options)``; options are Python numbers.

    Args:
        name: Unique in the process. Compiled graphs find the op by it.
        formula: ``formula(*tensors, *options) -> results`` in plain torch. It serves CPU tensors,
            second derivatives, forward-mode AD, ``torch.func`` and ``torch.jit.trace``.
        allocate: ``allocate(tensors, options, save)`` returns the empty results and then, if
            ``save``, what else backward needs. It also runs on fake tensors.
        forward: ``forward(tensors, options, outputs)`` fills them.
        backward: ``backward(tensors, options, kept, grads, needs)`` returns a contiguous gradient
            for each tensor that needs one. ``grads`` may have any strides.
        keep_results: Whether ``kept`` starts with the results.
        results: How many results there are.
        replay: Whether a pass that only allocates and launches may be repeated from a recording.
            Its launches must follow from the options and from what ``replay.Likeness`` compares.
    """

    def __init__(
        self,
        name: str,
        *,
        formula: Callable[..., Sequence[Tensor]],
        allocate: Callable[..., Sequence[Tensor]],
        forward: Callable[..., None],
        backward: Callable[..., Sequence[Tensor | None]],
        keep_results: bool = False,
        results: int = 2,
        replay: bool = True,
    ) -> None:
        self.name = name
        self.formula = formula
        self.allocate = allocate
        self.forward = forward
        self.backward = backward
        self.results = results
        self.first_kept = 0 if keep_results else results
        self.replays = Replays() if replay else None
        _ops[name] = self

    def __call__(self, tensors: Sequence[Tensor], options: Sequence[Any] = ()) -> Any:
        if not runs_kernels(tensors[0]):
            return self.in_torch(tensors, options)
        save = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
        # A custom op costs more than a small kernel, so only tracers get one.
        if torch.compiler.is_compiling() or is_traced():
            return tuple(_forward(self.name, list(tensors), list(options), save)[: self.results])
        if needs_formula():
            return self.in_torch(tensors, options)
        if save:
            return _apply(self, options, *tensors)
        return self.launch(tensors, options, False)

    def replayed(self, tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        """Without gradients, repeat an earlier call on like arguments; else return ``None``.

        These need no checks, since the earlier ones passed them.
        """
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not self.replays:
            return None
        first = tensors[0]
        if type(first) is not Tensor or not runs_kernels(first) or needs_formula():
            return None
        if torch._C._is_any_autocast_enabled():  # The caller may want to convert them.
            return None
        return self.replays.repeat((first.shape, options, False), tensors)

    def launch(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        """Allocate the outputs and fill them."""
        if self.replays is None:
            return self._launch(tensors, options, save)
        key = tensors[0].shape, options, save
        return self.replays.run(key, tensors, self._launch, tensors, options, save)

    def _launch(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        outputs = self.allocate(tensors, options, save)
        self.forward(tensors, options, outputs)
        return outputs

    def launch_backward(
        self,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: tuple[bool, ...],
    ) -> Sequence[Tensor | None]:
        """Return the gradients, from the kernels."""
        arguments = tensors, options, kept, grads, needs
        with emulate_if_cpu(tensors[0]):
            if self.replays is None:
                return self.backward(*arguments)
            key = tensors[0].shape, options, needs
            return self.replays.run(key, (*tensors, *kept, *grads), self.backward, *arguments)

    def in_torch(self, tensors: Sequence[Tensor], options: Sequence[Any]) -> Sequence[Tensor]:
        """Run the formula, at the precision that the kernels have: autocast lowers neither."""
        kind = tensors[0].device.type
        lowered = kind != "meta" and torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if lowered else nullcontext():
            return self.formula(*tensors, *options)


def is_traced() -> bool:
    """Tell whether ``make_fx`` or a fake-tensor mode is recording torch calls."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def needs_formula() -> bool:
    """Tell whether a transform is active that would not see a launch, and so go wrong."""
    return (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, options: Sequence[Any], *tensors: Tensor) -> Any:
        outputs = op.launch(tensors, options, True)
        results = tuple(outputs[: op.results])
        ctx.op, ctx.options = op, options
        ctx.like = [(result.shape, result.dtype) for result in results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *outputs[op.first_kept :])
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        op, needs, saved = ctx.op, ctx.needs_input_grad[2:], ctx.saved_tensors
        tensors, kept = saved[: len(needs)], saved[len(needs) :]
        # An unused result's zeros take no memory.
        grads = [
            tensors[0].new_zeros((), dtype=dtype).expand(shape) if grad is None else grad
            for grad, (shape, dtype) in zip(given, ctx.like, strict=True)
        ]
        batched = any(map(torch._C._functorch.is_legacy_batchedtensor, grads))
        if torch.is_grad_enabled() or batched or needs_formula():
            return None, None, *_formula_backward(op, tensors, ctx.options, grads, needs)
        grads = [grad.resolve_neg() for grad in grads]
        return None, None, *op.launch_backward(tensors, ctx.options, kept, grads, needs)


# Function.apply's Python half only prepares for torch.func, which never gets this far.
_apply = super(torch.autograd.Function, _Function).apply


def _formula_backward(
    op: Op,
    tensors: Sequence[Tensor],
    options: Sequence[Any],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    return differentiate_formula(lambda inputs: op.in_torch(inputs, options), tensors, needs, grads)


def differentiate_formula(
    formula: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return the gradients that ``needs`` marks. In grad mode they are differentiable."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the derivatives partial when one input was computed from another.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        wanted = [t.requires_grad_() for t, need in zip(inputs, needs, strict=True) if need]
        results = formula(inputs)
    pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(inputs)
    outputs, upstream = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]


@torch.library.custom_op("cupy_kernels::fused_forward", mutates_args=())
def _forward(name: str, tensors: list[Tensor], options: list[Number], save: bool) -> list[Tensor]:
    with emulate_if_cpu(tensors[0]):
        return list(_ops[name].launch(tensors, tuple(options), save))


@_forward.register_fake
def _(name: str, tensors: list[Tensor], options: list[Number], save: bool) -> list[Tensor]:
    return list(_ops[name].allocate(tensors, tuple(options), save))


@torch.library.custom_op("cupy_kernels::fused_backward", mutates_args=())
def _backward(
    name: str,
    tensors: list[Tensor],
    options: list[Number],
    kept: list[Tensor],
    grads: list[Tensor],
    needs: list[bool],
) -> list[Tensor]:
    found = _ops[name].launch_backward(tensors, tuple(options), kept, grads, tuple(needs))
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
    return [t.new_empty(size=t.shape) for t, need in zip(tensors, needs, strict=True) if need]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, tensors, ctx.options, ctx.saved_extras = inputs
    op = _ops[ctx.name]
    ctx.needs = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*output[op.results :])
    ctx.save_for_backward(*tensors, *output[op.first_kept :])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    op, needs, saved = _ops[ctx.name], ctx.needs, list(ctx.saved_tensors)
    tensors, kept, grads = saved[: len(needs)], saved[len(needs) :], grads[: op.results]
    # An exported graph may be differentiated although it was traced without gradients.
    if torch.is_grad_enabled() or not ctx.saved_extras:
        result = _formula_backward(op, tensors, ctx.options, grads, needs)
    else:
        found = iter(_backward(ctx.name, tensors, ctx.options, kept, grads, needs))
        result = [next(found) if need else None for need in needs]
    # torch takes an empty list for a list of tensors, and expects one back.
    return None, result, None if ctx.options else [], None


_forward.register_autograd(_differentiate, setup_context=_keep)
