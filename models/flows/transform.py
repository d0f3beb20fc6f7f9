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

from bridge.ops.spline import Settings

from .spline import apply_spline, settings_for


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


class _Pair(NamedTuple):
    """The last evaluation. ``log_det`` is that of the direction in which it ran."""

    x: Tensor
    y: Tensor
    log_det: Tensor
    inverse: bool
    stamp: tuple[Any, ...]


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

    def _dependencies(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        last = self._last
        if self._undoes_last and last and last.inverse and last.x is x and self._is_fresh(last):
            return last.y
        y, log_det = self._evaluate(x, False)
        self._last = _Pair(x, y, log_det, False, self._stamp(x, y))
        return y

    def _inverse(self, y: Tensor) -> Tensor:
        last = self._last
        if self._undoes_last and last and not last.inverse and last.y is y and self._is_fresh(last):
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

    def _stamp(self, x: Tensor, y: Tensor) -> tuple[Any, ...]:
        """Return something that changes when a kept evaluation stops being valid."""
        if torch.compiler.is_compiling():
            return (torch.is_grad_enabled(),)
        tensors = (x, y, *self._dependencies())
        versions = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
        identities = [(id(tensor), tensor.requires_grad) for tensor in tensors]
        return torch.is_grad_enabled(), versions, identities, _optimizer_steps.count()

    def _is_fresh(self, last: _Pair) -> bool:
        return last.stamp == self._stamp(last.x, last.y)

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
        dims = getattr(module, "event_dim", 1)
        self.domain = self.codomain = constraints.independent(constraints.real, dims)

    __hash__ = nn.Module.__hash__  # Transform defines __eq__, which takes the hash away.
    __repr__ = nn.Module.__repr__

    def _evaluate(self, values: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        call = self.module.inverse if inverse else self.module
        return call(values, *self.arguments)

    def _dependencies(self) -> Iterable[Tensor]:
        tensors = [argument for argument in self.arguments if isinstance(argument, Tensor)]
        return (*self.module.parameters(), *self.module.buffers(), *tensors)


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
