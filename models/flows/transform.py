"""Flows as ``torch.distributions.Transform`` objects, for TransformedDistribution and Pyro.

That interface asks for the value and the log-det in two calls. The kernels give both at once, so
the first call keeps the log-det for the second.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _pytree as pytree

from bridge.internals import is_any_autocast_enabled
from bridge.ops.spline import Settings

from .context import broadcast_batch, call_in_rows, takes_context, unwrap
from .spline import apply_spline, settings_for
from .steps import batch_for_rows, checked, event_dims, map_shape, support


class _OptimizerSteps:
    """Counts the steps of all optimisers: the fused ones leave version counters as they are."""

    def __init__(self) -> None:
        self._steps: int | None = None

    def count(self) -> int:
        if self._steps is None:
            self._steps = 0
            register_optimizer_step_post_hook(self._note_step)
        return self._steps

    def _note_step(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._steps = self.count() + 1


_optimizer_steps = _OptimizerSteps()


def parts_of(transform: Any) -> list[Transform]:
    """Return a transform and all that it is made of, each once, down to those that are modules."""
    found: dict[int, Transform] = {}
    pending = [transform]
    while pending:
        part = pending.pop()
        if not isinstance(part, Transform) or id(part) in found:
            continue
        found[id(part)] = part
        if not isinstance(part, nn.Module):
            inner = [*getattr(part, "parts", ()), *getattr(part, "transforms", ())]
            inner += [getattr(part, name, None) for name in ("_inv", "base_transform")]
            pending += inner[::-1]
    return list(found.values())


class _Pair(NamedTuple):
    """The last evaluation. ``log_det`` is that of the direction in which it ran."""

    x: Tensor
    y: Tensor
    log_det: Tensor
    inverse: bool
    stamp: tuple[Any, ...] | None


class PairedTransform(Transform):
    """A bijection whose subclass computes values and log-det together, in ``_evaluate``."""

    bijective = True
    _last: _Pair | None

    def __init__(self, cache_size: int) -> None:
        # torch's own cache stays off: it would answer from before an optimiser step.
        super().__init__(cache_size=0)
        self._set_cache(cache_size)

    def _evaluate(self, values: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _dependencies(self) -> Iterable[Any]:
        """Return the tensors and flags on which the map depends."""
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        last = self._last
        if last and last.inverse and last.x is x and self._can_undo(last):
            return last.y
        y, log_det = self._evaluate(x, False)
        self._last = _Pair(x, y, log_det, False, self._stamp(x, y))
        return y

    def _inverse(self, y: Tensor) -> Tensor:
        last = self._last
        if last and not last.inverse and last.y is y and self._can_undo(last):
            return last.x
        x, log_det = self._evaluate(y, True)
        self._last = _Pair(x, y, log_det, True, self._stamp(x, y))
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """Return log|det dy/dx|, without a launch if ``(x, y)`` is the pair computed last."""
        # An evaluation serves once, so no later step meets a graph that backward has freed.
        last, self._last = self._last, None
        if last and last.x is x and last.y is y and self._is_fresh(last):
            return -last.log_det if last.inverse else last.log_det
        return self._evaluate(x, False)[1]

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``y`` and the log-det, under the name by which zuko asks for both."""
        return self._evaluate(x, False)

    def with_cache(self, cache_size: int = 1) -> "PairedTransform":
        """Return the same map, which with ``cache_size`` 1 undoes its last call for free."""
        if cache_size == self._undoes_last:
            return self
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._set_cache(cache_size)
        return twin

    def clear_cache(self) -> None:
        """Forget the last evaluation."""
        self._last = None

    def _set_cache(self, cache_size: int) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, got {cache_size}")
        self._undoes_last, self._last, self._inv = cache_size == 1, None, None

    def _stamp(self, x: Tensor, y: Tensor) -> tuple[Any, ...] | None:
        """Return something that changes when a kept evaluation stops being valid, if there is."""
        if torch.compiler.is_compiling():
            return (torch.is_grad_enabled(),)
        stamp: list[Any] = [torch.is_grad_enabled(), _optimizer_steps.count()]
        stamp.append(is_any_autocast_enabled())
        for item in (x, y, *self._dependencies()):
            if not isinstance(item, Tensor):
                stamp.append(item)
            elif item.is_inference():  # It has no version, so a write to it would go unseen.
                return None
            else:
                stamp.append((id(item), item._version, item.requires_grad, item.dtype, item.device))
        return tuple(stamp)

    def _is_fresh(self, last: _Pair) -> bool:
        return last.stamp is not None and last.stamp == self._stamp(last.x, last.y)

    def _can_undo(self, last: _Pair) -> bool:
        # A compiler cannot read versions, and the caller has had the tensors in between.
        return self._undoes_last and not torch.compiler.is_compiling() and self._is_fresh(last)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_inv": None, "_last": None}


class FlowTransform(PairedTransform, nn.Module):
    """A flow module as a ``Transform``: ``module(z, *arguments)`` is the forward direction.

    It is also a module, so ``pyro.module`` and optimisers find the parameters.

    Args:
        module: Its ``forward`` and ``inverse`` return values and a log-det.
        arguments: Further arguments of both, such as a context or per-sample weights.
        cache_size: With 1, the inverse of the last output is the last input, as long as no
            parameter has changed: the density of a sample then costs no second launch.
    """

    def __init__(self, module: nn.Module, *arguments: Any, cache_size: int = 1) -> None:
        if not isinstance(module, nn.Module) or not hasattr(module, "inverse"):
            raise TypeError(f"expected a module with an inverse, got {type(module).__name__}")
        super().__init__(cache_size)
        self.module: Any = module
        self.arguments = arguments
        if _is_flow(module):  # Its base may need the context, even if no step does.
            flow: Any = module
            before, after = flow._event_axes(self._context())
        else:
            before, after = event_dims(module, False)
        self.domain, self.codomain = support(module, False, before), support(module, True, after)

    __hash__ = nn.Module.__hash__  # Transform defines __eq__, which takes the hash away.
    __repr__ = nn.Module.__repr__

    def forward_shape(self, shape: Any) -> torch.Size:
        """Return the shape of ``y`` for an ``x`` of this shape, with the arguments' batch axes."""
        return map_shape(self.module, self._broadcast(torch.Size(shape)), False)

    def inverse_shape(self, shape: Any) -> torch.Size:
        """Return the shape of ``x`` for a ``y`` of this shape, with the arguments' batch axes."""
        return self._broadcast(map_shape(self.module, torch.Size(shape), True))

    def _context(self) -> Tensor | None:
        alone = len(self.arguments) == 1 and isinstance(self.arguments[0], Tensor)
        inner = unwrap(self.module)
        return self.arguments[0] if alone and (takes_context(inner) or _is_flow(inner)) else None

    def _broadcast(self, shape: torch.Size) -> torch.Size:
        """Add the batch axes that the arguments bring to the shape of an ``x``."""
        tensors = [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]
        if not any([tensor.dim() for tensor in tensors]):
            return shape
        cut, context = len(shape) - self.domain.event_dim, self._context()
        sized = getattr(self.module, "context", None)
        if context is not None and (sized or _is_flow(self.module)):
            dims = getattr(self.module, "context_dims", 1)
            conditional = takes_context(self.module)
            batch = broadcast_batch(shape[:cut], context, dims) if conditional else None
        else:
            batch = self._try_shape(shape, tensors[0])
        return shape if batch is None else batch + shape[cut:]

    def _try_shape(self, shape: torch.Size, like: Tensor) -> torch.Size | None:
        """Return the batch of a result. Only the module knows which axes of its arguments count."""
        state = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        floats = [tensor for tensor in (like, *state.values()) if tensor.is_floating_point()]
        x = like.new_full(shape, 0.5, dtype=floats[0].dtype if floats else torch.float32)

        def on_copies(*arguments: Any) -> Any:  # They may take running statistics or first values.
            copies = {name: tensor.clone() for name, tensor in state.items()}
            return torch.func.functional_call(self.module, copies, arguments)

        try:
            with torch.no_grad():
                y, _ = self._run(on_copies, x, False)
        except (RuntimeError, ValueError, IndexError):
            return None  # It does not broadcast, so its inputs must bring the batch themselves.
        return y.shape[: y.dim() - self.codomain.event_dim]

    def _evaluate(self, values: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        return self._run(self.module.inverse if inverse else self.module, values, inverse)

    def _run(self, function: Any, values: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        module, context = self.module, self._context()
        sides = self.domain.event_dim, self.codomain.event_dim
        before, after = sides[::-1] if inverse else sides

        def call(*arguments: Any) -> tuple[Tensor, Tensor]:
            return checked(module, function(*arguments), after)

        dims = before, getattr(module, "context_dims", 1)
        batch = None if _is_flow(module) else batch_for_rows(module, values, context, dims)
        if batch is None or context is None:
            return call(values, *self.arguments)
        return call_in_rows(call, (values, context), dims, batch)

    def _dependencies(self) -> Iterable[Any]:
        found = [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]
        for module in self.module.modules():
            found += [module.training, *module._parameters.values(), *module._buffers.values()]
            for part in parts_of(module.__dict__.get("transform")):
                found += [value for value in vars(part).values() if isinstance(value, Tensor)]
        return found


def _is_flow(module: nn.Module) -> bool:
    return hasattr(module, "_event_dims")


class SplineTransform(PairedTransform):
    """``rq_spline`` with given parameters, as an elementwise ``Transform``.

    Args:
        parameters: Widths, heights and derivatives, or all three packed in one tensor.
        bound, convention: As for ``rq_spline``.
        cache_size: As for :class:`FlowTransform`.
    """

    domain = codomain = constraints.real
    sign = 1

    def __init__(
        self,
        *parameters: Tensor,
        bound: float = 3.0,
        convention: str = "nflows",
        cache_size: int = 1,
    ) -> None:
        if len(parameters) not in (1, 3):
            raise TypeError(
                "expected widths, heights and derivatives, or one packed tensor, "
                f"got {len(parameters)} arguments"
            )
        super().__init__(cache_size)
        self.groups = parameters
        self.settings: Settings = settings_for(convention, bound)

    def forward_shape(self, shape: Any) -> torch.Size:
        """Return ``shape``, broadcast with the parameters' leading axes."""
        return torch.broadcast_shapes(shape, *[group.shape[:-1] for group in self.groups])

    inverse_shape = forward_shape

    def _evaluate(self, values: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        return apply_spline(values, self.groups, inverse, 0, self.settings)

    def _dependencies(self) -> Iterable[Tensor]:
        return self.groups
