"""Lays one layer's conditioner over columns: units sorted by degree, sums joined to products."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .degrees import degrees_of, sorting_of
from .description import (
    ZERO,
    Activation,
    Conditioned,
    Entries,
    Indices,
    Input,
    Linear,
    Sum,
    Value,
    operands,
)

# A product applies these itself, since their slope shows in their result.
_SLOPE_SHOWS = ("relu", "leaky_relu", "elu", "tanh")
# The parameters of this many targets are made at once, where they take no more columns.
CHUNK_COLUMNS = 384
_SMALL_STEP = 32  # Hidden units, in each layer.


class Product(NamedTuple):
    """``activation(linear + addend)``, in one instruction.

    The gradient that its columns get is that of the activation's input, so whatever passes a
    gradient to them multiplies by the slope.
    """

    linear: Linear
    addend: Value | None = None
    activation: Activation | None = None


class Network:
    """The values of a layer that take columns, counted from 0, and the steps that make them."""

    def __init__(self, layer: Conditioned) -> None:
        self.layer, self.degrees = layer, degrees_of(layer)
        self.steps = self.degrees.steps
        self.solves = layer.inverse and layer.is_autoregressive
        sorting = self.degrees if self.solves else sorting_of(layer)
        self.targets = np.argsort(sorting.targets, kind="stable")
        # Units that come after the last step are of use to no target.
        self.units = {
            value: np.argsort(sorting.units[value], kind="stable")[: (steps < self.steps).sum()]
            for value, steps in self.degrees.units.items()
        }
        self.nodes = _joined(layer)
        sizes = [len(self.units[value]) for value in self.nodes]
        self.column = dict(zip(self.nodes, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.width = sum(sizes)
        self.inputs = [value for value in self.nodes if isinstance(value, Input)]
        if self.solves and sum(value not in self.degrees.early for value in self.inputs) > 1:
            raise ValueError("its conditioner reads the targets in more than one way")

    @property
    def has_small_steps(self) -> bool:
        """Whether the average step is too little work to share among warps."""
        later = [len(self.units[value]) - self.done(value, 0) for value in self.nodes]
        later_targets = int((self.degrees.targets > 0).sum())
        units, parameters = max(later, default=0), later_targets * self.layer.transform.parameters
        return 0 < max(units, parameters / 2, 8 * later_targets) <= _SMALL_STEP * (self.steps - 1)

    def reusing_columns(self) -> tuple[dict[Value, int], int]:
        """Each value's column if it may take those of values that are done with, and the width."""
        if self.solves:
            return self.column, self.width
        last_user = {read: value for value in self.nodes for read in self._reads(value)}
        for part in self.layer.head:
            if isinstance(part, Linear):
                last_user[part.input] = part
        taken: dict[Value, range] = {}
        column, width = {}, 0
        for value in dict.fromkeys([*self.inputs, *self.nodes]):
            first = 0
            for other in sorted(taken.values(), key=lambda other: other.start):
                if first + value.width > other.start:
                    first = max(first, other.stop)
            column[value], width = first, max(width, first + value.width)
            taken = {each: own for each, own in taken.items() if last_user[each] is not value}
            taken[value] = range(first, first + value.width)
        return column, width

    def _reads(self, value: Value) -> list[Value]:
        node = self.nodes[value]
        reads = (node.linear.input, node.addend) if node else operands(value)
        return [read for read in reads if read]

    def done(self, value: Value, step: int) -> int:
        """How many of the value's units are finished after this step."""
        if value in self.degrees.early:
            return len(self.units[value]) if step >= 0 else 0
        return int((self.degrees.units[value] <= step).sum())

    def made_in(self, step: int | None) -> Iterator[tuple[Value, slice, int]]:
        """Each hidden value, its units that this step or all steps make, and the last step."""
        last = self.steps - 1 if step is None else step
        for value in self.nodes:
            units = slice(0 if step is None else self.done(value, step - 1), self.done(value, last))
            if not isinstance(value, Input) and units.start < units.stop:
                yield value, units, last

    def chunks(self, step: int, room: int) -> list[slice]:
        """The sorted targets of a step, in even parts whose parameters fit in ``room`` columns."""
        first, end = np.searchsorted(self.degrees.targets[self.targets], [step, step + 1]).tolist()
        most = max(min(room, CHUNK_COLUMNS) // self.layer.transform.parameters, 1)
        size = math.ceil((end - first) / math.ceil((end - first) / most))
        return [slice(start, min(start + size, end)) for start in range(first, end, size)]

    def slope(self, value: Value) -> Activation | None:
        """The activation by whose slope a gradient is multiplied on its way to this value."""
        node = self.nodes[value]
        return node.activation if node else None

    def product(self, linear: Linear, starts: dict[Entries, int]) -> tuple[Indices, Indices]:
        """Where its sorted weights and biases lie, if each tensor's numbers have these starts."""
        weight = _placed(linear.weight, starts)[:, self.units[linear.input]]
        return weight[self.units[linear]], _biases(linear, starts)[self.units[linear]]

    def head(self, starts: dict[Entries, int]) -> tuple[list[tuple[Value, Indices]], Indices]:
        """The same for the sorted targets' parameters: each input with its weights, and biases."""
        wanted = self.layer.units[self.targets].ravel()
        terms, biases, first = [], np.full(len(wanted), ZERO), 0
        for part in self.layer.head:
            own = (first <= wanted) & (wanted < first + part.width)
            rows, first = wanted[own] - first, first + part.width
            biases[own] = _biases(part, starts)[rows]
            if isinstance(part, Linear):
                weight = np.full((len(wanted), len(self.units[part.input])), ZERO)
                weight[own] = _placed(part.weight, starts)[rows][:, self.units[part.input]]
                terms.append((part.input, weight))
        return terms, biases


def _placed(entries: Entries, starts: dict[Entries, int]) -> Indices:
    return np.where(entries.index == ZERO, ZERO, entries.index + starts[entries])


def _biases(part: Linear | Entries, starts: dict[Entries, int]) -> Indices:
    bias = part.bias if isinstance(part, Linear) else part
    return _placed(bias, starts) if bias else np.full(part.width, ZERO)


def _joined(layer: Conditioned) -> dict[Value, Product | None]:
    """The values that remain when each product has taken in the sum and activation after it."""
    users: dict[Value, list[Value]] = defaultdict(list)
    for user in (*layer.values, *[part for part in layer.head if isinstance(part, Linear)]):
        for operand in operands(user):
            users[operand].append(user)

    nodes: dict[Value, Product | None] = {}

    def open_product(value: Value) -> Product | None:
        product = nodes[value]
        return product if product and not product.activation and len(users[value]) == 1 else None

    for value in layer.values:
        nodes[value] = Product(value) if isinstance(value, Linear) else None
        if isinstance(value, Sum):
            for own, other in ((value.input, value.other), (value.other, value.input)):
                if (product := open_product(own)) and not product.addend:
                    nodes[value] = product._replace(addend=other)
                    del nodes[own]
                    break
        elif isinstance(value, Activation) and (product := open_product(value.input)):
            shows = value.function in _SLOPE_SHOWS and value.number >= 0
            if shows and all(isinstance(user, Linear | Sum) for user in users[value]):
                nodes[value] = product._replace(activation=value)
                del nodes[value.input]
    return nodes
