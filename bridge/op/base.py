"""`Op`: launches with gradients, and the route that a call of them takes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from bridge.internals import is_any_autocast_enabled, is_traced, needs_formula
from bridge.modes import emulate_if_cpu, runs_kernels

from . import custom_op
from .autograd import apply
from .replay import Replays

Needs = tuple[bool, ...]


def _not_given(*arguments: Any) -> NoReturn:
    raise NotImplementedError("this op needs `allocate` and `forward`, or a `compute` of its own")


class Op:
    """A differentiable op, called as ``op(tensors, options)``; options are Python numbers.

    Args:
        name: Unique in the process. Compiled graphs find the op by it.
        formula: ``formula(*tensors, *options) -> results`` in plain torch. It serves CPU tensors,
            second derivatives, forward-mode AD, ``torch.func`` and ``torch.jit.trace``.
        allocate: ``allocate(tensors, options, save)`` returns the empty results and then, if
            ``save``, what else backward needs. It also runs on fake tensors.
        forward: ``forward(tensors, options, outputs)`` fills them. A subclass that does both
            at once overrides `compute`, and needs ``allocate`` only if it has a name.
        backward: ``backward(tensors, options, kept, grads, needs)`` returns a gradient for each
            tensor that needs one. ``grads`` may have any strides.
        results: How many results there are.
        replay: Whether a pass that only allocates and launches may be repeated from a recording.
            Its launches must follow from the options and from what ``replay.Likeness`` compares.

    Attributes:
        reads: The inputs whose values backward reads, if not all. Only they are saved.
        wants_shapes: Whether backward gets a tensor of the right shape for each other input too.
        kept: The outputs that backward gets, if not just those after the results.
    """

    reads: Sequence[int] | None = None
    wants_shapes: ClassVar[bool] = False
    kept: Sequence[int] | None = None

    def __init__(
        self,
        name: str | None,
        *,
        formula: Callable[..., Sequence[Tensor]] | None,
        allocate: Callable[..., Sequence[Tensor]] = _not_given,
        forward: Callable[..., None] = _not_given,
        backward: Callable[..., Sequence[Tensor | None]],
        results: int = 2,
        replay: bool = True,
    ) -> None:
        self.name = name
        self.formula = formula
        self.allocate = allocate
        self.forward = forward
        self.backward = backward
        self.results = results
        self.replays = Replays() if replay else None
        if name:
            custom_op.ops[name] = self

    def __call__(self, tensors: Sequence[Tensor], options: Sequence[Any] = ()) -> Any:
        if not runs_kernels(tensors[0]):
            return self.in_torch(tensors, options)
        # A custom op costs more than a small kernel, so only tracers get one.
        if torch.compiler.is_compiling() or is_traced():
            assert self.name
            return tuple(custom_op.call(self.name, tensors, options)[: self.results])
        if needs_formula():
            return self.in_torch(tensors, options)
        return self.directly(tensors, options)

    def directly(self, tensors: Sequence[Tensor], options: Sequence[Any]) -> Any:
        """Run the kernels, while nothing but autograd is watching."""
        if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
            return apply(self, options, *tensors)
        return self.launch(tensors, options, False)

    def replayed(self, tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        """Repeat an earlier call on like arguments, or else return ``None``.

        These need no checks, since the earlier ones passed them.
        """
        if torch.compiler.is_compiling() or not self.replays:
            return None
        first = tensors[0]
        if type(first) is not Tensor or not runs_kernels(first) or needs_formula():
            return None
        if is_any_autocast_enabled():  # The caller may want to convert them.
            return None
        if not torch.is_grad_enabled():
            return self.replays.repeat((first.shape, options, False), tensors)
        is_known = self.replays.knows((first.shape, options, True), tensors)
        return self.directly(tensors, options) if is_known else None

    def launch(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        """Return the outputs, from a replay if one fits."""
        if self.replays is None:
            return self.compute(tensors, options, save)
        key = tensors[0].shape, options, save
        return self.replays.run(key, tensors, self.compute, tensors, options, save)

    def compute(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        """Allocate the outputs and fill them."""
        outputs = self.allocate(tensors, options, save)
        self.forward(tensors, options, outputs)
        return outputs

    def launch_backward(
        self,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
        last_use: bool = False,
    ) -> Sequence[Tensor | None]:
        """Return the gradients. With ``last_use``, nothing reads the saved tensors again."""
        arguments = tensors, options, kept, grads, needs
        if self.replays is None:
            with emulate_if_cpu(grads[0]):
                return self.backward(*arguments)
        key, inputs = (grads[0].shape, options, needs), (*tensors, *kept, *grads)
        if results := self.replays.repeat(key, inputs):
            return results
        with emulate_if_cpu(grads[0]):
            return self.replays.run(key, inputs, self.backward, *arguments)

    def traced_backward(self, *arguments: Any) -> Sequence[Tensor | None]:
        """`launch_backward` as a custom op, which tracers and transforms can see."""
        assert self.name
        return custom_op.call_backward(self.name, *arguments)

    def in_torch(self, tensors: Sequence[Tensor], options: Sequence[Any]) -> Sequence[Tensor]:
        """Run the formula, at the precision that the kernels have: autocast lowers neither."""
        assert self.formula
        kind = tensors[0].device.type
        lowered = kind != "meta" and torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if lowered else nullcontext():
            return self.formula(*tensors, *options)

    def constants(self, needs: Needs) -> Sequence[int]:
        """The results from which no gradient reaches an input that needs one."""
        return ()

    def without(self, unused: tuple[int, ...]) -> "Op":
        """The op whose backward serves when no gradient has reached the results `unused`."""
        return self

    def reached(self, needs: Needs, grads: Sequence[Tensor | None]) -> Needs | None:
        """Which inputs the kernels give a gradient, or None if the formula has to."""
        return needs

    def empty_gradient(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out as the kernels' gradient of this input is."""
        return tensor.new_empty(size=tensor.shape)
