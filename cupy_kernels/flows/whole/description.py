"""The description of a flow on vectors: layers, their conditioners, and their transforms.

It names where each weight comes from, and holds none. Whatever it does hold, such as masks and the
order of features, is a constant: its maker describes the flow again when those change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..spline import Settings

Indices = NDArray[np.int64]
ZERO = -1  # An index that stands for no element.

# Keys of POINTWISE. Those with a second operand get it from `Activation.number`.
ACTIVATIONS = (
    *("relu", "leaky_relu", "elu", "tanh"),
    *("sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "mish"),
)


@dataclass(frozen=True, eq=False)
class Entries:
    """A vector or matrix of elements of the tensor that ``source()`` returns, in each call anew.

    ``index`` counts through the tensor's ``size`` elements in row-major order, and is `ZERO` where
    a mask leaves one out. No element may stand twice.
    """

    source: Callable[[], Any]
    size: int
    index: Indices

    @classmethod
    def of(cls, source: Callable[[], Any], mask: NDArray[Any] | None = None) -> Entries:
        """All of the tensor in its own shape, or what a boolean ``mask`` keeps of it."""
        shape = tuple(source().shape)
        index = np.arange(math.prod(shape)).reshape(shape)
        return cls(source, index.size, index if mask is None else np.where(mask, index, ZERO))

    @property
    def width(self) -> int:
        """The length of a vector, or the rows of a matrix."""
        return len(self.index)


@dataclass(frozen=True)
class Input:
    """These features of the layer's ``x``, and then all ``context`` numbers of the context."""

    features: tuple[int, ...]
    context: int = 0

    @property
    def width(self) -> int:
        return len(self.features) + self.context


@dataclass(frozen=True, eq=False)
class Linear:
    """``weight @ input + bias``."""

    input: Value
    weight: Entries
    bias: Entries | None = None

    def __post_init__(self) -> None:
        expected = self.bias.width if self.bias else self.width, self.input.width
        if self.weight.index.shape != expected:
            raise ValueError(f"the weight must be of shape {expected}: {self.weight.index.shape}")

    @property
    def width(self) -> int:
        return self.weight.width


@dataclass(frozen=True, eq=False)
class Activation:
    """One of `ACTIVATIONS`. ``number`` is leaky ReLU's slope, ELU's alpha or softplus's beta."""

    input: Hidden
    function: str
    number: float = 1.0

    def __post_init__(self) -> None:
        if self.function not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.function!r}")

    @cached_property
    def width(self) -> int:
        return self.input.width


@dataclass(frozen=True, eq=False)
class _Pair:
    input: Hidden
    other: Hidden

    def __post_init__(self) -> None:
        if self.input.width != self.other.width:
            raise ValueError(f"the widths {self.input.width} and {self.other.width} differ")

    @cached_property
    def width(self) -> int:
        return self.input.width


class Sum(_Pair):
    """``input + other``."""


class Gate(_Pair):
    """``input * sigmoid(other)``, which is a GLU."""


Hidden = Linear | Activation | Sum | Gate
Value = Input | Hidden

SCALES = ("exp", "raw", "softplus", "sigmoid", "exp_sigmoid")


class Affine(NamedTuple):
    """``y = x s + shift``, or with ``divides`` ``y = x / s + shift``. Parameters: shift, a.

    | scale       | s                                     |
    |-------------|---------------------------------------|
    | exp         | ``exp(a / (1 + number abs(a)))``      |
    | raw         | ``a``                                 |
    | softplus    | ``min(softplus(a) + floor, ceiling)`` |
    | sigmoid     | ``sigmoid(a + number) + floor``       |
    | exp_sigmoid | ``exp(number (sigmoid(a) - 1/2))``    |
    """

    scale: Literal["exp", "raw", "softplus", "sigmoid", "exp_sigmoid"] = "exp"
    number: float = 0.0
    floor: float = 0.0
    ceiling: float = math.inf
    divides: bool = False

    @property
    def parameters(self) -> int:
        return 2


class Spline(NamedTuple):
    """A rational-quadratic spline with identity tails. Parameters: widths, heights, derivatives.

    If it ``wraps``, ``x`` first becomes ``remainder(x, 2 bound) - bound``. That is half a turn of a
    circle, and so its own inverse.
    """

    bins: int
    settings: Settings
    wraps: bool = False

    @property
    def parameters(self) -> int:
        return 3 * self.bins - 1


Transform = Affine | Spline


@dataclass(frozen=True, eq=False)
class Conditioned:
    """``y[targets] = transform(x[targets], parameters(x, context))``; other features pass.

    It is a coupling layer if the conditioner reads no target, and else autoregressive: the masks
    must then leave an order in which each target's parameters need only the targets before it.

    Attributes:
        head: The conditioner's results, side by side: last layers, or vectors of constants.
        units: For each target and each parameter of the transform, its place among those results,
            or `ZERO`. No place may stand twice.
        inverse: The layer maps ``y`` to ``x``.
    """

    transform: Transform
    targets: tuple[int, ...]
    head: tuple[Linear | Entries, ...]
    units: Indices
    inverse: bool = False

    def __post_init__(self) -> None:
        expected = len(self.targets), self.transform.parameters
        if self.units.shape != expected:
            raise ValueError(f"units must be of shape {expected}, got {self.units.shape}")
        used = self.units[self.units != ZERO]
        results = sum(part.width for part in self.head)
        if len(set(used.tolist()).intersection(range(results))) != len(used):
            raise ValueError(f"units must be distinct places among the head's {results} results")

    @cached_property
    def values(self) -> list[Value]:
        """The values that lead to the head, each after its operands."""
        found: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in found:
                for operand in operands(value):
                    visit(operand)
                found[value] = None

        for part in self.head:
            if isinstance(part, Linear):
                visit(part.input)
        return list(found)

    @cached_property
    def entries(self) -> list[Entries]:
        """Its weights, biases and constants."""
        found: list[Entries | None] = []
        for part in (*self.values, *self.head):
            if isinstance(part, Linear):
                found += [part.weight, part.bias]
            elif isinstance(part, Entries):
                found.append(part)
        return [entries for entries in found if entries]

    @cached_property
    def is_autoregressive(self) -> bool:
        read = {f for value in self.values if isinstance(value, Input) for f in value.features}
        return not read.isdisjoint(self.targets)


@dataclass(frozen=True)
class Permutation:
    """``y[i] = x[order[i]]``."""

    order: tuple[int, ...]

    def __post_init__(self) -> None:
        if sorted(self.order) != list(range(len(self.order))):
            raise ValueError(f"{self.order} is no permutation")


Layer = Conditioned | Permutation


def operands(value: Value) -> tuple[Value, ...]:
    """The values that ``value`` is computed from."""
    if isinstance(value, Input):
        return ()
    return (value.input, value.other) if isinstance(value, _Pair) else (value.input,)


def inverse_of(layers: Sequence[Layer]) -> list[Layer]:
    """The layers that undo these."""
    return [
        replace(layer, inverse=not layer.inverse)
        if isinstance(layer, Conditioned)
        else Permutation(tuple(np.argsort(layer.order).tolist()))
        for layer in reversed(layers)
    ]


def entries_of(layers: Iterable[Layer]) -> list[Entries]:
    """Each layer's `Conditioned.entries` in turn: the order in which a flow takes its tensors."""
    return [each for layer in layers if isinstance(layer, Conditioned) for each in layer.entries]


def elementwise(transform: Affine, shift: Entries | None, scale: Entries | None) -> Conditioned:
    """An affine map of every feature by vectors of constants, as ActNorm is. None stands for 0."""
    head = tuple(part for part in (shift, scale) if part)
    dim = head[0].width
    units = np.full((dim, 2), ZERO)
    units[:, [shift is not None, scale is not None]] = np.arange(dim * len(head)).reshape(-1, dim).T
    return Conditioned(transform, tuple(range(dim)), head, units)


def lower_upper(
    lower: Entries, upper: Entries, diagonal: Entries, scale: Affine, bias: Entries | None
) -> list[Layer]:
    """``y = (1 + lower) (s + upper) x + bias``, where ``scale`` makes ``s`` of ``diagonal``.

    ``lower`` and ``upper`` are strictly triangular. Each factor is an autoregressive layer whose
    shift is linear, so its inverse is the usual substitution.
    """
    dim = diagonal.width
    features, places = tuple(range(dim)), np.arange(dim)
    x = Input(features)
    both, shift_alone = np.c_[places, dim + places], np.c_[places, np.full(dim, ZERO)]
    return [
        Conditioned(scale, features, (Linear(x, upper), diagonal), both),
        Conditioned(Affine(), features, (Linear(x, lower, bias),), shift_alone),
    ]
