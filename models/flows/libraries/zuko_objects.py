"""What a fused zuko flow returns. Only a call of such a flow imports this file, and so zuko.

What zuko would build in each call is built here only if someone asks for it.
"""

import operator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from zuko.distributions import NormalizingFlow
from zuko.transforms import ComposedTransform

from bridge.fuser.outside import outside_compiler
from bridge.ops.flow_steps import Steps

from .known import is_for_kernels
from .zuko import Group

__all__ = ["ComposedTransform", "FusedFlow", "FusedTransform"]

_version = operator.attrgetter("_version")


class _EarlyInputs:
    """What zuko would have read by now. We read it at each use, so it must stay as it is."""

    def __init__(self, group: Group, context: Any) -> None:
        self._group, self._context = group, context
        self._tensors = self._present()
        self._versions = _versions(self._tensors)

    def check(self) -> None:
        is_same = all(map(operator.is_, self._present(), self._tensors))
        if not is_same or _versions(self._tensors) != self._versions:
            raise RuntimeError(
                "the weights or the context have changed since this flow was called. zuko's "
                "ElementWiseTransform and LULinearTransform would go on with the old ones, which a "
                "fused flow does not keep. Call the flow again, or keep a deep copy of it"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _EarlyInputs, (self._group, self._context)

    def _present(self) -> list[Any]:
        weights = list(map(dict.get, self._group.early_tables, self._group.early_names))
        return weights if self._context is None else [*weights, self._context]


def _versions(tensors: list[Any]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except (AttributeError, RuntimeError):  # A weight is gone, or is an inference tensor.
        return [_version(t) for t in tensors if isinstance(t, Tensor) and not t.is_inference()]


class FusedTransform(ComposedTransform):
    """The transforms of a group of layers, given a context."""

    domain_dim = codomain_dim = 1
    bijective = True

    def __init__(
        self, group: Group, context: Any, inverted: bool = False, early: _EarlyInputs | None = None
    ) -> None:
        Transform.__init__(self)
        self._group, self._context, self._inverted = group, context, inverted
        if early is None and group.early_names:
            early = _EarlyInputs(group, context)
        self._early = early

    @property
    def transforms(self) -> list[Transform]:
        if self._early and not torch.compiler.is_compiling():
            self._early.check()
        own = [leaf(self._context) for leaf in self._group.leaves]
        return [transform.inv for transform in reversed(own)] if self._inverted else own

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real_vector

    codomain = domain

    @property
    def inv(self) -> "FusedTransform":
        return FusedTransform(self._group, self._context, not self._inverted, self._early)

    @outside_compiler
    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not is_for_kernels(x):
            return super().call_and_ladj(x)
        return self._steps().run(x, self._context, self._inverted)

    @outside_compiler
    def _call(self, x: Tensor) -> Tensor:
        return self.call_and_ladj(x)[0] if is_for_kernels(x) else super()._call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.inv._call(y)

    def _steps(self) -> Steps:
        if self._early:
            self._early.check()
        return self._group.steps()


class FusedFlow(NormalizingFlow):
    """A group of layers on the standard normal, whose mean is ``loc``."""

    reinterpreted = 0

    def __init__(self, group: Group, lazy_base: Any, loc: Tensor, context: Tensor | None) -> None:
        Distribution.__init__(self, validate_args=False)
        self._lazy_base, self._loc, self._context = lazy_base, loc, context
        self.transform = self._fused = FusedTransform(group, context)

    @cached_property
    def base(self) -> Distribution:
        base = self._lazy_base(self._context)
        return base if self._context is None else base.expand(self._context.shape[:-1])

    def expand(self, batch_shape: Any, new: Any = None) -> Distribution:
        return NormalizingFlow(self.transform, self.base).expand(batch_shape, new)

    @outside_compiler
    def log_prob(self, x: Tensor) -> Tensor:
        if not self._is_untouched() or x.shape[-1:] != self._loc.shape:
            return super().log_prob(x)
        return self._fused._steps().log_prob(x, self._context)

    @outside_compiler
    def rsample(self, shape: Any = ()) -> Tensor:
        if not self._is_untouched():
            return super().rsample(shape)
        batch = () if self._context is None else self._context.shape[:-1]
        noise = self._loc.new_empty(torch.Size(shape) + batch + self._loc.shape).normal_()
        return self._fused._steps().run(noise, self._context, inverse=True)[0]

    def _is_untouched(self) -> bool:
        """Whether nobody can have changed the base, and the transform is still the group's."""
        is_ours = self.transform is self._fused and "base" not in vars(self)
        return is_ours and is_for_kernels(self._loc)
