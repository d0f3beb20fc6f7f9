"""The table from each name of an operation in torch to the function that lowers it.

A lowering has torch's own signature, takes `Lazy` values for tensors, and returns a `Lazy`. So
one entry serves the module, ``F.``, ``torch.``, method, operator and in-place forms.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import fx

from ..calls import pure_name

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    """What becomes of an operation. ``strict=True`` accepts every kind but the last."""

    FUSED = enum.auto()
    VIEW = enum.auto()  # It may return its operand's memory, and is lowered with torch's help.
    CONV = enum.auto()
    DROPOUT = enum.auto()
    TORCH = enum.auto()  # It stays in torch, but we know its shape, so planning goes on past it.


class Lowering(NamedTuple):
    """A lowering.

    Attributes:
        takes_call: its first argument is the torch function that was called.
        looks_ahead: its keyword `feeds_chain` tells whether only chains read the result.
    """

    lower: Callable[..., Any]
    kind: Kind
    takes_call: bool
    looks_ahead: bool = False


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *names: str, kind: Kind = Kind.FUSED, takes_call: bool = False, looks_ahead: bool = False
) -> Callable[[Function], Function]:
    """Register a lowering under torch's names for the operation."""

    def register(lower: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, Lowering(lower, kind, takes_call, looks_ahead)))
        return lower

    return register


def lowering_of(node: fx.Node) -> Lowering | None:
    """The node's entry in the table, if it has one."""
    return LOWERINGS.get(pure_name(node))
