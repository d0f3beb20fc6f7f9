"""Writes the program of a flow's forward kernel."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from .description import ZERO, Activation, Gate, Indices, Input, Value, operands
from .instructions import NONE, STRIP, Assembler, Code, Opcode, scattered, span
from .layout import FlowLayout, PlacedLayer

MOST_WARPS = 16  # Of a tile. Each needs a column at the end, for its share of the log-det.
_STAIR = 128  # Outputs: two strips for each of eight warps.


class Forward(NamedTuple):
    """Code, and how many columns it uses."""

    code: Code
    columns: int


class LayerWriter:
    """Writes the instructions of one layer.

    Its values lie at ``offsets`` after the context, and its targets' parameters at ``scratch``.
    """

    def __init__(
        self,
        assembler: Assembler,
        layout: FlowLayout,
        placed: PlacedLayer,
        offsets: dict[Value, int],
        scratch: int,
    ) -> None:
        self.assembler, self.layout, self.placed = assembler, layout, placed
        self.offsets, self.scratch = offsets, scratch
        self.network, self.each = placed.network, placed.network.layer.transform.parameters
        self.terms, self.biases = self.network.head(placed.starts)
        self.products = {
            value: self.network.product(node.linear, placed.starts)
            for value, node in self.network.nodes.items()
            if node
        }
        self.targets = layout.features_and_echoes(placed)
        self.columns = scratch

    def column(self, value: Value | None, first: int = 0) -> int:
        """Where a unit of the value lies."""
        return NONE if value is None else self.layout.first_value + self.offsets[value] + first

    def save(self, first: int, count: int, to: int) -> None:
        self.assembler.add(Opcode.SAVE, span(first, count), 0, count=count, in_=first, table=to)

    def gather(self, value: Input, sources: Indices) -> None:
        out, count, table = self.column(value), len(sources), self.assembler.table(sources.tolist())
        reads, writes = scattered(sources), span(out, count)
        self.assembler.add(Opcode.GATHER, reads, writes, count=count, out=out, table=table)

    def hidden(self, step: int | None) -> None:
        """Make the hidden units of one step, or of all."""
        for value, units, last in self.network.made_in(step):
            out, count = self.column(value, units.start), units.stop - units.start
            if node := self.network.nodes[value]:
                weight, bias = self.products[value]
                source = node.linear.input
                weight = weight[units, : self.network.done(source, last)]
                columns = out, self.column(source), self.column(node.addend, units.start)
                skips = not isinstance(source, Input)
                self.product(Opcode.DENSE, weight, bias[units], node.activation, *columns, skips)
                continue
            op = Opcode.GATE if isinstance(value, Gate) else Opcode.SUM
            activation = value if isinstance(value, Activation) else None
            x, other, *_ = [*(self.column(each, units.start) for each in operands(value)), NONE]
            reads, writes = span(x, count) | span(other, count), span(out, count)
            fields = {"count": count, "out": out, "in_": x, "other": other}
            self.pointwise(
                Opcode.ACTIVATE if activation else op, activation, reads, writes, **fields
            )

    def parameters(self, chunk: slice, step: int) -> slice:
        """Make the parameters of these sorted targets, and return their rows of the head."""
        rows = slice(chunk.start * self.each, chunk.stop * self.each)
        bias, addend = self.biases[rows], NONE
        self.columns = max(self.columns, self.scratch + len(bias))
        for source, weight in self.terms:
            weight = weight[rows, : self.network.done(source, step)]
            columns = self.scratch, self.column(source), addend
            self.product(Opcode.DENSE, weight, bias, None, *columns, not isinstance(source, Input))
            bias, addend = np.full_like(bias, ZERO), self.scratch
        if not self.terms:
            weight = np.empty((len(bias), 0), np.int64)
            self.product(Opcode.DENSE, weight, bias, None, self.scratch, 0, NONE)
        return rows

    def transform(self, op: Opcode, chunk: slice, reads: int, writes: int) -> None:
        function, flags, places = self.layout.transform(self.network.layer)
        self.assembler.add(
            op,
            reads | span(self.scratch, (chunk.stop - chunk.start) * self.each),
            writes,
            count=chunk.stop - chunk.start,
            in_=self.scratch,
            function=function,
            flags=flags,
            table=self.assembler.table(self.targets[chunk].ravel().tolist()),
            numbers=self.assembler.numbers(places),
        )

    def pointwise(
        self, op: Opcode, activation: Activation | None, reads: int, writes: int, **fields: int
    ) -> None:
        function, place = self.layout.activation(activation)
        numbers = self.assembler.numbers([place])
        self.assembler.add(op, reads, writes, function=function, numbers=numbers, **fields)

    def product(
        self,
        op: Opcode,
        weight: Indices,
        bias: Indices,
        activation: Activation | None,
        out: int,
        source: int,
        other: int,
        may_skip: bool = True,
    ) -> None:
        """With ``may_skip``, what a mask leaves out is not computed, where that saves enough.

        A product of the features must not skip, so that a NaN in one spreads as it does in torch.
        """
        function, place = self.layout.activation(activation)
        for rows, inputs in self._blocks(weight, may_skip):
            count, depth = weight[rows, inputs].shape
            numbers, biases = self.assembler.product(weight[rows, inputs], bias[rows], place)
            others = NONE if other == NONE else other + rows.start
            self.assembler.add(
                op,
                span(source + inputs.start, depth) | span(others, count),
                span(out + rows.start, count),
                count=count,
                out=out + rows.start,
                in_=source + inputs.start,
                other=others,
                depth=depth,
                function=function,
                numbers=numbers,
                table=biases,
            )

    def _blocks(self, weight: Indices, may_skip: bool) -> list[tuple[slice, slice]]:
        """The outputs and the inputs of each instruction of a product."""
        count, depth = weight.shape
        whole, size = slice(0, depth), 2 * STRIP if self.assembler.is_relaying else _STAIR
        parts = [slice(first, first + size) for first in range(0, count, size)]
        if self.assembler.is_relaying:
            return [(rows, whole) for rows in parts]
        used = [np.flatnonzero((weight[rows] != ZERO).any(0)).tolist() or [0, -1] for rows in parts]
        stairs = [(rows, slice(own[0], own[-1] + 1)) for rows, own in zip(parts, used, strict=True)]
        pays = depth > _STAIR and sum(weight[each].size for each in stairs) < 0.85 * weight.size
        return stairs if pays and may_skip else [(slice(0, count), whole)]

    def step(self, step: int, room: int) -> None:
        """Finish a step's units, and map its targets."""
        self.hidden(step)
        for chunk in self.network.chunks(step, room):
            self.parameters(chunk, step)
            self.transform(Opcode.TRANSFORM, chunk, 0, scattered(self.targets[chunk].ravel()))


def start(layout: FlowLayout) -> Assembler:
    """An assembler whose first table says in which column each result lies."""
    assembler = Assembler(layout.place(0.0))
    assembler.table(layout.slots.tolist())
    return assembler


def forward_program(layout: FlowLayout, most_columns: int) -> Forward:
    """Write all layers, within ``most_columns``."""
    assembler, dim, columns = start(layout), layout.features, layout.first_value + MOST_WARPS
    for index, placed in enumerate(layout.placed_layers):
        network = placed.network
        offsets, width = network.reusing_columns()
        writer = LayerWriter(assembler, layout, placed, offsets, layout.first_value + width)
        room = most_columns - writer.scratch
        for value in network.inputs:
            writer.gather(value, layout.sources(placed, value)[: network.done(value, 0)])
        writer.save(0, dim, index * dim)
        writer.step(0, room)
        with assembler.relay() if network.has_small_steps else nullcontext():
            for step in range(1, network.steps):
                writer.step(step, room)
        columns = max(columns, writer.columns)
    assembler.add(
        Opcode.SAVE, span(0, dim), 0, count=dim, in_=0, table=len(layout.placed_layers) * dim
    )
    return Forward(assembler.finish(), columns)
