"""The chain IR: a small DAG of primitives over tensors of known shapes.

Values have no layout and no dtype. A chain computes in float32, or in float64 if it holds a float64
tensor, and rounds only at a `cast` and at its outputs. Masks and indices are such numbers too.
`builder.Builder` makes the nodes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from .maps import Resampling

Shape = tuple[int, ...]
_Detail = TypeVar("_Detail")


class Reducer(NamedTuple):
    """A struct of include/reducers.cuh: its name, what it can finish to, and its state's size."""

    struct: str
    results: tuple[str, ...] = ("value",)
    state_size: int = 1
    gives_position: bool = False


REDUCERS: dict[str, Reducer] = {
    "sum": Reducer("Sum"),
    "prod": Reducer("Prod"),
    "amax": Reducer("Max"),
    "amin": Reducer("Min"),
    # These two differ from the last two in their gradient only: the first of tied elements gets it.
    "max": Reducer("Max"),
    "min": Reducer("Min"),
    # And these in that NaNs count as tied, as in torch's max() of a whole tensor.
    "max_all": Reducer("Max"),
    "min_all": Reducer("Min"),
    "argmax": Reducer("Argmax", state_size=2, gives_position=True),
    "argmin": Reducer("Argmin", state_size=2, gives_position=True),
    "moments": Reducer("Moments", ("mean", "variance"), state_size=3),
    "softmax": Reducer("Softmax", ("peak", "total", "logsumexp"), state_size=2),
}


class Reduction(NamedTuple):
    """What a `reduce` node computes. The reduced dims stay, with size 1."""

    reducer: str
    dims: tuple[int, ...]
    result: str = "value"


class Window(NamedTuple):
    """A pooling window over the last `len(kernel)` dims, with torch's meaning of each field."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    @property
    def spans(self) -> Shape:
        """The distance from the first tap to just past the last, along each dim."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def pooled(self, shape: Shape) -> Shape:
        """The shape that pooling a tensor of `shape` gives."""
        rank = len(self.kernel)
        sizes = []
        for size, span, stride, pad in zip(
            shape[-rank:], self.spans, self.stride, self.padding, strict=True
        ):
            room = size + 2 * pad - span
            count = (room + (stride - 1 if self.ceil_mode else 0)) // stride + 1
            starts_past_the_end = self.ceil_mode and (count - 1) * stride >= size + pad
            sizes.append(count - starts_past_the_end)
        return (*shape[:-rank], *sizes)


class Phases(NamedTuple):
    """How a tensor (N, phases × C, *positions) holds one of shape (N, C, *sizes).

    As in a pixel shuffle, element i of a spatial dim is at `divmod(i + shift, period)`, a position
    and a phase. The channels run over the phases in row-major order, and within each over C.
    """

    periods: Shape
    shifts: Shape


class Cut(NamedTuple):
    """The dim along which a `cat` joins, or along which a `slice` is taken from `start`."""

    dim: int
    start: int = 0


class Derivative(NamedTuple):
    """What a `grad` node multiplies by: a pointwise op's derivative by one of its operands."""

    function: str
    operand: int


Detail = str | float | Shape | Reduction | Window | Phases | Resampling | Cut | Derivative | None


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value. Nodes compare by identity; a builder returns one node for equal expressions.

    | op                 | args     | detail                                         |
    |--------------------|----------|------------------------------------------------|
    | input              |          | dtype name                                     |
    | constant, scalar   |          | the number: in the source, or passed at launch |
    | pointwise          | operands | a key of POINTWISE                             |
    | position           |          | none: it is 0, 1, 2, ... in row-major order    |
    | reduce             | x        | Reduction; an argmax also takes a position     |
    | max_pool, avg_pool | x        | Window                                         |
    | reshape, detach    | x        |                                                |
    | permute            | x        | the order of the dims                          |
    | cast               | x        | dtype name                                     |
    | interleave         | x        | Phases                                         |
    | expand             | x        |                                                |
    | resample           | x        | Resampling                                     |
    | cat                | pieces   | Cut                                            |

    gradient.py adds a few ops of its own.
    """

    op: str
    args: tuple[Node, ...]
    shape: Shape
    detail: Detail = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        """Of an input or a cast."""
        return self._typed(str)

    @property
    def function(self) -> str:
        """Of a pointwise node."""
        return self._typed(str)

    @property
    def number(self) -> float:
        return self._typed(float)

    @property
    def reduction(self) -> Reduction:
        return self._typed(Reduction)

    @property
    def window(self) -> Window:
        return self._typed(Window)

    @property
    def order(self) -> Shape:
        return self._typed(tuple)

    @property
    def phases(self) -> Phases:
        return self._typed(Phases)

    @property
    def resampling(self) -> Resampling:
        return self._typed(Resampling)

    @property
    def cut(self) -> Cut:
        return self._typed(Cut)

    @property
    def derivative(self) -> Derivative:
        return self._typed(Derivative)

    @property
    def is_gradient(self) -> bool:
        """Whether it is the derivative of one op, which only backward holds."""
        return self.op in ("grad", "unpool") or (
            self.op == "resample" and self.resampling.transposed
        )

    def applies(self, *functions: str) -> bool:
        """Whether it is one of these pointwise ops."""
        return self.op == "pointwise" and self.function in functions

    def _typed(self, kind: type[_Detail]) -> _Detail:
        assert isinstance(self.detail, kind), self
        return self.detail

    def __repr__(self) -> str:
        return f"<{self.op} {self.detail} {self.shape}>"


class Output(NamedTuple):
    """A result, with its dtype name and dense strides in elements (None for contiguous)."""

    node: Node
    dtype: str
    strides: Shape | None = None


class Update(NamedTuple):
    """A value written over an input that nothing else reads, such as a running mean."""

    target: Node
    node: Node


@dataclass(frozen=True, eq=False)
class Chain:
    """A whole computation. `counters` are 0-d int64 inputs that each run raises by one."""

    inputs: tuple[Node, ...]
    outputs: tuple[Output, ...]
    updates: tuple[Update, ...] = ()
    counters: tuple[Node, ...] = ()
    # A gradient's chain takes its dtype, and its values' names, from the chain that it comes from.
    inherited_dtype: str | None = None
    inherited_names: Mapping[Node, str] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that a result needs, each after its operands."""
        return ancestors([*(out.node for out in self.outputs), *(u.node for u in self.updates)])

    @cached_property
    def compute_dtype(self) -> str:
        """The dtype of the arithmetic. As in torch, a 0-d input does not promote."""
        if self.inherited_dtype:
            return self.inherited_dtype
        dtypes = {out.dtype for out in self.outputs}
        dtypes |= {node.dtype for node in self.nodes if node.op == "input" and node.shape}
        dtypes |= {node.dtype for node in self.nodes if node.op == "cast"}
        return "float64" if "float64" in dtypes else "float32"

    def stored_dtype(self, node: Node) -> str:
        return stored_dtype(node, self.compute_dtype)


def stored_dtype(node: Node, compute_dtype: str) -> str:
    """The dtype in which a node lies in memory between kernels."""
    if node.op == "input":
        return node.dtype
    is_small_index = node.op == "max_pool_winner" and math.prod(node.window.kernel) <= 256
    return "uint8" if is_small_index else compute_dtype


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and everything that they depend on, each after its operands."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, operands_done = stack.pop()
        if operands_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's, which takes only 32 dims."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(longer := set(sizes) - {1}) > 1:
            raise ValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
        result.append(int(max(longer, default=1)))
    return tuple(reversed(result))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless tensor whose dims lie in `order`, slowest first."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the strides place every element once and leave no gap."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    expected = dense_strides(shape, order)
    return 0 in shape or all(
        size == 1 or a == b for size, a, b in zip(shape, strides, expected, strict=True)
    )
