"""What a fused zuko flow returns. Only a call of such a flow imports this file, and so zuko.

What zuko would build in each call is built here only if someone asks for it.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from zuko.distributions import NormalizingFlow
from zuko.transforms import ComposedTransform

from bridge.fuser.outside import outside_compiler

from .known import is_for_kernels
from .zuko import Group

__all__ = ["ComposedTransform", "FusedFlow", "FusedTransform"]


class FusedTransform(ComposedTransform):
    """The transforms of a group of layers, given a context."""

    domain_dim = codomain_dim = 1
    bijective = True

    def __init__(self, group: Group, context: Any, inverted: bool = False) -> None:
        Transform.__init__(self)
        self._group, self._context, self._inverted = group, context, inverted

    @property
    def transforms(self) -> list[Transform]:
        own = [leaf(self._context) for leaf in self._group.leaves]
        return [transform.inv for transform in reversed(own)] if self._inverted else own

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real_vector

    codomain = domain

    @property
    def inv(self) -> "FusedTransform":
        return FusedTransform(self._group, self._context, not self._inverted)

    @outside_compiler
    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not is_for_kernels(x):
            return super().call_and_ladj(x)
        return self._group.steps().run(x, self._context, self._inverted)

    @outside_compiler
    def _call(self, x: Tensor) -> Tensor:
        return self.call_and_ladj(x)[0] if is_for_kernels(x) else super()._call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.inv._call(y)


class FusedFlow(NormalizingFlow):
    """A group of layers on the standard normal, whose mean is ``loc``."""

    reinterpreted = 0

    def __init__(self, group: Group, lazy_base: Any, loc: Tensor, context: Tensor | None) -> None:
        Distribution.__init__(self, validate_args=False)
        self._group, self._lazy_base, self._loc, self._context = group, lazy_base, loc, context
        self.transform = FusedTransform(group, context)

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
        return self._group.steps().log_prob(x, self._context)

    @outside_compiler
    def rsample(self, shape: Any = ()) -> Tensor:
        if not self._is_untouched():
            return super().rsample(shape)
        batch = () if self._context is None else self._context.shape[:-1]
        noise = self._loc.new_empty(torch.Size(shape) + batch + self._loc.shape).normal_()
        return self._group.steps().run(noise, self._context, inverse=True)[0]

    def _is_untouched(self) -> bool:
        """Whether nobody can have changed the base, and the transform is still the group's."""
        if not is_for_kernels(self._loc) or "base" in vars(self):
            return False
        return type(self.transform) is FusedTransform and self.transform._group is self._group
