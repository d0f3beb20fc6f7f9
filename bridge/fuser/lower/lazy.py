"""A tensor that is not computed yet: what eager torch would give, and how to make it."""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bridge.ops.chain import too_many_dims
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Node, Shape, Update

from ..errors import UnsupportedError
from ..signature import geometry

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# A chain holds integers as floating-point numbers, and float32 tells them all apart up to here.
LARGEST_INTEGER = 2**24 - 1
NO_FORM = "the kernels lack this form of it"


class Role(enum.Enum):
    """How a value comes about."""

    GIVEN = enum.auto()  # It exists already.
    POINTWISE = enum.auto()  # In a chain, and cheap to compute twice.
    STAGE = enum.auto()  # In a chain: a pool, reduction or norm.
    VIEW = enum.auto()  # It shares its operand's memory; in a chain too if it has `build`.
    CONV = enum.auto()  # In torch, with its first operand in channels_last.
    SHARED = enum.auto()  # A cat that lies in one tensor with others.
    MOVABLE = enum.auto()  # In torch, in channels_last if that suits a later conv.
    TORCH = enum.auto()  # In torch, with operands laid out as in eager mode.


class ChainBuilder(Builder):
    """A builder that collects the updates of running statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.updates: list[Update] = []


class VaryingFloat(float):
    """A number that has changed, or may change, between calls: it is passed at launch."""


class VaryingInt(int):
    """The same for an integer."""


VARYING = (VaryingFloat, VaryingInt)


@dataclass(eq=False)
class Lazy:
    """One value of a segment. Its shape, dtype and strides are eager's, whatever we store.

    Attributes:
        build: ``build(builder, *operand_nodes)`` adds the value to a chain.
        call: ``call(*operand_tensors)`` computes it in torch.
        number: the value of every element, if that is known.
        writes: the operands that computing it changes, such as running statistics.
        forced: it is computed even if unused, since it writes or draws random numbers.
        copies: it only moves its operands' elements, so it may as well do so in a narrower dtype.
        autocasts: autocast converts its first operand, which a chain may as well do.
        joins: for a cat, its dim.
        pools: it reads its operand through windows, in a pool's own kernel.
        exposed: it may change before backward, so a chain that reads it then must copy it.
        label, reason: for `explain`: what it is, and why it stays in torch.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: Shape
    role: Role = Role.GIVEN
    operands: tuple["Lazy", ...] = ()
    build: Callable[..., Node] | None = None
    call: Callable[..., Tensor] | None = None
    number: float | None = None
    writes: tuple["Lazy", ...] = ()
    forced: bool = False
    copies: bool = False
    autocasts: bool = False
    joins: int | None = None
    pools: bool = False
    exposed: bool = False
    label: str = ""
    reason: str = ""
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def meta(self) -> Tensor:
        """A tensor with no memory, on which torch's own view functions can be tried."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


def lazy_of(tensor: Tensor) -> Lazy:
    """A tensor that exists already."""
    shape, strides = geometry(tensor)
    return Lazy(shape, tensor.dtype, tensor.device, strides)


def owner_of(value: Lazy) -> Lazy:
    """The value whose memory `value` is a view of."""
    while value.role is Role.VIEW:
        value = value.operands[0]
    return value


def dtype_name(dtype: torch.dtype) -> str:
    """The chain IR's name of a dtype."""
    return str(dtype).removeprefix("torch.")


def floating(value: Any) -> Lazy:
    """`value`, if it is a floating-point tensor that kernels can read."""
    if readable(value).dtype not in FLOATS:
        raise UnsupportedError(f"the kernels do not take {value.dtype}")
    return value


def readable(value: Any) -> Lazy:
    """`value`, if it is a tensor that kernels can read. They may round an integer."""
    if not isinstance(value, Lazy):
        raise UnsupportedError(f"it takes a {type(value).__name__} where a tensor is expected")
    if value.dtype not in (*FLOATS, *INTEGERS, torch.bool):
        raise UnsupportedError(f"the kernels do not take {value.dtype}")
    if value.device.type not in ("cuda", "cpu"):
        raise UnsupportedError(f"the kernels do not run on {value.device}")
    _check_rank(value.shape)
    return value


def _check_rank(shape: Shape) -> None:
    if reason := too_many_dims(shape):
        raise UnsupportedError(reason)


def operand(builder: Builder, number: float) -> Node:
    """A number as a node: in the source if it is steady, else passed at launch."""
    return builder.scalar(number) if isinstance(number, VARYING) else builder.constant(number)


def as_element(number: Any, dtype: torch.dtype) -> float:
    """What a tensor holds once filled with the number. torch refuses one that is out of range."""
    # A CPU tensor of one element is filled with no check.
    return torch.full((2,), number, dtype=dtype, device="cpu")[0].item()


def is_steady_zero(number: float | None) -> bool:
    """Whether it is +0 at every call."""
    if number is None or isinstance(number, VARYING):
        return False
    return number == 0 and math.copysign(1, number) > 0


def shape_of(build: Callable[..., Node], operands: Sequence[Lazy]) -> Shape:
    """The shape that `build` gives. Raises if it refuses the operands."""
    builder = ChainBuilder()
    inputs = [builder.input(x.shape, dtype_name(x.dtype)) for x in operands]
    return build(builder, *inputs).shape


def fused(
    role: Role,
    build: Callable[..., Node],
    operands: Sequence[Lazy],
    dtype: torch.dtype,
    strides: Callable[[Shape], Shape],
    any_dtype: bool = False,
) -> Lazy:
    """A value that a chain computes; `strides` gives eager's strides for its shape.

    With `any_dtype`, the caller vouches that integers come to no harm in floating point.
    """
    devices = {(readable if any_dtype else floating)(x).device for x in operands}
    if len(devices) > 1:
        raise UnsupportedError("its tensors are on several devices")
    if dtype not in FLOATS and not (any_dtype and dtype in (*INTEGERS, torch.bool)):
        raise UnsupportedError(f"the kernels do not give {dtype}")
    shape = shape_of(build, operands)
    _check_rank(shape)
    return Lazy(shape, dtype, devices.pop(), strides(shape), role, tuple(operands), build)
