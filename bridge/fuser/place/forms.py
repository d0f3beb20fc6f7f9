"""Choose the dtype and the layout in which each step of torch reads and writes."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from cupy_kernels.reductions.ir.nodes import Shape

from ..convs.conv import Conv
from ..lower.layout import channels_last, dense_like
from ..lower.lazy import Lazy, Role, owner_of

IN_TORCH = (Role.CONV, Role.MOVABLE, Role.TORCH)


class Form(NamedTuple):
    """How a value is, or should be, stored. Strides of None accept any layout."""

    dtype: torch.dtype
    strides: Shape | None


def any_layout(value: Lazy) -> Form:
    """The value in its own dtype, however it is laid out."""
    return Form(value.dtype, None)


def _is_free(weight: Lazy, exact: Container[Lazy]) -> bool:
    """Whether a chain may store it in any form. If it is returned, the conv must read that."""
    owner = owner_of(weight)
    return weight.build is not None and owner.build is not None and owner not in exact


class Forms:
    """Convs take channels_last, and so do the cats, pads and resizes next to them.

    Args:
        values: all values of a segment, in program order.
        exact: those that must end up as eager torch would give them.
    """

    def __init__(self, values: Sequence[Lazy], exact: Container[Lazy]) -> None:
        self.users: dict[Lazy, list[Lazy]] = defaultdict(list)
        after_conv: set[Lazy] = set()
        for value in values:
            for operand in value.operands:
                self.users[operand].append(value)
            follows = value.role is not Role.TORCH and after_conv.intersection(value.operands)
            if value.role is Role.CONV or follows:
                after_conv.add(value)
            if isinstance(value.call, Conv) and _is_free(value.operands[1], exact):
                value.call = value.call.with_computed_weight()

        self._written: dict[Lazy, Form] = {}
        self._moved: set[Lazy] = set()
        self._narrowed: dict[Lazy, torch.dtype] = {}
        before_conv: set[Lazy] = set()
        for value in reversed(values):
            if value.role is Role.CONV:
                before_conv.add(value.operands[0])
            elif value in before_conv and value.role is not Role.TORCH:
                before_conv.update(value.operands)
            if value.role not in IN_TORCH:
                if value.copies or value.joins is not None:
                    self._narrowed[value] = self._dtype(value, value in exact)
                continue
            stays = value in after_conv and value not in exact
            if value.role is Role.CONV or (
                value.role is Role.MOVABLE and (stays or value in before_conv)
            ):
                self._moved.add(value)
            strides = channels_last(value.shape) if value in self._moved else value.strides
            self._written[value] = Form(self._dtype(value, value in exact), strides)

    def _dtype(self, value: Lazy, is_exact: bool) -> torch.dtype:
        """Under autocast, a copy that only convs read can be made in their narrower dtype."""
        wanted = {self.read(user, value).dtype for user in self.users[value]}
        copies = value.copies or value.joins is not None
        return wanted.pop() if copies and not is_exact and len(wanted) == 1 else value.dtype

    def stored_dtype(self, value: Lazy) -> torch.dtype:
        """That in which a chain finds a stored value. Under autocast, it may have been narrowed."""
        if value.role in IN_TORCH:
            return self._written[value].dtype
        is_stored_cat = value.joins is not None and value.role is Role.STAGE
        return self._narrowed.get(value, value.dtype) if is_stored_cat else value.dtype

    def written(self, value: Lazy) -> Form:
        """The form of a value that torch computes."""
        return self._written[value]

    def read(self, user: Lazy, operand: Lazy) -> Form:
        """The form in which `user` reads `operand`."""
        if user.copies and user in self._narrowed and operand.joins is not None:
            return Form(self._narrowed[user], None)
        reads_any_weight = isinstance(user.call, Conv) and not user.call.computed_weight
        if user.role not in IN_TORCH or (reads_any_weight and operand is not user.operands[0]):
            return any_layout(operand)
        takes_own_dtype = user.copies or user.role is Role.CONV
        takes_own_dtype |= user.autocasts and operand is user.operands[0]
        dtype = self._written[user].dtype if takes_own_dtype else operand.dtype
        if user in self._moved:
            return Form(dtype, channels_last(operand.shape))
        is_as_it_is = operand.role in (Role.GIVEN, Role.VIEW) and dtype == operand.dtype
        return Form(dtype, operand.strides if is_as_it_is else dense_like(operand))
